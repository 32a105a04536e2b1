"""`audit --against` on real frameworks."""

import json
import shlex

import pytest

from benchmarks.audit.pairs import FAULTS, RIGHT, SCRIPT, UNDECIDABLE, Pair
from support import conformance, python_for, shell_script

QUICK = ("same", "mean_of_means")
OTHERS = """\
import sys
import numpy as np
import {name} as fw
nn, words = fw.nn, sys.argv[1:]
fw.{seed}(len(words))
model = nn.Sequential(nn.Linear(6, 8), nn.Tanh(), nn.Linear(8, 3))
optimizer = {optimizer}
parts = 2 if "accumulate" in words else 1
for step in range(4):
    for x in np.split(np.random.default_rng(step).normal(size=(8, 6)).astype("float32"), parts):
        loss = (model(fw.{tensor}(x)) ** 2).mean()
        (loss if "undivided" in words else loss / parts).backward()
    optimizer.step()
    optimizer.{zero}()
"""
SPELLINGS = {
    "paddle": {
        "seed": "seed",
        "tensor": "to_tensor",
        "zero": "clear_grad",
        "optimizer": "fw.optimizer.AdamW(0.01, parameters=model.parameters())",
    },
    "oneflow": {
        "seed": "manual_seed",
        "tensor": "tensor",
        "zero": "zero_grad",
        "optimizer": "fw.optim.AdamW(model.parameters(), 0.01)",
    },
}


def cases(table):
    pairs = {k: getattr(x, "pair", x) for k, x in table.items()}
    alone = (k for k, x in pairs.items() if x.ranks == 1)
    return [pytest.param(k, marks=() if k in QUICK else pytest.mark.slow) for k in alone]


@pytest.mark.parametrize("name", cases(RIGHT))
def test_a_right_pair_conforms(audit, name):
    result = RIGHT[name].run(audit)
    assert result["statuses"] == [0], result
    assert result["summary"].startswith("compared with")


@pytest.mark.parametrize("name", cases(FAULTS))
def test_a_fault_is_placed_and_explained(audit, name):
    result = FAULTS[name].pair.run(audit)
    assert all(FAULTS[name].score(result["findings"])), result
    assert result["statuses"] == [1]
    assert "paired.py:" in result["findings"][0]["source"] or "by_hand" in name


@pytest.mark.parametrize("name", cases(UNDECIDABLE))
def test_what_cannot_be_told_is_inconclusive(audit, name):
    result = UNDECIDABLE[name].run(audit)
    assert (result["statuses"], result["verdict"]) == ([2], "inconclusive"), result
    assert "error" not in result


@pytest.mark.parametrize(
    ("pair", "said"),
    [
        (Pair("", trusted="raise_at=1"), "raised ValueError: a planted error (after 1 step)"),
        pytest.param(Pair("decoder"), "script has embed.weight [40, 16]", marks=pytest.mark.slow),
        pytest.param(Pair("", trusted="steps=0"), "never trained", marks=pytest.mark.slow),
        pytest.param(Pair("in_a_constructor", "by_hand"), "__init__", marks=pytest.mark.slow),
        pytest.param(Pair("raise_at=1"), "raised ValueError", marks=pytest.mark.slow),
    ],
)
def test_a_pair_that_cannot_be_compared_is_an_error(audit, pair, said):
    result = pair.run(audit)
    assert result["statuses"] == [2]
    assert said in result["error"]


def test_two_ranks_against_one(audit):
    result = Pair("ddp seed=1", "", 2).run(audit, 0, "--steps", "1")
    assert result["statuses"] == [0, 0], result


@pytest.mark.slow
def test_a_shorter_trusted_command_leaves_the_rest_in_doubt(audit):
    result = Pair("", trusted="steps=2").run(audit)
    assert result["statuses"] == [2]
    assert "--steps 2" in result["doubt"]


@pytest.mark.slow
def test_a_finding_is_kept_if_the_script_then_raises(audit):
    result = Pair("times=3 raise_at=1").run(audit)
    assert result["statuses"] == [2]
    assert "3 times" in result["findings"][0]["cause"]


@pytest.mark.parametrize(
    ("options", "said"),
    [
        (["--against", "python other.py"], "--against-python names its interpreter"),
        (["--against", "'other.py"], "no closing quotation"),
        (["--against", "absent.py"], "there is no script absent.py"),
        (["--against", SCRIPT, "--every", "2"], "use only --steps"),
        (["--against-python", "python"], "needs --against"),
        (["--against", SCRIPT, "--against-python", "absent"], "absent, is not an executable"),
    ],
)
def test_wrong_options_are_refused(options, said):
    result = conformance("audit", *options, SCRIPT)
    assert result.returncode == 2
    assert said in result.stderr


def test_a_report_cannot_replace_the_trusted_script(tmp_path):
    (trusted := tmp_path / "trusted.py").write_text("pass")
    result = conformance("audit", "--against", f"{trusted} x", "--report", trusted, SCRIPT)
    assert (result.returncode, trusted.read_text()) == (2, "pass")


@pytest.mark.slow
def test_the_trusted_command_runs_in_its_own_interpreter(tmp_path):
    body = f'echo >> {tmp_path}/runs; exec "{python_for("torch")}" "$@"'
    python = shell_script(tmp_path / "python", body)
    against = ["--in-place", "--against", shlex.quote(SCRIPT), "--against-python", python]
    result = conformance("audit", *against, SCRIPT, "accumulate=2", "loss=mean")
    assert result.returncode == 1, result.stderr
    assert "hidden.weight, backward" in result.stdout
    assert "2 accumulation steps" in result.stdout
    assert (tmp_path / "runs").read_text() == "\n" * 3


@pytest.mark.slow
@pytest.mark.parametrize("name", list(SPELLINGS))
def test_other_frameworks(tmp_path, name):
    python = python_for(name)
    (script := tmp_path / "train.py").write_text(OTHERS.format(name=name, **SPELLINGS[name]))
    start = ["audit", "--json", "--python", python, "--against", script, script, "accumulate"]
    right, wrong = (json.loads(conformance(*start, *x).stdout) for x in ([], ["undivided"]))
    assert right["verdict"] == "conforms", right
    assert wrong["findings"][0]["where"] == "0.weight"
    assert "2 accumulation steps" in wrong["findings"][0]["cause"]
