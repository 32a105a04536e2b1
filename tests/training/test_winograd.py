"""Convolutions that run as Winograd's F(4x4, 3x3), simulated on the reference's own tensors."""

from functools import cache

import msgspec
import numpy as np
import pytest

from conformance import Batch, Taps
from conformance._core.coverage import sharp_error
from conformance._core.expectation import compare
from conformance._io.inputs import make_inputs, make_setup
from conformance._io.recipes import load_recipe
from conformance._io.runs.run import ReplayReport
from conformance._judge.rounding import resolution_of
from conformance._search.example import Example
from conformance._spec.models.network import Network
from conformance._spec.operators import all_operators
from conformance._spec.precision import precision_of
from conformance._spec.winograd import winograd_allowance
from conformance._training.checks.replay import check_replay
from conformance._training.worker.graph.step import check_graph
from conformance._training.worker.replay.layers import NetworkReplay
from conformance._training.worker.replay.replayer import Replayer
from support import SMOKE, as_sent, changed
from winograd import DIRECT, HALVES, USUAL, convolution, trainer_with

slow = pytest.mark.slow
inputs_of = cache(lambda name: make_inputs(load_recipe(name)))
KINDS = {"usual": (True, USUAL), "mirrored": (False, HALVES), "direct": (False, None)}
"""Whether TF32 rounds to the nearest or cuts off, and the interpolation points."""


def started(precision, kind, recipe="smoke", size=None):
    setup = make_setup(load_recipe(recipe), mode="", dtype=precision, device="cuda", threads=1)
    trainer = trainer_with(convolution(setup.precision, *KINDS[kind]), setup)
    inputs = inputs_of(recipe)
    trainer.load(inputs.weights, {})
    return setup, trainer, Batch(*(inputs.batches[x][0, :size] for x in ("images", "labels")))


@cache
def tapped(precision, kind):
    setup, trainer, batch = started(precision, kind, size=2)
    trainer.train_step(batch, taps := Taps())
    return setup, batch, taps


def claim_about(layer, precision, kind, device="cuda", spoil=np.asarray):
    setup, batch, taps = tapped(precision, kind)
    own = Taps(taps.outputs | {layer: spoil(taps.outputs[layer])})
    layers, weights = Network.of(setup, training=True), inputs_of("smoke").weights
    replay = NetworkReplay(layers, precision_of(setup), weights, batch, own, device)
    return next(x for x in replay.forward("forward") if x.where == layer)


@pytest.mark.parametrize(
    ("recipe", "size", "precision", "kind"),
    [
        ("smoke", 2, "tf32", "usual"),
        *(
            pytest.param(recipe, None, precision, kind, marks=slow)
            for recipe, kind in (("smoke", "mirrored"), ("standard", "usual"))
            for precision in ("float32", "tf32")
        ),
    ],
)
def test_a_right_run_passes_replay_sharply(run32, recipe, size, precision, kind):
    setup, trainer, batch = started(precision, kind, recipe, size)
    replayer = Replayer(trainer, setup, False, lambda _: None)
    replayer.replay_step(batch, 0)
    replay = msgspec.convert(as_sent(replayer.report()), ReplayReport)
    verdict = check_replay(changed(run32, dtype=precision, replay=replay).info, None, [])
    own = [x for phase in replay.resolutions.values() for k, x in phase.items() if "conv2" in k]
    shares = [
        x
        for phase in ("forward", "backward")
        for k, x in replay.layers[phase].items()
        if "conv2" in k
    ]
    print(f"it uses {max(shares)} of the bounds, and an error of {max(own):.1e} fails")
    assert not verdict.findings
    assert "allow for Winograd's algorithm" in verdict.summary
    assert max(own) < sharp_error(precision)


def test_on_a_cpu_the_same_tensors_fail():
    assert claim_about("layer1.0.conv2", "tf32", "usual", "cpu").excess() > 2


@pytest.mark.parametrize("kind", ["usual", "direct"])
def test_the_resolution_is_that_of_the_bound_that_was_used(kind):
    right = claim_about("layer1.0.conv2", "tf32", kind)
    resolution = resolution_of(right, "tf32")
    assert right.excess() < 1
    assert (0.01 < resolution < 0.1) if kind == "usual" else resolution < 0.005
    wrong = claim_about("layer1.0.conv2", "tf32", kind, spoil=lambda x: x * (1 + 1.01 * resolution))
    assert wrong.excess() > 1


@pytest.mark.parametrize(("layer", "kind"), [("conv2", "direct"), ("conv3", "usual")])
def test_a_direct_convolution_keeps_a_cpus_bound(layer, kind):
    own, theirs = (claim_about(f"layer1.0.{layer}", "tf32", kind, x) for x in ("cuda", "cpu"))
    assert np.array_equal(own.allowed, theirs.allowed)


def test_one_wrong_element_does_not_earn_the_wider_bound():
    step = np.zeros((right := claim_about("layer1.0.conv2", "tf32", "direct")).found.shape)
    step[1, 2, 3, 4] = 2 * right.allowed[1, 2, 3, 4]
    assert claim_about("layer1.0.conv2", "tf32", "direct", spoil=lambda x: x + step).excess() > 1


@pytest.mark.parametrize("points", [USUAL, HALVES])
@pytest.mark.parametrize("precision", ["float32", "bfloat16", "float16"])
def test_the_bound_holds_in_the_other_precisions(precision, points):
    """float16's gradients are small here, so that the transformed operands underflow."""
    setup = make_setup(SMOKE, mode="", dtype=precision, device="cuda", threads=1)
    taps, bounds = tapped("tf32", "direct")[2], precision_of(setup)
    x, dy = taps.outputs["layer2.1.relu1"], taps.gradients["layer2.1.conv2"]
    weight = inputs_of("smoke").weights["layer2.1.conv2.weight"]
    fast, direct = convolution(setup.precision, True, points)(1, 1), DIRECT(1, 1)
    found = fast.forward(x, weight), *fast.backward(dy, x, weight)
    x, weight, dy = map(np.float64, (x, weight, dy))
    exact = direct.forward(x, weight), *direct.backward(dy, x, weight)
    allowed = direct.forward_bound(bounds, x, weight), *direct.backward_bound(bounds, dy, x, weight)
    operands = {"y": (x, weight), "dx": (dy, weight), "dweight": (dy, x)}
    for (name, pair), mine, true, own in zip(operands.items(), found, exact, allowed, strict=True):
        assert (abs(mine - true) <= own + winograd_allowance(bounds, name, *pair, 1)).all(), name


def graph_report(folder, precision, kind, recipe="smoke", fault=None):
    setup, trainer, batch = started(precision, kind, recipe)
    if fault:
        read = trainer.read
        trainer.read = lambda name, part="value": read(name, part) * fault.get((name, part), 1)
    sizes, seed = (len(batch.labels),) * 2, load_recipe(recipe).seed
    return check_graph(trainer, setup, None, sizes, seed, folder, lambda _: None)


@pytest.fixture(scope="module")
def scratch(tmp_path_factory):
    return str(tmp_path_factory.mktemp("stable"))


@slow
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("precision", ["float32", "tf32"])
def test_a_right_run_passes_the_graph_check(scratch, precision, kind):
    report = graph_report(scratch, precision, kind, "standard")
    resolution = max(x for own in report["resolutions"].values() for x in own.values())
    print(report["used"], resolution, len(report["winograd"]))
    assert not report["findings"]
    assert kind == "mirrored" or resolution < (0.05 if precision == "tf32" else 0.001)
    assert kind != "direct" or not report["winograd"]


@slow
def test_the_graph_check_allows_for_winograd_only_where_it_shows(scratch):
    noisy = graph_report(scratch, "tf32", "mirrored")
    assert (noisy["findings"], len(noisy["winograd"])) == ([], 13)
    fault = {("layer2.1.conv2.weight", "gradient"): 1.05}
    direct = graph_report(scratch, "tf32", "direct", fault=fault)
    assert [x.where for x in direct["findings"]] == ["layer2.1.conv2.weight"]
    assert not direct["winograd"]


@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_the_operator_search_allows_for_it_on_a_device(dtype):
    conv2d, fast = all_operators()["conv2d"], convolution(dtype.replace("float32", ""))(1, 1)
    failures = {"cpu": 0, "cuda": 0}
    # With these, its products overflow float16. That loses a result, and stays a failure.
    large = ("ramp", "wide") if dtype == "float16" else ()
    for seed, values in enumerate(x for x in conv2d.kinds if x not in large):
        sizes = {"height": 17, "width": 12, "batch": 2, "group_inputs": 1 + seed % 2}
        options = {"kernel": (3, 3), "padding": (1, 1), "dtype": dtype, "values": values}
        example = Example(conv2d, conv2d.simplest.but(seed=seed, **sizes, **options))
        x, weight, dy = (np.float32(example.inputs[name]) for name in ("x", "weight", "dy"))
        with np.errstate(all="ignore"):
            results = fast.forward(x, weight), *fast.backward(dy, x, weight)
        found = dict(zip(("y", "dx", "dweight"), results, strict=True))
        for device in failures:
            failures[device] += bool(compare(example.expected(device=device), found))
    assert failures["cpu"] > failures["cuda"] == 0


@pytest.mark.parametrize("change", [{"stride": (2, 2)}, {"dilation": (2, 2)}, {"kernel": (2, 2)}])
def test_the_operator_search_keeps_its_bounds_for_other_convolutions(change):
    conv2d = all_operators()["conv2d"]
    options = {"kernel": (3, 3), "height": 9, "width": 9} | change
    example = Example(conv2d, conv2d.simplest.but(**options))
    own, theirs = (example.expected(device=x)["y"].allowed for x in ("cuda", "cpu"))
    assert np.array_equal(own, theirs)
