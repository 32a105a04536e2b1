"""Fused, transposed and tied weights, schedules and losses, without any framework."""

import numpy as np
import pytest

from conformance._core.verdict import Verdict
from conformance._port.checks.declared import declared_findings, unmatched_weights
from conformance._port.checks.declared_drops import judge_declared_drops
from conformance._port.checks.losses import loss_cause
from conformance._port.checks.matching import pair
from conformance._port.checks.precision import judge_training
from conformance._port.checks.updates import horizon
from conformance._port.files.golden import TrustedTraining
from conformance._port.files.survey import LayerCall, ModuleInfo, Survey, TensorInfo
from conformance._port.layouts import layout_findings
from conformance._port.worker.layouts import Layout
from conformance._spec.call import TensorCheck


def model(text, bias=False):
    """Each word is a linear layer's "name:outputs:inputs"."""
    calls, modules, tensors = [], {"": ModuleInfo("Net", {})}, {}
    for name, *shape in (x.split(":") for x in text.split()):
        calls.append(LayerCall(name, [[2, 8]], [[2, 8]]))
        modules[name] = ModuleInfo("Linear", {})
        tensors[f"{name}.weight"] = TensorInfo(list(map(int, shape)), "trained", True)
        tensors |= {f"{name}.bias": TensorInfo([int(shape[0])], "trained", True)} if bias else {}
    return Survey(calls, [[2, 3]], modules, tensors, [], [], tied={})


SPLIT = "q:8:8 k:4:8 v:4:8 o:8:8 up:24:8"


@pytest.mark.parametrize(
    ("mine", "theirs", "texts"),
    [
        ("a:16:8 b:8:8 c:24:8", SPLIT, ["a.weight holds q, k, v"]),
        (SPLIT, "a:16:8 b:8:8 c:24:8", ["a.weight holds q, k, v"]),
        ("kvq:16:8 b:8:8 c:24:8", SPLIT, ["kvq.weight holds k, v, q"]),
        ("q:8:8 kv:8:8 o:8:8 up:24:8", SPLIT, ["kv.weight holds k, v"]),
        ("a:8:16 b:8:8 c:8:24", SPLIT, ["a.weight holds q, k, v, transposed", "transposed"]),
        ("up_gate:12:8", "gate:6:8 up:6:8", ["up_gate.weight holds up, gate"]),
    ],
)
def test_fused_weights_are_paired(mine, theirs, texts):
    pairing = pair(model(mine), model(theirs), {})
    assert [x.options[0].text for x in pairing.fusions] == texts
    assert not unmatched_weights(pairing)
    assert len(pairing.tensors) == len(theirs.split())


def test_sizes_that_do_not_add_up_are_not_fused():
    assert len(unmatched_weights(pair(model("a:17:8"), model("q:8:8 k:4:8 v:4:8"), {}))) == 4


def test_a_fused_layer_without_its_bias_is_a_fault():
    pairing = pair(model("kv:8:8"), model("k:4:8 v:4:8", bias=True), {})
    assert [(x.where, x.cause) for x in declared_findings(pairing)] == [
        ("kv", "it lacks its pair's bias")
    ]


@pytest.mark.parametrize("transposed", [False, True])
def test_a_layout_in_turns_splits_and_joins(transposed):
    layout = Layout(["whole"], ["q", "k"], [4, 2], 0, transposed, groups=2)
    whole = np.arange(6)[None] if transposed else np.arange(6)[:, None]
    parts = layout.viewed([whole])
    assert [x.ravel().tolist() for x in parts] == [[0, 1, 3, 4], [2, 5]]
    assert np.array_equal(layout.stored(parts)[0], whole)


@pytest.mark.parametrize(
    ("rates", "steps"),
    [
        ([1, 1, 1, 1], 1),
        ([0, 1, 2, 2, 2], 3),
        ([2, 2, 1, 1, 1], 3),
        ([3, 2, 1, 0, -1], 3),
        ([1, 3, 2, 1, 2, 3], 4),
        ([np.nan, np.nan], 1),
    ],
)
def test_a_schedule_is_judged_until_it_ends(rates, steps):
    assert horizon(np.array(rates, float)[:, None]) == steps


@pytest.mark.parametrize(
    ("found", "cause"),
    [(24.0, "12 times its pair's: a sum"), (1.0, "0.5 times its pair's"), (2.0123, "")],
)
def test_any_loss_may_be_off_by_a_factor(found, cause):
    check = TensorCheck("forward", "", "", np.array([found]), np.array([2.0]), 1e-5)
    text = loss_cause(check, [np.zeros((3, 4))], {})
    assert cause in text
    assert bool(text) == bool(cause)


def test_a_square_matrix_that_agrees_only_transposed_is_a_slip_unless_it_is_freed():
    sides = model("a:8:8"), model("a:8:8")
    for side in sides:
        side.modules["a"] = ModuleInfo("Own", {})
    pairing = pair(*sides, {})
    turned = pairing.fusions[0].options[1:]
    [finding] = layout_findings(pairing, turned, {})[0]
    assert "only if a.weight is transposed" in finding.cause
    assert not layout_findings(pairing, turned, {"a": ""})[0]


def test_fused_attention_must_have_its_pairs_dropout_rate():
    sides = model("a:4:8"), model("a:4:8")
    for side, rate in zip(sides, (0.2, 0.1), strict=True):
        side.modules["attention.dropout"] = ModuleInfo("Dropout", {"p": rate})
        side.modules["attention"] = ModuleInfo("Attention", {})
        side.random.append("attention")
    found = judge_declared_drops(pair(*sides, {}), None, [], "").findings
    assert [(x.where, x.cause) for x in found] == [
        ("attention.dropout", "its p is 0.2; its pair's is 0.1")
    ]


def test_another_number_of_outputs_in_eval_differs():
    found, right = ({"eval_logits": np.ones((2, count, 8))} for count in (3, 1))
    verdict = Verdict(target="t", recipe="r", check="precision", dtype="float32", against="a")
    judge_training(verdict, found, {}, TrustedTraining({}, right, {}), {})
    assert [x.cause for x in verdict.findings] == ["it returns 3 tensors in eval, and its pair 1"]
