"""Users' models on the real frameworks: right ports pass, and faults are named."""

import json
import re

import pytest

from conformance import CannotJudge, Unavailable, assert_conforms
from conformance._port.worker.factory import draw_inputs
from conformance._spec.reference import trainer as reference
from support import CLONE, conformance, python_for, snapshot

MODELS = CLONE / "tests" / "models"
TORCH, PADDLE = (f"{MODELS}/small_{name}.py:build" for name in ("torch", "paddle"))
SLOW = pytest.mark.slow


@pytest.fixture(autouse=True)
def frameworks():
    python_for("torch")
    python_for("paddle")


def fault(name):
    return f"{MODELS}/faults.py:{name}"


def diagnose(model, *flags, target="paddle_dynamic", against=("paddle_dynamic", PADDLE), **more):
    trusted = ("--against", against[0], "--against-model", against[1]) if against else ()
    words = ("smoke", "--target", target, "--model", model, *trusted, *flags, "--json")
    result = conformance("diagnose", *words, **more)
    assert "Traceback" not in result.stderr
    return result.returncode, json.loads(result.stdout)


def place(document):
    first = document["findings"][0]
    return first["where"], first["phase"], first["cause"]


def test_a_right_port_passes_and_the_report_says_what_was_left_out():
    report = assert_conforms("torch_dynamic", TORCH, "paddle_static", PADDLE)
    assert "replay, float64: conforms" in report
    assert "6 by name, 6 by order" in report
    assert "your random layers, kept from training: drop" in report
    assert "tensors without a pair, not copied: unused.weight, unused.bias" in report
    assert "known divergence: paddle: batch norm's running variance is biased" in report


@SLOW
@pytest.mark.parametrize(
    ("target", "model", "against"),
    [
        ("paddle_prim", f"{MODELS}/small_paddle.py:channels_last", "torch_dynamic"),
        ("paddle_static", PADDLE, "oneflow_dynamic"),
        ("oneflow_dynamic", TORCH, "torch_dynamic"),
        ("oneflow_static", TORCH, "torch_dynamic"),
        ("torch_aot", TORCH, "torch_dynamic"),
        ("torch_static", TORCH, "torch_dynamic"),
    ],
)
def test_each_mode_takes_a_model(tmp_path, target, model, against):
    python_for("oneflow")
    flags = ("--dump-graph", tmp_path)
    assert diagnose(model, *flags, target=target, against=(against, TORCH))[0] == 0
    assert any(tmp_path.glob(f"{target}/*/*")) == ("dynamic" not in target)


FAULTS = {
    "gradient": ("first.conv", "backward", "input gradient scaled by 1.01"),
    "relu_for_relu6": ("second.act", "forward", "it computes ReLU, and its pair does not"),
    "eps": ("second.norm", "forward", "its eps is 1e-3; its pair's is 1e-5"),
    "no_bias": ("first.conv", "forward", "it lacks its pair's bias"),
    "stride": ("conv", "forward", "its stride is 1; its pair's is 2"),
    "no_skip": ("between second.act and top.0", "forward", ""),
    "dropout_rate": ("top.2", "forward", "a rate of 0.5; its pair, top.2, at 0.25"),
    "no_dropout": ("the trusted top.2", "forward", "0.25; your model, there, at 0"),
    "no_norm": ("first.norm", "forward", "it has no weights, and its namesake has"),
    "norm_not_called": ("first.norm", "forward", "your model never does"),
    "extra_activation": ("between first.conv.0 and first.norm", "forward", ""),
    "only_in_eval": ("top.3", "eval", "output scaled by 1.01"),
    "only_in_float64": ("top.3", "forward", "output scaled by 1.01"),
    "momentum": ("norm.running_mean", "buffers", "its momentum is 0.01; its pair's is 0.1"),
    "frozen": ("first.conv.weight", "update", "it is frozen; its pair is trained"),
    "state": ("first.norm.running_mean", "buffers", ""),
}


@pytest.mark.parametrize(
    "name", [pytest.param(x, marks=() if x in ("gradient", "state") else SLOW) for x in FAULTS]
)
def test_a_fault_is_named(name):
    status, document = diagnose(fault(name))
    assert status == 1
    assert place(document)[:2] == FAULTS[name][:2]
    assert FAULTS[name][2] in place(document)[2]


@SLOW
def test_a_factor_on_the_other_side_of_a_layer_is_no_fault():
    report = assert_conforms("paddle_dynamic", fault("scale_moved"), "paddle_dynamic", PADDLE)
    assert re.search("agree only together with what is around them: .*second.act", report)


@SLOW
def test_an_unlisted_biased_variance_is_a_difference(tmp_path):
    (tmp_path / "divergences.toml").write_text("")
    status, document = diagnose(PADDLE, "--golden-dir", tmp_path, against=("torch_dynamic", TORCH))
    assert status == 1
    assert "variance is biased" in place(document)[2]


def test_a_golden_stands_in_for_the_trusted_model(tmp_path):
    (tmp_path / "port.py").write_text("from small_paddle import build")
    flags = ("--golden-dir", "my goldens")
    where = {"cwd": tmp_path, "PYTHONPATH": MODELS}
    status, document = diagnose("port:build", *flags, "--update-golden", **where)
    assert (status, document["golden"].split(": ")[1]) == (0, "new")
    assert diagnose("port:build", *flags, against=None, **where)[0] == 0
    (tmp_path / "port.py").write_text("from faults import gradient as build")
    status, document = diagnose("port:build", *flags, "--html", "x.html", against=None, **where)
    assert (status, *place(document)[:2]) == (1, "first.conv", "backward")
    assert "scaled by 1.01" in place(document)[2]
    assert "first.conv, backward" in (tmp_path / "x.html").read_text()
    assert (
        "is stale" in diagnose("port:build", *flags, "--seed=7", against=None, **where)[1]["error"]
    )
    [tensors] = tmp_path.glob("*/smoke/port-build/tensors-*")
    tensors.write_bytes(tensors.read_bytes()[:-1])
    assert "damaged" in diagnose("port:build", *flags, against=None, **where)[1]["error"]


@SLOW
def test_a_golden_is_rewritten_only_if_it_moved_and_never_if_it_is_newer(tmp_path):
    flags = ("--golden-dir", tmp_path, "--update-golden")
    diagnose(PADDLE, *flags)
    before = snapshot(tmp_path)
    assert diagnose(PADDLE, *flags)[1]["golden"].endswith("unchanged")
    assert snapshot(tmp_path) == before
    moved = diagnose(PADDLE, *flags, against=("paddle_dynamic", fault("gradient")))
    assert moved[1]["golden"].endswith("replaced")
    assert len(snapshot(tmp_path)) == 2
    next(tmp_path.rglob("model.json")).write_text('{"format": 2}')
    assert "newer than this release" in diagnose(PADDLE, *flags)[1]["error"]


MISTAKES = {
    "raises": "raised KeyError: 'missing'\n  .*faults.py:\\d+: return",
    "nothing": "returned None, but this target needs a paddle Layer",
    "wider": r"other shapes than .*\n  first.conv.weight is \[8, 8, 5, 5\], but",
    "grey": r"(?s)your model .* raised .*images of \[4, 3, 40, 40\]",
    "labels": "returned Tensor for 4 images. Return float",
    "always_random": "first.act draws random numbers even when it is not training",
    "extra_layer": r"2 weights have no pair.*your pool.1.weight \[8, 8, 5, 5\]",
    "unrepeatable": "gives a loss of .* and then .* for one batch",
    "two_outputs": r"it returns \[\[4, 10\], \[4, 10\]\], but",
    "absent": "faults.py has no `absent`",
}


@pytest.mark.parametrize(
    "name", [pytest.param(x, marks=SLOW if i > 2 else ()) for i, x in enumerate(MISTAKES)]
)
def test_a_mistake_in_a_factory_is_put_down_to_it(name):
    with pytest.raises(CannotJudge, match=MISTAKES[name]):
        assert_conforms("paddle_dynamic", fault(name), "paddle_dynamic", PADDLE)


@pytest.mark.parametrize(
    ("arguments", "named", "message"),
    [
        (("build", "torch_dynamic", TORCH), {}, "MODULE:FUNCTION"),
        (("gone.py:build", "torch_dynamic", TORCH), {}, "no file gone.py"),
        ((lambda: None, "torch_dynamic", TORCH), {}, "with `def` at the top"),
        ((TORCH, "torch_dynamic"), {}, "go together"),
        ((TORCH,), {}, "name the trusted model"),
        ((TORCH,), {"golden_dir": "nowhere"}, "there is no golden"),
        ((TORCH, "torch_dynamic", TORCH), {"update_golden": True}, "needs --golden-dir"),
        ((TORCH, "torch_dynamic", TORCH), {"against_python": "nowhere"}, "not an executable"),
    ],
)
def test_a_wrong_request_is_refused(arguments, named, message):
    with pytest.raises(CannotJudge, match=message):
        assert_conforms("torch_dynamic", *arguments, **named)


@SLOW
def test_a_function_can_be_the_factory_and_a_difference_is_an_assertion(monkeypatch):
    monkeypatch.syspath_prepend(MODELS)
    from zoo_faults import small

    with pytest.raises(AssertionError, match=r"top.3.weight, update(?s:.*)0.1 times the rate"):
        assert_conforms("paddle_dynamic", small, "paddle_dynamic", PADDLE)


@SLOW
def test_what_cannot_be_trusted_or_held_is_refused(monkeypatch):
    python_for("oneflow")
    with pytest.raises(CannotJudge, match="returns NaN or infinity"):
        assert_conforms("paddle_dynamic", PADDLE, "paddle_dynamic", fault("not_finite"))
    with pytest.raises(CannotJudge, match="must run in float64"):
        assert_conforms("paddle_dynamic", PADDLE, "oneflow_static", TORCH)
    monkeypatch.setattr("conformance._port.client.MOST_NUMBERS", 1000)
    with pytest.raises(CannotJudge, match="over the limit of 1,000"):
        assert_conforms("paddle_dynamic", PADDLE, "paddle_dynamic", PADDLE)


@SLOW
def test_a_golden_is_an_error_once_a_layer_that_it_was_cut_at_has_no_pair(tmp_path):
    own = {"golden_dir": tmp_path}
    assert_conforms("paddle_dynamic", PADDLE, "paddle_dynamic", PADDLE, update_golden=True, **own)
    with pytest.raises(CannotJudge, match=r"around the trusted first\.act"):
        assert_conforms("paddle_dynamic", PADDLE, names={"first.act": ""}, **own)


SCRIPT = """
import torch
from conformance import assert_conforms

def build():
    return torch.nn.Sequential(torch.nn.Conv2d(3, 4, 3), torch.nn.BatchNorm2d(4, momentum=None))

"""


@SLOW
def test_a_count_of_batches_starts_afresh_and_a_check_at_import_does_not_recur(tmp_path):
    (tmp_path / "counts.py").write_text(SCRIPT)
    sides = ("torch_dynamic", f"{tmp_path}/counts.py:build") * 2
    assert "float64: conforms" in assert_conforms(*sides)
    (tmp_path / "counts.py").write_text(f"{SCRIPT}assert_conforms(*{sides})")
    with pytest.raises(CannotJudge, match="__main__"):
        assert_conforms(*sides)


@SLOW
def test_shared_layers_pass_and_a_recomputed_norm_moves_its_statistics_twice():
    sides = [f"{MODELS}/small_torch.py:{name}" for name in ("shared", "checkpointed")]
    assert "float64: conforms" in assert_conforms(*("torch_dynamic", sides[0]) * 2)
    with pytest.raises(AssertionError, match=r"first\.norm\.running_mean, buffers"):
        assert_conforms("torch_dynamic", sides[1], "torch_dynamic", TORCH)
    assert "float64: conforms" in assert_conforms(*("torch_dynamic", sides[1]) * 2)


ZOO = {
    "resnet18": ("torch_dynamic", "paddle_static", "layer3.1.conv2.weight"),
    "mobilenet_v2": ("paddle_dynamic", "torch_dynamic", "features.7.conv.1.2"),
    "mobilenet_v3_small": ("paddle_static", "torch_dynamic", "blocks.4.mid_se.scale_activation"),
}


def of_zoo(target, name):
    return f"{'torchvision' if 'torch' in target else 'paddle.vision'}.models:{name}"


@SLOW
@pytest.mark.parametrize("name", ZOO)
def test_the_two_zoos_agree_and_a_planted_fault_is_named(name):
    target, against, where = ZOO[name]
    trusted = against, of_zoo(against, name)
    assert "float64: conforms" in assert_conforms(target, of_zoo(target, name), *trusted)
    status, document = diagnose(f"{MODELS}/zoo_faults.py:{name}", target=target, against=trusted)
    assert (status, place(document)[0]) == (1, where)
    assert {x["where"] for x in document["findings"]} == {where}


def test_an_adapter_without_models_is_named_before_the_inputs_are_drawn():
    with pytest.raises(Unavailable, match="takes no models"):
        draw_inputs(reference, "os:getcwd", None, 0)
