"""A checkpoint keeps the loss scale, so a resumed mixed-precision run equals an unbroken one."""

import shutil

import msgspec
import pytest

from axis_faults import PADDLE_SCALER_ON_A_CPU
from conformance._io.inputs import make_setup
from conformance._io.runs.checkpoint import FILE_NAME, Scaling, load_header
from conformance._io.runs.run import load_info
from conformance._training.worker.monitored import MonitoredTrainer
from support import MLP, SMOKE, TINY, conformance, one_step, sabotaged

# The scale doubles at every second update, so the count of updates must be kept too.
GROWS = {
    "torch": """
import functools, torch
torch.amp.GradScaler = functools.partial(torch.amp.GradScaler, growth_interval=2)
""",
    "paddle": PADDLE_SCALER_ON_A_CPU
    + """
import functools
paddle.amp.GradScaler = functools.partial(paddle.amp.GradScaler, incr_every_n_steps=2)
""",
}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("target", "flags"),
    [
        ("torch_dynamic", ["--precision=bfloat16"]),
        ("torch_dynamic", ["--precision=bfloat16", "--ranks=2"]),
        ("paddle_dynamic", ["--precision=float16"]),
    ],
)
def test_a_resumed_run_scales_as_an_unbroken_one(tmp_path, target, flags):
    framework = target.partition("_")[0]
    recipe = one_step(tmp_path, text=MLP if framework == "torch" else TINY)
    python = sabotaged(tmp_path, framework, GROWS[framework])
    for out, steps in (("whole", 2), ("parts", 1), ("parts", 2)):
        own = ("--out", tmp_path / out, f"--steps={steps}", f"--python={framework}={python}")
        done = conformance("run", recipe, "--target", target, "--resume", *own, *flags)
        assert done.returncode == 0, done.stdout + done.stderr
    folders = [tmp_path / out / target for out in ("whole", "parts")]
    whole, parts = (load_header(x / FILE_NAME).scaling for x in folders)
    assert whole == parts
    assert (whole.scale, whole.steps) == (2 * whole.last_scale, 0)
    whole, parts = map(load_info, folders)
    for key in ("losses", "state_checksum", "evidence"):
        assert getattr(whole, key) == getattr(parts, key)
    shutil.rmtree(tmp_path)


class Scaler:
    state = 65536.0, 0

    def read_scaler(self):
        return self.state

    def load_scaler(self, scale, steps):
        self.state = scale, steps


def supervised(trainer):
    setup = make_setup(SMOKE, mode="", dtype="float16", device="cpu", threads=1)
    return MonitoredTrainer(trainer, setup, static=False)


def test_what_a_checkpoint_keeps_reaches_the_scaler():
    kept = Scaling(scale=8.0, steps=5, last_scale=4.0, overflows=14)
    trainer = supervised(scaler := Scaler())
    trainer.resume_scaling(**msgspec.to_builtins(kept))
    assert scaler.state == (8.0, 5)
    assert msgspec.convert(trainer.scaling(), Scaling) == kept


def test_an_adapter_need_not_keep_its_scale():
    trainer = supervised(object())
    trainer.resume_scaling(scale=8.0, steps=1, last_scale=8.0, overflows=13)
    assert (trainer.scaling(), trainer.last_scale) == ({}, 1.0)
