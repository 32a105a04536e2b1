"""What only a GPU run meets, as far as a CPU can show it. The frameworks are real, and are told
that they have a GPU."""

import configparser
import dataclasses
import json
import shlex
from fnmatch import fnmatch

import numpy as np
import pytest

from conformance import Refused
from conformance._core.locations import SHIPPED_GOLDENS
from conformance._io.goldens.divergences import load_divergences
from conformance._io.targets import find_target
from conformance._runtime.settings import make_settings
from conformance._spec.operators.conv2d import Conv
from conformance._spec.precision import shorten
from conformance._spec.tf32 import confirm_tf32
from conformance._training.clients import platform_of, setup_for
from support import (
    CLONE,
    MLP,
    SMOKE,
    conformance,
    diagnosed,
    in_framework,
    one_step,
    python_for,
    sabotaged,
)

PRELUDE = """
import dataclasses, json, os, types
import numpy as np
from conformance import Refused, Setup
from conformance._spec.precision import shorten

SETUP = Setup(
    mode="dynamic", dtype="float32", device="cuda", threads=1, classes=2, image_size=32,
    bn_eps=1e-5, bn_momentum=0.1, learning_rate=1.0, momentum=0.0, weight_decay=0.0,
)
tensor_cores = None

def operand(x):
    return np.float32(shorten(x, 13, True)) if tensor_cores() else x

def attempt(action, cores, **settings):
    global tensor_cores
    tensor_cores = cores
    try:
        action(dataclasses.replace(SETUP, **settings))
    except Refused as refusal:
        return str(refusal)
    return {"deterministic": deterministic()}

def attempts(build, switched_on):
    return {
        "bench": attempt(build, switched_on, repeatable=False),
        "float32": attempt(build, switched_on),
        "stuck on": attempt(build, lambda: True),
        "tf32": attempt(build, switched_on, precision="tf32"),
        "stuck off": attempt(build, lambda: False, precision="tf32"),
    }
"""
# In each, new tensors stay on the CPU, and hold what tensor cores would read of them.
TORCH = """
import torch
from conformance_torch._device import select
from conformance_torch._precision import Precision

create = torch.tensor
torch.tensor = lambda x, device, **more: create(operand(x), **more)
torch.cuda.device_count, torch.cuda.set_device = lambda: 1, lambda _: None
torch.cuda.get_device_capability = lambda _: (8, 0)
deterministic = torch.are_deterministic_algorithms_enabled
found = attempts(
    lambda setup: Precision(setup.precision, select(setup.device, setup.repeatable)),
    lambda: torch.backends.cudnn.allow_tf32 and torch.backends.cuda.matmul.allow_tf32,
)
"""
PADDLE = """
os.environ.pop("NVIDIA_TF32_OVERRIDE", None)
import conformance_paddle, paddle
os.environ.setdefault("NVIDIA_TF32_OVERRIDE", "0")  # As importing 3.3.0 does.
from conformance_paddle import _build
from conformance_paddle._precision import Precision

def autocast(dtype, static):
    convolution = paddle.nn.Conv2D(1, 1, 1)
    convolution.register_forward_post_hook(lambda _, x, y: y.astype(dtype))
    precision = Precision(dataclasses.replace(SETUP, precision="bfloat16"))
    precision.watch(convolution)
    model = paddle.nn.Sequential(convolution)
    model = paddle.jit.to_static(model, full_graph=True) if static else model
    logits = model(paddle.ones([1, 1, 1, 1])).astype("float32")
    return attempt(lambda _: precision.confirm(logits), None)

flags, create = {}, paddle.to_tensor
deterministic = lambda: flags.get("FLAGS_cudnn_deterministic", False)
casts = {f"{x}, {y}": autocast(x, y) for x in ("bfloat16", "float32") for y in (False, True)}
paddle.to_tensor = lambda x, **more: create(operand(x), **more)
paddle.set_flags, paddle.set_device = flags.update, lambda _: None
paddle.is_compiled_with_cuda, paddle.get_cudnn_version = lambda: True, lambda: 90000
paddle.device.cuda.device_count = lambda: 1
paddle.device.cuda.get_device_capability = lambda: (8, 0)
_build.DygraphTrainer = lambda _: paddle.enable_static()  # As a Program does.
found = casts | attempts(
    _build.build,
    lambda: flags["FLAGS_cublas_allow_tf32"] and os.getenv("NVIDIA_TF32_OVERRIDE") != "0",
)
for answer in (None, -1):
    paddle.get_cudnn_version = lambda: answer
    found[f"cuDNN {answer}"] = attempt(lambda _: _build.environment("dynamic", "cuda"), None)
"""
ONEFLOW = """
from conformance_oneflow import _build
from conformance_oneflow._libraries import TF32_SWITCH, flow

def deterministic():
    seen_by_kernels = flow.framework.c_api_util.CurrentResource()
    return seen_by_kernels.cudnn_conf.cudnn_conv_use_deterministic_algo_only

create = flow.tensor
flow.tensor = lambda x, device, **more: create(operand(x), **more)
flow.cuda.is_available, flow.cuda.device_count = lambda: True, lambda: 1
flow.cuda.get_device_capability = lambda _: (8, 0)
_build.EagerTrainer = lambda _: None
found = attempts(_build.build, lambda: os.environ[TF32_SWITCH] == "1")
"""
SCRIPTS = {"torch": TORCH, "paddle": PADDLE, "oneflow": ONEFLOW}


def outcomes(framework):
    script = f"{PRELUDE}{SCRIPTS[framework]}print(json.dumps(found))"
    return json.loads(in_framework(framework, script))


@pytest.mark.slow
@pytest.mark.parametrize("framework", SCRIPTS)
def test_an_adapter_chooses_its_kernels_and_proves_its_precision(framework):
    found = outcomes(framework)
    assert found["bench"] == {"deterministic": False}
    assert found["float32"] == found["tf32"] == {"deterministic": True}
    assert "float32 was asked for, but matrix products round" in found["stuck on"]
    assert "TF32 was asked for, but matrix products have float32's error" in found["stuck off"]
    if framework == "paddle":
        for static in (False, True):
            assert isinstance(found[f"bfloat16, {static}"], dict), "float32 logits are right"
            assert "a layer gives float32" in found[f"float32, {static}"]
        for answer in (None, -1):
            assert "cannot load cuDNN" in found[f"cuDNN {answer}"]
            assert "paddlepaddle-gpu -i" in found[f"cuDNN {answer}"]


def multiplying(short=(), nearest=True, scale=1.0):
    """`short` names the results that come from TF32 operands."""

    def multiply(x, weight, dy, stride):
        def compute(x, weight, dy):
            if x.ndim == 2:
                return x @ weight.T, dy @ weight, dy.T @ x
            return Conv(stride, 0).forward(x, weight), *Conv(stride, 0).backward(dy, x, weight)

        rounded = compute(*(np.float32(shorten(own, 13, nearest)) for own in (x, weight, dy)))
        names = (f"{'linear' if x.ndim == 2 else 'conv'} {own}" for own in ("y", "dx", "dweight"))
        rows = zip(names, rounded, compute(x, weight, dy), strict=True)
        return [scale * (theirs if name in short else plain) for name, theirs, plain in rows]

    return multiply


@pytest.mark.parametrize(
    ("wanted", "multiply", "message"),
    [
        (False, multiplying(["conv dweight"]), "convolutions round their operands"),
        (False, multiplying(["linear y"], nearest=False), "matrix products round their operands"),
        (True, multiplying(["conv y"]), "matrix products have float32's error"),
        (True, multiplying(["linear y"]), "convolutions have float32's error"),
    ],
)
def test_each_kind_of_product_is_proved(wanted, multiply, message):
    with pytest.raises(Refused, match=f"{message}.* Check A_SWITCH"):
        confirm_tf32(wanted, multiply, "A_SWITCH")


def test_a_product_that_is_wrong_in_another_way_is_left_to_replay():
    assert confirm_tf32(False, multiplying(scale=0.999), "") is None


@pytest.mark.parametrize(
    ("name", "target", "holds"),
    [
        ("biased_running_variance", "paddle_prim", True),
        ("biased_running_variance", "paddle_cinn", True),
        ("biased_running_variance", "paddle_prim_cinn", True),
        ("biased_running_variance", "paddle_static", False),
        ("exact_clip_norm", "paddle_dynamic", True),
        ("cosine_from_last_epoch", "paddle_static", True),
        ("last_epoch_steps_twice", "torch_dynamic", True),
        ("damped_first_step", "oneflow_dynamic", True),
        ("program_clip_by_value", "paddle_dynamic", False),
        ("floored_logits", "paddle_dynamic", False),
    ],
)
def test_a_divergence_in_shared_code_holds_on_every_device(name, target, holds):
    framework, listed = target.partition("_")[0], load_divergences(SHIPPED_GOLDENS)
    [entry] = [x for x in listed if (x.framework, x.name) == (framework, name)]
    for device in ("cuda:1", "xpu"):
        assert entry.concerns(target, {framework: "0.9"}, device) == holds


def test_only_a_device_tells_the_kernels_of_bench_from_the_suites():
    def platform(device, repeatable):
        settings = dataclasses.replace(make_settings(device=device), repeatable=repeatable)
        return platform_of(setup_for(find_target("torch_dynamic"), SMOKE, "float32", settings))

    assert platform("cuda", False) == platform("cuda", True) | {"deterministic": "no"}
    assert platform("cpu", False) == platform("cpu", True)


TELLS_ITS_KERNELS = """
import conformance_torch._trainer as trainer
from conformance import Environment, Refused
from conformance_torch import _ops_calls
def tell(device, repeatable):
    raise Refused(f"{device}, repeatable: {repeatable}")
trainer.environment = lambda *_: Environment(versions={"torch": "2"})
trainer.select = _ops_calls.choose_kernels = tell
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    ("flags", "told"),
    [
        (["--only=train"], "False"),
        (["--only=conv", "--batch-size=2"], "False"),
        (["--only=train", "--deterministic"], "True"),
    ],
)
def test_bench_leaves_the_kernels_to_the_framework(tmp_path, flags, told):
    python = sabotaged(tmp_path, "torch", TELLS_ITS_KERNELS)
    own = ("--target=torch_dynamic", "--device=cuda", f"--python=torch={python}")
    assert f"cuda, repeatable: {told}" in conformance("bench", "smoke", *own, *flags).stdout


@pytest.mark.slow
@pytest.mark.parametrize("flags", [("oneflow_dynamic", "--ranks=2"), ("oneflow_static",)])
def test_oneflow_trains_with_its_session_started_early(tmp_path, flags):
    early = "from conformance_oneflow import _build as b; choose = b.choose_kernels\n"
    early += "b.choose_kernels = lambda *_: choose('cuda', True)"
    recipe = one_step(tmp_path, text=MLP)
    status, document = diagnosed(tmp_path, *flags, "--dtype=float32", fault=early, recipe=recipe)
    assert status == 0, document


@pytest.mark.slow
def test_doctor_says_how_to_get_paddles_gpu_build():
    python_for("paddle")
    lines = conformance("doctor", "--device=cuda", CUDA_VISIBLE_DEVICES="").stdout.splitlines()
    assert "paddlepaddle-gpu -i" in next(x for x in lines if x.startswith("paddle_cinn"))


def test_tox_keeps_its_selection_and_passes_the_gpus_variables():
    tox = configparser.ConfigParser(interpolation=None)
    tox.read(CLONE / "tox.ini")
    words = shlex.split(tox["testenv:paddle-gpu"]["commands"])
    assert words[-3:] == ["-k", "smoke", "{posargs}"]
    for name in ("FLAGS_use_cinn", "NCCL_DEBUG", "NVIDIA_VISIBLE_DEVICES", "CUDNN_LOGLEVEL_DBG"):
        assert any(fnmatch(name, x) for x in tox["testenv"]["pass_env"].split()), name
