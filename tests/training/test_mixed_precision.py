import dataclasses

import numpy as np
import pytest

from axis_faults import (
    NO_AUTOCAST,
    NOT_UNSCALED,
    PADDLE_SCALER_ON_A_CPU,
    STEPS_ON_OVERFLOW,
    scaled_gradient,
)
from conformance import Batch
from conformance._io.inputs import make_inputs, make_setup
from conformance._spec.operators.conv2d import Conv
from conformance._spec.precision import shorten
from conformance._training.worker.monitored import MonitoredTrainer
from conformance._training.worker.replay.replayer import Replayer
from support import MLP, SMOKE, conformance, diagnosed, one_step, python_for
from winograd import trainer_with

slow = pytest.mark.slow


def first_finding(folder, precision, fault):
    flags = ("--precision", precision)
    recipe = one_step(folder, 2, text=MLP)
    status, document = diagnosed(folder, "torch_dynamic", *flags, fault=fault, recipe=recipe)
    assert status == 1, document
    return document["findings"][0]


@slow
def test_bfloat16_passes_and_a_5_percent_error_is_all_that_is_found(tmp_path):
    fault, recipe = scaled_gradient("layer2.1.conv2", True), one_step(tmp_path, 2)
    flags = ("torch_dynamic", "--precision", "bfloat16")
    [found] = diagnosed(tmp_path, *flags, fault=fault, recipe=recipe)[1]["findings"]
    assert (found["phase"], found["where"]) == ("backward", "layer2.1.conv2.weight")
    assert found["cause"] == "gradient scaled by 1.05"
    status, document = diagnosed(tmp_path, *flags, recipe=recipe)
    assert status == 0, document


@slow
@pytest.mark.parametrize("of_weight", [True, False])
@pytest.mark.parametrize("layer", ["bn1", "layer1.0.conv2", "layer3.2.bn2", "layer4.2.conv3", "fc"])
def test_a_5_percent_error_is_placed_in_any_kind_of_layer(tmp_path, layer, of_weight):
    flags, fault = ("--precision", "bfloat16", "--steps", 1), scaled_gradient(layer, of_weight)
    found = diagnosed(tmp_path, "torch_dynamic", *flags, fault=fault, recipe="smoke")[1]["findings"]
    assert (found[0]["phase"], found[0]["where"]) == ("backward", layer + ".weight" * of_weight)
    assert "scaled by 1.05" in found[0]["cause"]


def test_gradients_that_keep_the_loss_scale_are_caught(tmp_path):
    found = first_finding(tmp_path, "bfloat16", NOT_UNSCALED)
    assert found["where"] == "fc.weight"
    assert "not unscaled: it holds the loss scale, 65536" in found["cause"]


@slow
def test_a_step_on_an_overflow_is_caught(tmp_path):
    flags = ("--precision", "float16")
    document = diagnosed(tmp_path, "torch_dynamic", *flags, fault=STEPS_ON_OVERFLOW)[1]
    assert any("the step was not skipped" in x["cause"] for x in document["findings"])


@slow
def test_autocast_that_does_nothing_is_an_error(tmp_path):
    status, document = diagnosed(tmp_path, "torch_dynamic", "--dtype=bfloat16", fault=NO_AUTOCAST)
    assert status == 2
    assert "autocast fell back silently" in document["error"]


@slow
@pytest.mark.parametrize("precision", ["bfloat16", "float16"])
def test_torch_passes_the_suite(precision):
    python_for("torch")
    result = conformance("test", "-m", "torch_dynamic", "-k", "smoke", "--precision", precision)
    assert result.returncode == 0, result.stdout
    assert "4 passed, 1 skipped" in result.stdout
    assert "measured for this run" not in result.stdout


@slow
def test_inductor_raises_no_alarm_although_it_fuses_and_saves_its_statistics_short(tmp_path):
    flags = ("--precision", "bfloat16", "--steps", 1)
    status, document = diagnosed(tmp_path, "torch_static", *flags, recipe="smoke")
    assert (status, document["verdict"], document["findings"]) == (2, "inconclusive", [])
    # Only gradients that the stable state leaves near zero, and the first layer's, are loose.
    coverage = document["coverage"]
    assert 145 < coverage["backward"]["sharp"] < 161
    assert [x["loose"] for phase, x in coverage.items() if phase != "backward"] == [0] * 4


@slow
@pytest.mark.parametrize("target", ["paddle_dynamic", "paddle_static"])
def test_paddles_adapter_drives_its_scaler_through_overflows(tmp_path, target):
    flags = ("--precision", "float16")
    status, document = diagnosed(tmp_path, target, *flags, fault=PADDLE_SCALER_ON_A_CPU)
    assert status == 0, document


@slow
@pytest.mark.parametrize("target", ["paddle_dynamic", "paddle_static"])
def test_paddles_autocast_is_refused_where_paddle_turns_it_off(tmp_path, target):
    fault = f"{PADDLE_SCALER_ON_A_CPU}Precision.watch = watch"
    status, document = diagnosed(tmp_path, target, "--precision", "float16", fault=fault)
    assert status == 2
    assert "a layer gives float32" in document["error"]


def replayed_with_short_operands(dropped, nearest):
    """Replay's findings under TF32's bounds, on a trainer whose convolutions round so."""

    def short(function):
        return lambda *own: function(*(np.float32(shorten(x, dropped, nearest)) for x in own))

    @dataclasses.dataclass(frozen=True)
    class ShortConv(Conv):
        forward = property(lambda self: short(Conv(self.stride, self.padding).forward))
        backward = property(lambda self: short(Conv(self.stride, self.padding).backward))

    setup = make_setup(SMOKE, mode="", dtype="tf32", device="cpu", threads=1)
    trainer = trainer_with(ShortConv, setup)
    inputs = make_inputs(SMOKE)
    trainer.load(inputs.weights, {})
    replayer = Replayer(trainer, setup, False, lambda _: None)
    replayer.replay_step(Batch(inputs.batches["images"][0, :2], inputs.batches["labels"][0, :2]), 0)
    return replayer.judge.findings


@pytest.mark.parametrize("nearest", [pytest.param(True, marks=slow), False])
def test_tf32s_bounds_hold_both_ways_of_rounding(nearest):
    assert not replayed_with_short_operands(13, nearest)


@slow
def test_tf32s_bounds_do_not_hold_bfloat16():
    first = replayed_with_short_operands(16, True)[0]
    assert first.where == "conv1"
    assert "bfloat16" in first.cause


@dataclasses.dataclass
class Scaler:
    """Stands for a trainer: its gradients overflow while its scale is above `limit`."""

    limit: float
    backs_off: bool = True
    skips: bool = True
    jumpy: bool = False
    scale: float = 2.0**16
    buffer: float = 0.0
    weight: float = 0.0

    def loss_scale(self):
        return self.scale

    def load(self, values, _):
        self.buffer = float(values["bn1.running_mean"])

    def read(self, name, part="value"):
        own = self.buffer if "running" in name else self.weight
        return np.array(self.gradient if part == "gradient" else own)

    def train_step(self, *_):
        overflows = self.scale > self.limit
        self.gradient, self.buffer = np.inf if overflows else 1.0, self.buffer + 1
        self.weight -= 0 if overflows and self.skips else self.gradient
        self.scale /= 2 if (overflows and self.backs_off) or self.jumpy else 1
        return 1.0


def supervised_step(scaler):
    setup = make_setup(SMOKE, mode="", dtype="float16", device="cpu", threads=1)
    trainer = MonitoredTrainer(scaler, setup, static=False)
    trainer.train_step(None)
    return trainer


def test_a_batch_that_overflows_is_taken_again_and_counts_once():
    trainer = supervised_step(scaler := Scaler(limit=100))
    assert (trainer.last_scale, scaler.buffer, scaler.weight, trainer.breaches) == (64, 1, -1, [])


@pytest.mark.parametrize(
    ("scaler", "cause"),
    [
        (Scaler(100, backs_off=False), "the loss scale stayed at 65536"),
        (Scaler(100, skips=False), "the step was not skipped"),
        (Scaler(np.inf, jumpy=True), "although every gradient is finite"),
        (Scaler(0), "not finite at any loss scale"),
    ],
)
def test_a_mishandled_overflow_is_a_finding(scaler, cause):
    [breach] = supervised_step(scaler).breaches
    assert cause in breach.cause
