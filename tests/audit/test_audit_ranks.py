"""`audit` under a launcher, with gloo on this machine."""

import json
import subprocess
from pathlib import Path

import pytest

from benchmarks.audit.pairs import FAULTS, RIGHT, SCRIPT, UNDECIDABLE, Pair
from conformance._runtime.launcher import LOOPBACK, local_variables
from support import CLONE, COMMAND, python_for

pytestmark = pytest.mark.slow


def cases(table):
    return [k for k, x in table.items() if getattr(x, "pair", x).ranks > 1]


@pytest.mark.parametrize("name", cases(RIGHT))
def test_right_ranks_conform(audit, name):
    result = RIGHT[name].run(audit)
    assert result["statuses"] == [0] * RIGHT[name].ranks, result
    assert "ranks compared in 3 steps" in result["summary"]


@pytest.mark.parametrize("name", cases(FAULTS))
def test_a_fault_is_placed_and_fails_every_rank(audit, name):
    result = FAULTS[name].pair.run(audit)
    assert all(FAULTS[name].score(result["findings"])), result
    assert result["statuses"] == [1, 1]


@pytest.mark.parametrize("name", cases(UNDECIDABLE))
def test_what_cannot_be_told_is_inconclusive(audit, name):
    result = UNDECIDABLE[name].run(audit)
    assert (result["statuses"], result["verdict"]) == ([2, 2], "inconclusive"), result
    assert "error" not in result


def test_a_rank_that_raises_is_named(audit):
    result = Pair("ddp raise_at=1", None, 2).run(audit)
    assert result["statuses"] == [2, 2]
    assert "a planted error on rank 1" in result["error"]


def test_a_trusted_command_that_raises_ends_every_rank(audit):
    result = Pair("ddp", "", 2, "raise_at=0").run(audit)
    assert result["statuses"] == [2, 2]
    assert "the trusted command" in result["error"]


def test_ranks_that_read_the_same_batches_get_a_notice(audit):
    result = Pair("ddp unsharded_data", None, 2).run(audit)
    assert result["verdict"] == "conforms"
    assert "the same batches" in result["notices"][0]


def test_every_other_step_to_the_end(audit):
    result = Pair("ddp", None, 2).run(audit, 0, "--every", "2")
    assert (result["verdict"], result["steps"], result["audited"]) == ("conforms", 5, 3)


@pytest.mark.parametrize(
    ("words", "verdict"),
    [
        (["--against", SCRIPT, SCRIPT, "fsdp", "seed=1"], "conforms"),
        ([SCRIPT, "ddp", "never_sync"], "differs"),
    ],
)
def test_torchrun_gives_one_report(words, verdict):
    torchrun = Path(python_for("torch")).with_name("torchrun")
    address = ["--master-addr", LOOPBACK, "--master-port", local_variables(1)[0]["MASTER_PORT"]]
    command = [torchrun, "--nproc-per-node", "2", *address, "--no-python", *COMMAND, "audit"]
    result = subprocess.run(
        [*command, "--json", *words], cwd=CLONE, capture_output=True, text=True, timeout=600
    )
    assert json.loads(result.stdout)["verdict"] == verdict, result.stderr
    assert result.returncode == (verdict == "differs")
