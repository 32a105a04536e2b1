"""Where and how much a port drops, on the real frameworks."""

import dataclasses
import json
import shutil

import msgspec
import pytest

from conformance._port.files.golden import load_port_golden, save_port_golden
from ports import MODELS, TORCH, assert_sharp, diagnose

SLOW = pytest.mark.slow
PADDLE, ONEFLOW = "paddle_dynamic", "oneflow_dynamic"
SLIPS = {
    "functional": ("functional.site", "a rate of 0.9; its pair, functional.site, at 0.1"),
    "depth": ("depth.site", "a rate of 0.201; its pair, depth.site, at 0.2"),
    "missing": ("the trusted missing.site.drop", "a rate of 0.5; your model, there, at 0"),
    "extra": ("extra.site.drop", "a rate of 0.3; the trusted model, there, at 0"),
    "switched_off": ("the trusted switched_off.site", "a rate of 0.7; your model, there, at 0"),
    "unscaled": ("unscaled.site", "0.75 times as large; it is not divided by 1 - rate"),
    "channels": ("channels.site", "and one moves [1, 1, 4, 4]"),
    "wrong_axis": ("wrong_axis.site", "its mask is [1, 4, 1, 1]"),
    "before_tanh": ("before_tanh.site", "elsewhere or with another scale"),
    "before_pooling": ("before_pooling.site", "its pair's is [4, 4, 1, 4]"),
    "attention_rate": ("attention_rate.site", "0.08; its pair, attention_rate.site, at 0.05"),
    "attention_output": ("attention_output.site", "and one moves [1, 1, 1, 4]"),
    "twice": ("twice.site", "a rate of 0.19; the trusted model, there, at 0"),
    "layer_drop": ("layer_drop.site", "a rate of 0.55; its pair, layer_drop.site, at 0.45"),
}


def check(model, trusted, *flags, target=PADDLE, against=PADDLE):
    names = f"dropout:{model}", trusted and f"dropout:{trusted}"
    return diagnose(*names, "--dtype=float32", *flags, target=target, against=against)


def assert_found(result, *expected):
    status, document = result
    causes = {x["where"]: x["cause"] for x in document["findings"]}
    assert (status, len(document["findings"])) == (1, len(expected)), document["findings"]
    for where, cause in expected:
        assert cause in causes[where]


def assert_in_doubt(result, reason):
    status, document = result
    assert (status, document["verdict"]) == (2, "inconclusive")
    assert reason in document["verdicts"][0]["doubt"]


def test_each_slip_is_named_live_and_by_a_golden_and_other_spellings_pass(tmp_path):
    stored = "--golden-dir", tmp_path
    assert_found(check("slipped", "original", *stored, "--update-golden"), *SLIPS.values())
    assert_found(check("slipped", "", *stored), *SLIPS.values())
    folder = tmp_path / "smoke" / "dropout-slipped"
    folder.rename(folder.with_name("dropout-respelt"))
    assert_sharp(*check("respelt", "", *stored))


@SLOW
@pytest.mark.parametrize(
    ("target", "against"), [(TORCH, PADDLE), (ONEFLOW, TORCH), ("paddle_static", ONEFLOW)]
)
def test_each_framework_passes_other_spellings_and_names_each_slip(target, against):
    sides = {"target": target, "against": against}
    assert_sharp(*check("respelt", "original", **sides))
    assert_found(check("slipped", "original", **sides), *SLIPS.values())


@SLOW
@pytest.mark.parametrize("name", SLIPS)
def test_a_slip_is_caught_alone(name):
    assert_found(check(name, "original"), SLIPS[name])


@SLOW
@pytest.mark.parametrize(("target", "against"), [(PADDLE, TORCH), (ONEFLOW, PADDLE)])
def test_dropout_between_fused_recurrent_layers_is_measured(target, against):
    sides = {"target": target, "against": against}
    assert_sharp(*check("recurrent", "recurrent", **sides))
    cause = "a rate of 0.3; its pair, only.site.drop.lstm, at 0.1"
    assert_found(check("recurrent_slipped", "recurrent", **sides), ("only.site.drop.lstm", cause))


@SLOW
def test_stochastic_depth_may_move_across_a_tiny_layer_scale_but_not_across_a_bias():
    assert_sharp(*check("before_scale", "after_scale"))
    assert_found(check("before_bias", "after_scale"), ("only.site.drop", "but elsewhere"))


@SLOW
def test_neither_layers_that_work_in_place_nor_a_closed_gate_hide_a_rate(tmp_path):
    stored, sides = ("--golden-dir", tmp_path), {"target": TORCH, "against": TORCH}
    slip = "only.site.drop.drop", "a rate of 0.2; its pair, only.site.drop.drop, at 0.1"
    assert_found(check("in_place_slipped", "in_place", *stored, "--update-golden", **sides), slip)
    folder = tmp_path / "smoke" / "dropout-in_place_slipped"
    folder.rename(folder.with_name("dropout-in_place"))
    assert_sharp(*check("in_place", "", *stored, **sides))


@SLOW
def test_scaling_down_in_eval_differs_from_scaling_up_in_training():
    assert_found(check("downscaled", "plain"), ("only.site.drop", "mode is downscale_in_infer"))


@pytest.mark.parametrize(
    ("model", "trusted", "reason"),
    [
        ("by_integers", "plain", "in your only.site, it draws random numbers of a kind that"),
        pytest.param("uneven", "plain", "does not drop all elements at one rate", marks=SLOW),
        pytest.param("noisier", "noisy", "the noise in only.site is not its pair's", marks=SLOW),
        pytest.param("noisy", "plain", "no draw in your model acts as that in", marks=SLOW),
    ],
)
def test_randomness_that_cannot_be_compared_is_inconclusive(model, trusted, reason):
    assert_in_doubt(check(model, trusted), reason)


@SLOW
def test_the_same_noise_conforms():
    assert_sharp(*check("noisy", "noisy", against=TORCH))


@SLOW
def test_a_golden_without_measured_dropout_is_inconclusive_until_it_is_written_again(tmp_path):
    """Such a golden tells only which modules are random, and their attributes."""
    stored = "--golden-dir", tmp_path
    check("noisy", "noisy", *stored, "--update-golden")
    forget_drops(tmp_path / "smoke" / "dropout-noisy")
    assert_in_doubt(check("noisy", "", *stored), "write it again with --update-golden")
    assert check("noisy", "noisy", *stored, "--update-golden")[1]["golden"].endswith("replaced")
    assert check("noisy", "noisy", *stored, "--update-golden")[1]["golden"].endswith("unchanged")
    assert_sharp(*check("noisy", "", *stored))


def forget_drops(folder):
    golden = load_port_golden(folder)
    header = msgspec.structs.replace(golden.header, drops=None)
    save_port_golden(folder, dataclasses.replace(golden, header=header, drops=None))


@SLOW
def test_a_rate_that_is_edited_in_a_golden_is_refused(tmp_path):
    check("plain", "plain", "--golden-dir", tmp_path, "--update-golden")
    header = json.loads((path := next(tmp_path.rglob("model.json"))).read_text())
    header["drops"]["drops"][0]["rate"] = 0.1
    path.write_text(json.dumps(header))
    assert "was edited" in check("plain", "", "--golden-dir", tmp_path)[1]["error"]


@SLOW
@pytest.mark.parametrize(
    ("fault", "where", "cause"),
    [
        ("dropout_rate", "top.2", "a rate of 0.5; its pair, drop, at 0.25"),
        ("extra_dropout", "top.0", "a rate of 0.1; the trusted model, there, drops at 0"),
        ("dropout_of_rows", "top.2", "its mask is [4, 1]; its pair, drop, is a Dropout"),
    ],
)
def test_a_released_golden_holds_a_port_to_its_dropout_layers(tmp_path, fault, where, cause):
    source = MODELS / "released" / "smoke" / "small_paddle-build"
    shutil.copytree(source, tmp_path / "smoke" / f"faults-{fault}")
    result = diagnose(f"faults:{fault}", "", "--golden-dir", tmp_path, target=PADDLE)
    assert_found(result, (where, cause))
