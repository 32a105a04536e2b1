"""Faults planted in the real frameworks: the quick part of ``benchmarks.detection``."""

import json
import subprocess
import sys

import pytest

from benchmarks.detection.tampered import make_interpreter
from support import CLONE, MLP, conformance, one_step, python_for


def tampered(tmp_path, framework, name):
    python = make_interpreter(tmp_path, python_for(framework), framework, name)
    return python, f"--python={framework}={python}"


@pytest.mark.parametrize(
    ("fault", "place"),
    [("decay_dropped", "conv1.weight, update"), ("bn_eps", "layer3.2.bn3.running_mean, buffers")],
)
def test_meaning_names_the_step_and_the_tensor(tmp_path, fault, place):
    _, flag = tampered(tmp_path, "paddle", fault)
    result = conformance("test", "-m", "paddle_dynamic", "-k", "smoke and meaning", flag)
    assert result.returncode == 1
    assert "paddle_dynamic / smoke / float64: differs from the golden at step 0" in result.stdout
    assert f"where   {place}" in result.stdout
    assert "again   conformance diagnose smoke --target paddle_dynamic --python" in result.stdout


def test_diagnose_names_the_cause_and_writes_a_reproducer(tmp_path):
    python, flag = tampered(tmp_path, "torch", "nesterov")
    flags = ("--target", "torch_dynamic", flag, "--reproducer", tmp_path / "case", "--json")
    result = conformance("diagnose", one_step(tmp_path, text=MLP), *flags)
    first = json.loads(result.stdout)["findings"][0]
    assert result.returncode == 1
    assert (first["step"], first["phase"], first["where"]) == (0, "update", "hidden.weight")
    assert "Nesterov" in first["cause"]

    script = tmp_path / "case" / "reproduce.py"
    assert "conformance" not in script.read_text()
    for interpreter, verdict in ((python, "differs"), (python_for("torch"), "agrees")):
        alone = subprocess.run([interpreter, script], capture_output=True, text=True, cwd=tmp_path)
        assert alone.stdout.splitlines()[-1].startswith(verdict)
        assert alone.returncode == (verdict == "differs")


@pytest.mark.slow
def test_an_unlisted_convention_is_a_finding(golden_dir):
    python_for("paddle")
    (golden_dir / "divergences.toml").write_text("format = 1\n")
    flags = ("-m", "paddle_dynamic", "-k", "smoke and replay", "--golden-dir", golden_dir)
    result = conformance("test", *flags)
    assert result.returncode == 1
    assert "cause   the running variance is biased" in result.stdout


@pytest.mark.parametrize(
    ("target", "names", "rates"),
    [
        pytest.param(
            "torch_dynamic",
            ("momentum_0.99", "channels_last"),
            "1 of 1 | 1 of 1 | 1 of 1 | 0 of 1",
            marks=pytest.mark.slow,
        ),
        pytest.param(
            "paddle_static",
            ("only_in_the_untapped_graph",),
            "1 of 1 | 1 of 1 | 1 of 1 | ",
            marks=pytest.mark.slow,
        ),
        *(
            pytest.param(
                target,
                ("compiled_weight_gradient_1.001", "compiled_input_gradient_1.001"),
                "2 of 2 | 2 of 2 | 2 of 2 | ",
                marks=pytest.mark.slow,
            )
            for target in ("torch_static", "paddle_static", "oneflow_static")
        ),
        pytest.param(
            "paddle_static",
            ("head_not_tied", "labels_not_shifted"),
            "2 of 2 | 2 of 2 | 2 of 2 | ",
            marks=pytest.mark.slow,
        ),
        ("oneflow_dynamic", ("bn_eps",), "1 of 1 | 1 of 1 | 1 of 1 | "),
        pytest.param(
            "oneflow_static",
            ("weight_gradient_1.001",),
            "1 of 1 | 1 of 1 | 1 of 1 | ",
            marks=pytest.mark.slow,
        ),
    ],
)
def test_the_benchmark(target, names, rates):
    python_for(target.split("_")[0])
    only = (f"--only={name}" for name in names)
    command = [sys.executable, "-m", "benchmarks.detection", "--target", target, *only]
    result = subprocess.run(command, cwd=CLONE, capture_output=True, text=True)
    assert f"| this suite | {rates} |" in result.stdout, result.stderr
    assert result.returncode == 0
