"""Replay on one real float32 step of the reference, whose tensors the tests then spoil."""

import dataclasses

import msgspec
import numpy as np
import pytest

from conformance import Batch, Taps
from conformance._io.inputs import make_inputs, make_setup
from conformance._io.runs.run import Gap, Untapped
from conformance._judge.judge import Judge
from conformance._spec.call import Call, TensorCheck
from conformance._spec.models.network import Network
from conformance._spec.operators.conv2d import Conv
from conformance._spec.operators.losses import CrossEntropy
from conformance._spec.operators.pooling import MaxPool
from conformance._spec.precision import PRECISIONS
from conformance._spec.reference.trainer import build
from conformance._training.checks.replay import check_replay
from conformance._training.worker.replay.layers import NetworkReplay
from conformance._training.worker.replay.replayer import Replayer
from support import SMOKE, changed

SETUP = make_setup(SMOKE, mode="", dtype="float32", device="cpu", threads=1)


@pytest.fixture(scope="module")
def step():
    inputs, trainer, taps = make_inputs(SMOKE), build(SETUP), Taps()
    trainer.load(inputs.weights, {})
    batch = Batch(inputs.batches["images"][0], inputs.batches["labels"][0])
    trainer.train_step(batch, taps)
    return trainer, inputs.weights, batch, taps


def replay(step, outputs=None, gradients=None, hidden=(), backward=True):
    trainer, weights, batch, taps = step
    tapped = Taps(
        *(
            {k: edits.get(k, np.asarray)(x) for k, x in own.items() if not k.endswith(hidden)}
            for own, edits in ((taps.outputs, outputs or {}), (taps.gradients, gradients or {}))
        )
    )
    judge = Judge()
    network = NetworkReplay(
        Network.of(SETUP, training=True), PRECISIONS["float32"], weights, batch, tapped
    )
    if judge.enter(0, network.forward("forward")) and backward:
        judge.enter(0, network.buffers(trainer.read))
        judge.enter(0, network.backward(lambda name: trainer.read(name, "gradient"), {}))
    return [(x.phase, x.where, x.cause) for x in judge.findings]


def with_element(index, change):
    def edit(x):
        x = x.copy()
        x[index] = change(x[index])
        return x

    return edit


def test_a_right_run_passes_and_says_what_it_covered(run32, golden):
    verdict = check_replay(run32.info, golden.envelopes["float32"].bounds, [])
    assert verdict.conforms
    assert "tensors at steps 0, 2 and in eval" in verdict.summary
    assert set(run32.info.replay.checked) == {"forward", "buffers", "backward", "update", "eval"}


def test_one_wrong_element_is_found_and_located(step):
    edit = with_element((1, 2, 3, 4), lambda x: x + 1e-3)
    phase, where, cause = replay(step, {"layer1.1.conv2": edit}, backward=False)[0]
    assert (phase, where) == ("forward", "layer1.1.conv2")
    assert cause == "no known cause fits: 1 of 25600 elements are wrong, all in [1, 2, 3, 4]"


@pytest.mark.parametrize(("value", "kind"), [(np.nan, "NaN"), (np.inf, "infinity")])
def test_the_first_layer_that_is_not_finite_is_named(step, value, kind):
    edit = with_element((0, 0, 0, 0), lambda _: value)
    assert replay(step, {"layer2.0.bn2": edit, "layer2.0.relu2": edit}) == [
        ("forward", "layer2.0.bn2", f"the first to produce {kind}: from finite inputs")
    ]


def test_wrong_wiring_is_named(step):
    outputs = step[3].outputs
    rewired = outputs["layer1.2.bn3"] + outputs["layer1.0.relu3"]
    found = replay(step, {"layer1.2.add": lambda _: rewired}, backward=False)[0]
    assert found[1:] == (
        "layer1.2.add",
        "wiring: it is fed layer1.0.relu3 instead of layer1.1.relu3",
    )


def test_a_lost_shortcut_gradient_is_blamed_on_the_addition(step):
    shortcut = step[3].gradients["layer4.2.add"]
    found = replay(step, gradients={"layer4.1.relu3": lambda x: x - shortcut})[0]
    assert found == ("backward", "layer4.2.add", "input gradient is zero")


def test_a_pool_may_settle_ties_any_way_but_not_count_them_twice(step):
    taps = step[3]
    x, dy, pool = taps.outputs["relu"], taps.gradients["maxpool"], MaxPool(3, 2, 1)
    padded = np.pad(x, [(0, 0), (0, 0), (1, 0), (1, 0)], constant_values=-1)
    mirrored = MaxPool(3, 2, 0).backward(dy[..., ::-1, ::-1], padded[..., ::-1, ::-1])[0]
    last_of_equals = mirrored[..., ::-1, ::-1][..., 1:, 1:]
    first_of_equals = pool.backward(dy, x)[0]
    assert not np.allclose(first_of_equals, last_of_equals, rtol=1e-3, atol=0)
    assert not [
        f for f in replay(step, gradients={"relu": lambda _: last_of_equals}) if f[1] == "maxpool"
    ]
    both = np.where(first_of_equals == 0, last_of_equals, first_of_equals)
    assert replay(step, gradients={"relu": lambda _: both})[0][1] == "maxpool"


def test_hidden_tensors_are_derived_and_a_fault_among_them_still_shows(step):
    hidden = ("conv1", "bn2", "bn3", "add")
    assert replay(step, hidden=hidden) == []
    found = replay(step, {"layer3.1.relu2": lambda x: x * 1.01}, hidden=hidden, backward=False)
    assert found[0][1] == "layer3.1.relu2"


def test_an_eval_that_changes_buffers_is_found(step):
    _, weights, batch, _ = step
    trainer = build(SETUP)
    trainer.load(weights, {})
    evaluate = trainer.evaluate

    def leaking(*arguments):
        result = evaluate(*arguments)
        trainer.read("bn1.running_var")[0] += 1e-4
        return result

    trainer.evaluate = leaking
    replayer = Replayer(trainer, SETUP, False, lambda _: None)
    trainer.train_step(batch)
    replayer.replay_eval(batch, 1)
    assert [(x.phase, x.where) for x in replayer.judge.findings] == [("eval", "bn1.running_var")]


def test_plain_sgd_without_momentum_replays(step):
    _, weights, batch, _ = step
    setup = dataclasses.replace(SETUP, momentum=0.0, weight_decay=0.0)
    trainer = build(setup)
    trainer.load(weights, {})
    replayer = Replayer(trainer, setup, False, lambda _: None)
    replayer.replay_step(batch, 0)
    assert (replayer.judge.findings, replayer.judge.checked["update"]) == ([], 161)


@pytest.mark.parametrize(
    ("forward_gaps", "error", "conforms"),
    [({}, 1e-6, True), ({}, 0.01, False), ({"loss": 1e-7}, 0.01, True), ({"loss": 1e-3}, 0, False)],
)
def test_the_untapped_graph_is_judged(run32, golden, forward_gaps, error, conforms):
    untapped = [
        Untapped(0, "loss", {name: Gap(x, 1, x) for name, x in forward_gaps.items()}),
        Untapped(0, "gradients", {"fc.weight": Gap(error, 1 + error, 0)}),
    ]
    run = changed(run32, replay=msgspec.structs.replace(run32.info.replay, untapped=untapped))
    verdict = check_replay(run.info, golden.envelopes["float32"].bounds, [])
    assert verdict.conforms == conforms
    assert conforms or "only in the untapped graph" in verdict.findings[0].cause


def replay_loss(logits, labels, found):
    call = Call(CrossEntropy(), "forward", {"fc": logits, "labels": labels})
    allowed = call.bound(PRECISIONS["float32"])
    judge = Judge()
    check = TensorCheck(
        "forward", "loss", "value", np.asarray(found), np.asarray(call()), allowed, call
    )
    judge.enter(0, [check])
    return list(judge.conventions), len(judge.findings)


def test_conventions_of_the_loss_excuse_themselves_and_no_more():
    far, near, labels = np.array([[0.0, 100.0]]), np.zeros((1, 2)), np.array([0])
    assert replay_loss(far, labels, 64.0) == (["floored_logits"], 0)
    assert replay_loss(far, labels, 64.1) == ([], 1)
    assert replay_loss(near, labels, np.log(2) + 6e-6) == (["coarse_logarithm"], 0)
    assert replay_loss(near, labels, np.log(2) + 2e-5) == ([], 1)


def test_a_running_sum_over_a_flat_background_is_rounding():
    conv, x, weight = Conv(1, 0), np.ones((8, 1, 64, 64)), np.ones((1, 1, 1, 1))
    dy = np.full(x.shape, np.float32(0.1), float)
    error = abs(np.cumsum(dy, dtype=np.float32)[-1] - dy.sum())
    bounds = PRECISIONS["float32"]
    assert bounds.of_sum(dy.size) * 2 * dy.sum() < error
    assert error < conv.backward_bound(bounds, dy, x, weight)[1].item() < 0.002 * dy.sum()
