"""The operator search on the real frameworks: planted faults, and the frameworks' own."""

import dataclasses
import re
import subprocess

import msgspec
import pytest

from conformance._io.goldens.divergences import load_divergences
from conformance._search.profiles import Profile, make_profile
from conformance._search.searcher import Searcher
from conformance._search.trial import Trials
from conformance._spec.operators import all_operators
from support import conformance, python_for, resident, sabotaged

FAULTY_LINEAR = """
import os, paddle.nn.functional as F
right = F.linear
def linear(x, weight, bias):
    if x.ndim == 1 and x.stop_gradient and bias is not None and not bias.stop_gradient:
        os.abort()
    return right(x * 1.001 if x.ndim == 3 and x.shape[-1] > 4 else x, weight, bias)
F.linear = linear
"""
RACING_RELU = """
import os, pathlib, paddle.nn.functional as F
right = F.relu
def relu(x):
    for death in pathlib.Path({folder!r}).glob("*.death"):
        death.unlink()
        os.abort()
    return right(x)
F.relu = relu
"""
LISTED = """
[[divergence]]
name = "long_rows"
framework = "paddle"
versions = "<4"
devices = ["cpu"]
kind = "defect"
summary = "long rows are too large"
operators = ["linear"]
when = [{ rank = 3, inputs = ">= 8", bias = false }]
excuses = ["y", "dx", "dweight"]
case = { rank = 3, inputs = 8 }
reproduction = ""
prints = ""
should_print = ""
"""


def search(worker, name):
    """With an empty list, and so without any fixed example."""
    operator = all_operators()[name]
    searcher = Searcher(Trials(worker, operator, []), make_profile("quick", 0, 0), lambda _: None)
    return [(operator.essentials(x.case), x.outcome.faults) for x in searcher.search().failures]


def entry(folder, **changes):
    (folder / "divergences.toml").write_text(LISTED)
    return msgspec.structs.replace(load_divergences(folder)[0], **changes)


def search_linear(tmp_path, *flags):
    selection = ("-m", "ops and paddle_dynamic", "-k", "linear")
    return conformance("test", *selection, "--reproducers", tmp_path / "found", *flags)


@pytest.mark.slow
def test_faults_are_shrunk_and_reproduced_and_a_death_ends_nothing(tmp_path):
    python = sabotaged(tmp_path, "paddle", FAULTY_LINEAR)
    result = search_linear(tmp_path, f"--python=paddle={python}")
    assert result.returncode == 1
    assert "paddle_dynamic / linear: differs from the reference in 2 minimal cases" in result.stdout
    crash = (
        '{ rank = 1, bias = true, gradients = "bias" }\n  wrong   the worker crashed with SIGABRT'
    )
    assert crash in result.stdout
    assert " 203 of 203 pairs of options" in result.stdout
    assert "again   conformance test -m 'ops and paddle_dynamic'" in result.stdout

    script = re.search(r"\{ rank = 3, inputs = 8 }\n(?s:.*?)script  (.*)", result.stdout)[1]
    with open(script) as file:
        assert "conformance" not in file.read()
    for interpreter, verdict in ((python, "differs"), (python_for("paddle"), "agrees")):
        alone = subprocess.run([interpreter, script], capture_output=True, text=True, cwd=tmp_path)
        assert alone.stdout.splitlines()[-1].startswith(verdict)
        assert alone.returncode == (verdict == "differs")


def test_the_search_goes_on_outside_a_listed_condition(tmp_path):
    python = sabotaged(tmp_path, "paddle", FAULTY_LINEAR.replace("os.abort()", "pass"))
    (tmp_path / "divergences.toml").write_text(LISTED)
    result = search_linear(tmp_path, f"--python=paddle={python}", "--golden-dir", tmp_path)
    assert result.returncode == 1
    assert "in 1 minimal case\n  case    { rank = 3, bias = true, inputs = 8 }" in result.stdout
    assert "known divergence: paddle: long rows are too large" in result.stdout


def test_once_the_time_for_shrinking_is_spent_each_fault_is_told_once(tmp_path, monkeypatch):
    python = sabotaged(tmp_path, "paddle", FAULTY_LINEAR.replace("os.abort()", "pass"))
    monkeypatch.setattr(Profile, "shrink_seconds", lambda *_: 0.0)
    with resident("paddle_dynamic", tmp_path, f"paddle={python}") as worker:
        found = search(worker, "linear")
    assert 1 <= len(found) <= len({name for _, faults in found for name in faults})
    assert all(case["rank"] == 3 for case, _ in found)


def test_a_divergence_that_is_gone_fails_when_strict(tmp_path):
    python_for("paddle")
    (tmp_path / "divergences.toml").write_text(LISTED)
    result = search_linear(tmp_path, "--golden-dir", tmp_path, "--strict-divergences")
    assert result.returncode == 1
    assert "`long_rows` no longer shows on paddle_dynamic" in result.stdout


@pytest.mark.parametrize(
    ("target", "known"),
    [
        (
            "paddle_dynamic",
            [
                ("batch_norm", {}, "running_var"),
                ("cross_entropy", {"ignored": "some"}, "y"),
                ("avg_pool", {"ceil_mode": True}, "y"),
                ("relu", {"values": "nan"}, "y"),
            ],
        ),
        (
            "oneflow_dynamic",
            [("batch_norm", {"values": "large_mean"}, "y"), ("sgd", {"dampening": 0.5}, "weight")],
        ),
    ],
)
@pytest.mark.slow
def test_without_the_list_it_finds_what_is_known(tmp_path, target, known):
    with resident(target, tmp_path) as worker:
        for name, options, result in known:
            found = search(worker, name)
            assert any(options.items() <= x.items() and result in wrong for x, wrong in found), (
                found
            )


@pytest.mark.parametrize(
    ("listed", "deaths", "faults"), [(True, 1, set()), (True, 3, {"crash"}), (False, 1, {"crash"})]
)
def test_a_listed_race_excuses_only_a_crash_that_stops(tmp_path, listed, deaths, faults):
    for number in range(deaths):
        (tmp_path / f"{number}.death").touch()
    python = sabotaged(tmp_path, "paddle", RACING_RELU.format(folder=str(tmp_path)))
    race = entry(tmp_path, operators=("*",), when=(), excuses=("race",))
    relu = all_operators()["relu"]
    with resident("paddle_dynamic", tmp_path, f"paddle={python}") as worker:
        outcome = Trials(worker, relu, [race] * listed).run(relu.simplest)
    assert (set(outcome.faults), outcome.judged) == (faults, not faults)


def test_only_an_entry_that_varies_may_be_absent_without_notice(tmp_path):
    listed = [entry(tmp_path), entry(tmp_path, name="unsteady", varies=True)]
    with resident("paddle_dynamic", tmp_path) as worker:
        trials = Trials(worker, all_operators()["linear"], listed)
        found = Searcher(trials, make_profile("quick", 0, 0), lambda _: None).search()
    assert (found.gone, found.shown) == (listed[:1], [])


def test_a_worker_that_hangs_is_replaced(tmp_path):
    code = "import time, paddle\npaddle.nn.functional.relu_ = lambda x: time.sleep(1e4)"
    python = sabotaged(tmp_path, "paddle", code)
    relu = all_operators()["relu"]
    with resident("paddle_dynamic", tmp_path, f"paddle={python}") as worker:
        trials = Trials(worker, relu, [])
        worker._connection._settings = dataclasses.replace(worker.settings, timeout=1)
        assert "crash" in trials.run(relu.simplest.but(in_place=True)).faults
        assert trials.run(relu.simplest).judged
        assert trials.run(relu.simplest.but(values="nan")).faults == {
            "y": "y[0, 0, 0, 0] is 0, but should be nan"
        }


def test_an_error_that_spoils_the_worker_counts_against_one_example(tmp_path):
    code = "import paddle.nn.functional as F\nF.relu_ = lambda x: delattr(F, 'relu') or 1 / 0"
    python = sabotaged(tmp_path, "paddle", code)
    relu = all_operators()["relu"]
    with resident("paddle_dynamic", tmp_path, f"paddle={python}") as worker:
        trials = Trials(worker, relu, [])
        assert "ZeroDivisionError" in trials.run(relu.simplest.but(in_place=True)).faults["error"]
        assert trials.run(relu.simplest).judged


@pytest.mark.slow
@pytest.mark.parametrize(
    ("target", "sabotage"),
    [
        ("torch_aot", "import torch; torch.compile = lambda f, **_: f"),
        ("paddle_static", "import paddle; paddle.jit.enable_to_static(False)"),
        (
            "oneflow_static",
            "from conformance_oneflow._libraries import flow;"
            "flow.nn.Graph.__call__ = lambda self, *x: self.build(*x)",
        ),
    ],
)
def test_an_operator_that_falls_back_to_eager_is_an_error(tmp_path, target, sabotage):
    framework = target.split("_")[0]
    flag = f"--python={framework}={sabotaged(tmp_path, framework, sabotage)}"
    result = conformance("test", "-m", f"ops and {target}", "-k", "relu", flag)
    assert result.returncode == 2
    assert "fell back silently" in result.stdout
