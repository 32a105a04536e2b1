"""``conformance audit`` and ``conformance.audit()``, as a user runs them."""

import json
import subprocess

import pytest

from conformance._audit.process import Script
from support import conformance, in_framework, python_for

SCRIPT = """\
import sys
import torch

class Cube(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        context.save_for_backward(x)
        return x**3

    @staticmethod
    def backward(context, dy):
        return FACTOR * context.saved_tensors[0] ** 2 * dy

def train(factors):
    global FACTOR
    torch.manual_seed(0)
    model = torch.nn.Linear(4, 2)
    optimizer = torch.optim.Adam(model.parameters())
    for FACTOR in factors:
        optimizer.zero_grad()
        Cube.apply(model(torch.randn(5, 4))).mean().backward()
        optimizer.step()

if __name__ == "__main__":
    print(sys.argv[1:])
    train([float(x) for x in sys.argv[1:] if x[:1].isdigit()])
"""


@pytest.fixture
def folder(tmp_path):
    python_for("torch")
    (tmp_path / "train.py").write_text(SCRIPT)
    return tmp_path


def test_a_finding_has_its_line_and_a_script_that_shows_it(folder):
    own = ("--json", "--every", 2, "--reproducer", "bug", "--report", "report.html")
    theirs = ["--json", "--steps", "", "3", "9", "3.03", "3"]
    result = conformance("audit", *own, "train.py", *theirs, cwd=folder)
    document = json.loads(result.stdout)
    assert (result.returncode, document["verdict"]) == (1, "differs")
    assert (document["steps"], document["audited"]) == (4, 2)
    assert str(theirs) in result.stderr
    [found] = document["findings"]
    assert (found["step"], found["phase"], found["operator"]) == (2, "backward", "Cube")
    assert found["source"] == "train.py:21"
    assert found["error"] > found["allowed"]
    assert "scaled by 1.01" in found["cause"]
    assert "train.py:21" in (folder / "report.html").read_text(encoding="utf-8")
    (folder / "train.py").unlink()
    command = [python_for("torch"), "-I", document["reproducer"]]
    alone = subprocess.run(command, cwd=folder, capture_output=True, text=True)
    assert (alone.returncode, alone.stdout.count("differs: d0")) == (1, 1), alone.stderr


@pytest.mark.slow
def test_a_module_is_ended_after_its_steps(folder):
    result = conformance("audit", "--steps", 2, "-m", "train", 3, 3, 9, cwd=folder)
    assert result.returncode == 0, result.stderr
    assert "torch / train / float32: conforms" in result.stdout
    assert "in 2 of 2 steps" in result.stdout


@pytest.mark.parametrize(
    ("code", "error"),
    [
        ("raise KeyError('mine')", 'train.py", line 1, in <module>'),
        ("def (", "SyntaxError"),
        ("print(1)", "imported none of the frameworks"),
        (None, "there is no script train.py"),
    ],
)
def test_a_script_that_cannot_train_has_status_2(tmp_path, code, error):
    if code:
        (tmp_path / "train.py").write_text(code)
    result = conformance("audit", "--allow-inconclusive", "train.py", cwd=tmp_path)
    assert result.returncode == 2
    assert error in result.stderr
    assert "/worker/" not in result.stderr


def test_a_report_may_not_replace_the_script(folder):
    result = conformance("audit", "--report", "train.py", "train.py", cwd=folder)
    assert result.returncode == 2
    assert (folder / "train.py").read_text() == SCRIPT


def test_a_block_raises_with_the_report_and_leaves_no_trace(folder):
    code = f"""
sys.path.append({str(folder)!r})
import json, torch, conformance, train
found, step = [], torch.autograd._engine_run_backward
for factors in ([3, 3], [3, 3.03], []):
    try:
        with conformance.audit():
            train.train(factors)
        found.append("passed")
    except Exception as error:
        found.append(f"{{type(error).__name__}}: {{error}}")
assert torch.autograd._engine_run_backward is step and not torch._C._len_torch_dispatch_stack()
print(json.dumps(found))
"""
    right, wrong, idle = json.loads(in_framework("torch", code))
    assert right == "passed"
    assert wrong.startswith("AssertionError: ")
    assert all(x in wrong for x in ("at step 1", "train.py:21", "scaled by 1.01"))
    assert idle.startswith("CannotJudge: audit() never trained")


@pytest.mark.parametrize("line", ["import paddle", "import sys, os.path as p, paddle.nn"])
def test_the_interpreter_is_that_of_the_framework_which_the_script_imports(tmp_path, line):
    (script := tmp_path / "train.py").write_text(line)
    assert Script([str(script)]).interpreter() == python_for("paddle")


def test_a_notebook_is_not_run_as_python(command, tmp_path):
    (tmp_path / "My work.ipynb").write_text('{"cells": [], "nbformat": 4}')
    status, output = command("audit", "My work.ipynb")
    assert (status, "nbconvert --to python 'My work.ipynb'" in output) == (2, True), output
