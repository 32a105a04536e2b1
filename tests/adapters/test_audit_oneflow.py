"""Audits of real OneFlow scripts: what they find, and what they leave alone."""

import json
import subprocess

import pytest

from audit_cases import assert_found, assert_same_losses, assert_sharp, cases_of
from benchmarks.audit.trial import SCRIPTS, audits
from support import conformance, python_for

SLOW = pytest.mark.slow


@pytest.fixture(scope="module")
def audit():
    python_for("oneflow")
    with audits("oneflow") as function:
        yield function


@pytest.mark.parametrize(("file", "name", "fault"), cases_of("oneflow-faults", "dropout_off"))
def test_a_fault_is_placed_and_explained(audit, file, name, fault):
    assert_found(audit("--steps=1", file, name), fault)


@pytest.mark.parametrize(
    ("file", "name", "_"),
    [*cases_of("oneflow-controls", "in_place"), *cases_of("oneflow-models")],
)
def test_a_right_script_conforms(audit, file, name, _):
    result = audit("--steps=2", file, *name.split())
    assert_sharp(result)
    assert "OneFlow is followed by outermost function call" in result["summary"]


@SLOW
@pytest.mark.parametrize("name", ["convolutions", "attention AdamW", "convolutions SGD graph"])
def test_the_losses_are_the_same_without_the_audit(audit, name):
    assert_same_losses(audit, "oneflow", f"oneflow_models.py {name}")


@SLOW
def test_a_graph_is_counted_and_not_passed(audit):
    result = audit(SCRIPTS / "oneflow_models.py", "convolutions", "SGD", "graph")
    assert (result["verdict"], result["evidence"]) == ("inconclusive", {"nn.Graph calls": 3})
    assert "audit the model in eager mode" in result["doubt"]


@SLOW
def test_draws_that_cannot_be_repeated_are_named_and_not_passed(audit, tmp_path):
    (path := tmp_path / "train.py").write_text(
        "import conformance_oneflow._libraries, oneflow as flow\n"
        "y = flow.nn.Linear(4, 4)(flow.randn(5, 4))\n"
        "flow.nn.Dropout()(y, addend=y.sin()).sum().backward()\n"
    )
    result = audit(path)
    assert result["verdict"] == "inconclusive"
    assert "cannot be drawn again" in result["doubt"]


@SLOW
def test_the_reproducer_shows_the_fault_by_itself(tmp_path):
    python, own = python_for("oneflow"), (SCRIPTS / "oneflow_planted.py", "norm_without_bias")
    result = conformance("audit", "--steps", "1", "--json", "--reproducer", tmp_path, *own)
    assert result.returncode == 1
    loaded = "import conformance_oneflow._libraries, runpy, sys\n"  # The wheel lacks them.
    loaded += "runpy.run_path(sys.argv[1], run_name='__main__')"
    command = [python, "-c", loaded, json.loads(result.stdout)["reproducer"]]
    alone = subprocess.run(command, capture_output=True, text=True)
    assert (alone.returncode, "differs: " in alone.stdout) == (1, True), alone.stderr
