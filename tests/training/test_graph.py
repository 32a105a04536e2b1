"""The graph check: its state, its bounds and its diagnosis, and then on the real frameworks."""

import dataclasses
import json
import os

import numpy as np
import pytest

from conformance import Setup
from conformance._io import cache
from conformance._spec.models.network import Network
from conformance._spec.models.resnet50 import RESNET50
from conformance._spec.operators.pooling import MaxPool
from conformance._spec.operators.relu import ReLU
from conformance._spec.precision import shorten
from conformance._spec.reference.trainer import build
from conformance._training.worker.graph import expected as stable
from conformance._training.worker.graph import step
from conformance._training.worker.graph.expected import shared_expected, with_inputs
from support import MLP, conformance, diagnosed, one_step, sabotaged

SETUP = Setup(
    mode="",
    dtype="float32",
    device="cpu",
    threads=1,
    classes=10,
    image_size=33,
    bn_eps=2.0**-17,
    bn_momentum=0.125,
    learning_rate=2.0**-7,
    momentum=0.5,
    weight_decay=2.0**-13,
)
SHORT = dataclasses.replace(SETUP, precision="bfloat16")
SIZE, SEED = 4, 5


@pytest.fixture(scope="module")
def scratch(tmp_path_factory):
    return tmp_path_factory.mktemp("stable")


class Changed:
    """An operator with one of its results edited: the output, or the gradient at an index."""

    def __init__(self, operator, which, edit):
        self.operator, self.which, self.edit = operator, which, edit

    def forward(self, *arguments):
        y = self.operator.forward(*arguments)
        return self.edit(y) if self.which == "output" else y

    def backward(self, *arguments):
        results = enumerate(self.operator.backward(*arguments))
        return tuple(self.edit(x) if i == self.which else x for i, x in results)


def check(scratch, name="", which=None, edit=None, setup=SETUP, count=None, **other_setup):
    trainer = build(dataclasses.replace(setup, **other_setup))
    trainer.load(shared_expected(setup, SIZE, SEED, scratch).values, {})

    def choose(node):
        return Changed(node.operator, which, edit) if node.name == name else node.operator

    trainer._training = trainer._training.with_operators(choose)
    trainer._inference = trainer._inference.with_operators(choose)
    if setup.precision:
        trainer._hook = lambda _, __, x: shorten(x, 16, nearest=True).astype(np.float32)
    with np.errstate(all="ignore"):
        return step.check_graph(trainer, setup, count, (SIZE, 3), SEED, scratch, lambda _: None)


def first(report):
    return tuple(getattr(report["findings"][0], key) for key in ("phase", "where", "cause"))


def test_no_relu_and_no_pool_is_near_a_tie_yet_each_has_a_choice_to_make(scratch):
    expected = shared_expected(SETUP, SIZE, SEED, scratch)
    network = Network.of(SETUP, training=True)
    network.forward(tensors := with_inputs(RESNET50, expected.values, expected.batch, "float64"))
    for layer in (x for x in network.nodes if isinstance(x.operator, ReLU)):
        x = tensors[layer.inputs[0]]
        assert np.abs(x).min() > 4e-4 * np.sqrt(np.square(x).mean())
        assert 0.05 < (x > 0).mean() < 0.95
    windows = np.sort(MaxPool(3, 2, 1).unfold(tensors["conv1"]), axis=1)
    assert (windows[:, -1] - windows[:, -2]).min() > 9e-5


def test_a_right_step_passes_and_every_tensor_is_judged_sharply(scratch):
    report = check(scratch, count=0)
    assert report["findings"] == []
    assert report["checked"] == {
        "buffers": 106,
        "forward": 1,
        "backward": 161,
        "update": 161,
        "eval": 2,
    }
    assert max(x for own in report["resolutions"].values() for x in own.values()) < 1e-3


@pytest.mark.parametrize(
    ("name", "which", "expected"),
    [
        ("layer4.1.conv2", 1, ("layer4.1.conv2.weight", "gradient scaled by 1.001")),
        ("layer4.2.conv1", 0, ("layer4.1.bn3.bias", "of layer4.2.conv1 is scaled by 1.001")),
        ("layer4.1.relu2", 0, ("layer4.1.bn2.bias", "conv3 or layer4.1.relu2 is scaled by 1.001")),
    ],
)
def test_a_gradient_that_is_off_by_a_thousandth_is_placed(scratch, name, which, expected):
    phase, where, cause = first(check(scratch, name, which, lambda x: x * np.float32(1.001)))
    assert (phase, where) == ("backward", expected[0])
    assert cause.endswith(expected[1])


def test_a_wrong_forward_pass_is_placed_by_the_next_running_statistics(scratch):
    phase, where, cause = first(check(scratch, "layer2.1.conv2", "output", lambda x: x * 1.001))
    assert (phase, where) == ("buffers", "layer2.1.bn2.running_mean")
    assert cause.endswith("the forward pass is wrong at or before layer2.1.conv2")


@pytest.mark.parametrize("setup", [SETUP, SHORT])
def test_a_nan_is_a_finding(scratch, setup):
    report = check(scratch, "layer1.0.conv2", 1, lambda x: x * np.nan, setup)
    assert first(report)[:2] == ("backward", "layer1.0.conv2.weight")


def test_the_loss_the_eval_and_the_update_are_judged(scratch):
    places = {
        (x.phase, x.where) for x in check(scratch, "fc", "output", lambda x: x * 1.1)["findings"]
    }
    assert places >= {("forward", "loss"), ("eval", "logits"), ("eval", "loss")}
    phase, _, cause = first(check(scratch, count=0, weight_decay=0.0))
    assert (phase, "decay is dropped" in cause) == ("update", True)


def test_in_bfloat16_a_tenth_fails_and_rounding_does_not(scratch):
    report = check(scratch, setup=SHORT)
    assert report["findings"] == []
    backward = report["resolutions"]["backward"]
    assert max(x for name, x in backward.items() if "conv" in name and "layer" in name) < 0.1
    found = first(check(scratch, "layer3.1.conv2", 1, lambda x: x * 1.1, SHORT))
    assert found[1] == "layer3.1.conv2.weight"
    assert float(found[2].removeprefix("gradient scaled by ")) == pytest.approx(1.1, abs=0.03)


def test_a_batch_over_the_limit_is_not_judged_and_says_so(tmp_path):
    setup = dataclasses.replace(SETUP, image_size=224)
    report = step.check_graph(None, setup, 0, (33, 33), 0, tmp_path, print)
    assert "at most 32 images of 224 px" in report["omitted"]
    assert (report["resolutions"], list(tmp_path.iterdir())) == ({}, [])


WITHOUT_TAPS = """
from conformance_torch._trainer import TorchTrainer as Trainer
step, evaluate = Trainer.train_step, Trainer.evaluate
Trainer.train_step = lambda self, batch, taps=None: step(self, batch)
Trainer.evaluate = lambda self, batch, taps=None: evaluate(self, batch)
"""
NEGATED = """
build = Trainer.__init__
def negating(self, setup):
    build(self, setup)
    for name, parameter in self._model.named_parameters():
        if not name.startswith("fc."):
            parameter.register_hook(lambda gradient: -gradient)
Trainer.__init__ = negating
"""


def test_an_adapter_without_taps_is_judged_sharply(tmp_path):
    status, found = diagnosed(tmp_path, "torch_dynamic", "--dtype=float32", fault=WITHOUT_TAPS)
    assert (status, found["verdict"]) == (0, "conforms")
    assert (found["coverage"]["backward"]["check"], found["coverage"]["backward"]["sharp"]) == (
        "graph",
        161,
    )
    assert found["verdicts"][0]["coverage"]["backward"]["loose"] > 150


def on_smoke(folder, fault, checks, *flags):
    python = f"--python=torch={sabotaged(folder, 'torch', fault)}"
    return conformance("test", "-m", "torch_dynamic", "-k", f"smoke and ({checks})", python, *flags)


@pytest.mark.slow
def test_an_adapter_without_taps_fails_replay_with_negated_gradients(tmp_path):
    result = on_smoke(tmp_path, WITHOUT_TAPS + NEGATED, "replay")
    assert result.returncode == 1
    assert "where   layer4.2.bn3.bias, backward" in result.stdout
    assert "scaled by -1" in result.stdout


@pytest.mark.parametrize(
    ("flags", "status"),
    [((), 2), pytest.param(("--allow-inconclusive",), 0, marks=pytest.mark.slow)],
)
def test_without_taps_and_over_the_limit_the_suite_is_inconclusive(tmp_path, flags, status):
    lower_limit = "import conformance._spec.models.model as own; own._MOST_PIXELS = 1"
    page = tmp_path / "page.html"
    result = on_smoke(
        tmp_path, WITHOUT_TAPS + lower_limit, "replay or graph", "--report", page, *flags
    )
    assert result.returncode == status
    assert "backward was not judged sharply: the adapter does not tap" in result.stdout
    assert "verdict: inconclusive" in result.stdout
    merged = conformance("report", page, "--json")
    found = json.loads(merged.stdout)
    assert (merged.returncode, found["verdict"], found["conforms"]) == (2, "inconclusive", False)
    assert found["coverage"]["backward"]["loose"] > 0
    assert conformance("report", page, "--allow-inconclusive").returncode == 0


@pytest.mark.slow
@pytest.mark.parametrize(("flags", "status"), [((), 2), (("--allow-inconclusive",), 0)])
def test_a_recipe_that_rounding_alone_upsets_is_inconclusive(tmp_path, flags, status):
    # The last batch norms get two values a channel. At the usual rate, the step would overflow.
    given = {"fault": WITHOUT_TAPS, "recipe": one_step(tmp_path, 2, 32)}
    found = diagnosed(tmp_path, "torch_dynamic", "--dtype=float32", "--lr=1e-12", *flags, **given)
    assert (found[0], found[1]["verdict"]) == (status, "inconclusive")


def test_run_finds_a_fault_of_the_untapped_graph_without_a_golden(tmp_path):
    fault = """
from benchmarks.detection.kit import PaddleKit, with_gradient
PaddleKit().untapped("gelu", lambda original, _, x: original(with_gradient(x, 1.001)))
"""
    flags = ("--target", "paddle_static", f"--python=paddle={sabotaged(tmp_path, 'paddle', fault)}")
    flags += ("--replay-every", 1, "--out", tmp_path / "runs", "--json")
    result = conformance("run", one_step(tmp_path, text=MLP), *flags)
    document = json.loads(result.stdout)
    assert (result.returncode, document["verdict"]) == (1, "differs")
    found = [x for verdict in document["runs"][0]["verdicts"] for x in verdict["findings"]]
    assert {x["where"] for x in found} <= {"hidden.weight", "hidden.bias"}
    assert found[0]["cause"].endswith("scaled by 1.001")


@pytest.mark.slow
def test_inductor_conforms_and_compiles_nothing_more_for_it(tmp_path):
    count = """
import torch._inductor.compile_fx as fx
inner = fx.fx_codegen_and_compile
def counted(*arguments, **named):
    open(LOG, "a").write("compiled\\n")
    return inner(*arguments, **named)
fx.fx_codegen_and_compile = counted
"""
    python = sabotaged(tmp_path, "torch", f"LOG = {str(tmp_path / 'log')!r}" + count)
    chosen = ("-m", "torch_static", "-k", "smoke and (graph or precision)")
    result = conformance("test", *chosen, f"--python=torch={python}")
    assert result.returncode == 0
    # The eval, and the forward and backward halves of the training step.
    assert (tmp_path / "log").read_text().split() == ["compiled"] * 3


def test_a_stable_state_is_kept_for_its_settings_alone_and_survives_damage(tmp_path, monkeypatch):
    setup, made = dataclasses.replace(SETUP, model="mlp"), []
    work_out = stable.work_out
    monkeypatch.setattr(stable, "work_out", lambda *x: made.append(x) or work_out(*x))
    logits = shared_expected(setup, SIZE, SEED, tmp_path).results["logits"]
    [path] = tmp_path.glob("stable-" + "?" * 16)
    shared_expected(dataclasses.replace(setup, mode="static", threads=3), SIZE, SEED, tmp_path)
    assert len(made) == 1
    path.write_bytes(path.read_bytes()[:-9])
    assert np.array_equal(shared_expected(setup, SIZE, SEED, tmp_path).results["logits"], logits)
    shared_expected(dataclasses.replace(setup, classes=7), SIZE, SEED, tmp_path)
    monkeypatch.setattr(stable, "_source_digest", lambda: "another release")
    shared_expected(setup, SIZE, SEED, tmp_path)
    assert len(made) == 4


def test_the_cache_drops_only_its_own_oldest_states(tmp_path, monkeypatch):
    monkeypatch.setenv(cache.VARIABLE, str(tmp_path))
    monkeypatch.setattr(cache, "MOST_STABLE_BYTES", 10)
    folder, names = (
        cache.stable_states(tmp_path),
        ["stable-notes", *(f"stable-{x * 16}" for x in "ab")],
    )
    for age, name in enumerate(names):
        (folder / name).write_text("8 bytes.")
        os.utime(folder / name, (age, age))
    assert sorted(x.name for x in cache.stable_states(tmp_path).iterdir()) == [names[2], names[0]]
    monkeypatch.setenv(cache.VARIABLE, str(folder / names[0]))
    assert cache.stable_states(tmp_path) == tmp_path
