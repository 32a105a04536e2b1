"""Choosing the device, the flags and the trainer for a mode."""

import os
from collections.abc import Callable
from typing import Any

import paddle

from conformance import Environment, Refused, Setup, Trainer, Unavailable
from conformance_paddle import GPU_BUILD, TF32_OVERRIDE
from conformance_paddle._dygraph import DygraphTrainer
from conformance_paddle._kernels import choose_kernels
from conformance_paddle._precision import confirm_products, require_tf32
from conformance_paddle._profiler import peak_memory, profile, synchronise
from conformance_paddle._program import ProgramTrainer
from conformance_paddle._user_model import PaddleModel

__all__ = ["build", "environment", "open_model", "peak_memory", "preload", "profile", "synchronise"]

# Importing Paddle 3.3.0 sets it to 0, and cuBLAS and cuDNN have not read it yet.
if TF32_OVERRIDE is None:
    os.environ.pop("NVIDIA_TF32_OVERRIDE", None)


def preload() -> bool:
    """A build for a device opens its driver on import."""
    return not paddle.device.get_available_device() and not paddle.is_compiled_with_cuda()


def environment(mode: str, device: str) -> Environment:
    _select(device)
    if "cinn" in mode and not paddle.is_compiled_with_cinn():
        raise Unavailable(f"Paddle {paddle.__version__} was built without CINN. {GPU_BUILD}")
    if "cinn" in mode and device == "cpu":
        raise Unavailable("Paddle applies CINN only on a GPU. Use --device cuda.")
    versions = {"paddle": paddle.__version__, "paddle_commit": paddle.version.commit[:10]}
    switches = ("FLAGS_use_onednn", "FLAGS_use_mkldnn")
    platform = {name: os.environ[name] for name in switches if name in os.environ}
    if device.startswith("cuda"):
        versions |= {"cuda": paddle.version.cuda(), "cudnn": str(paddle.get_cudnn_version())}
        platform = {"gpu": paddle.device.cuda.get_device_name(int(device.partition(":")[2] or 0))}
    return Environment(versions=versions, platform=platform)


def build(setup: Setup) -> Trainer:
    _prepare(setup)
    paddle.set_default_dtype(setup.dtype)
    # Every tensor is loaded next, and Paddle's random initialisers are slow.
    paddle.nn.initializer.set_global_initializer(paddle.nn.initializer.Constant(0))
    return ProgramTrainer(setup) if setup.mode == "program" else DygraphTrainer(setup)


def open_model(factory: Callable[[], Any], setup: Setup, seed: int) -> PaddleModel:
    if setup.mode == "program":
        raise Unavailable("a Program is built by hand, not from a factory. Use paddle_static.")
    _prepare(setup)
    paddle.set_default_dtype("float32")
    paddle.seed(seed)
    if not isinstance(model := factory(), paddle.nn.Layer):
        raise TypeError(paddle.nn.Layer)
    paddle.set_default_dtype(setup.dtype)
    return PaddleModel(model, setup)


def _prepare(setup: Setup) -> None:
    _select(setup.device)
    paddle.base.core.set_num_threads(setup.threads)
    if tf32 := setup.precision == "tf32":
        require_tf32(setup.device)
    choose_kernels(setup.device, setup.repeatable, tf32)
    confirm_products(setup)


def _select(device: str) -> None:
    if device.startswith("cuda"):
        built = paddle.is_compiled_with_cuda()
        count = paddle.device.cuda.device_count() if built else 0
        if int(device.partition(":")[2] or 0) >= count:
            check = "Check the driver and CUDA_VISIBLE_DEVICES, or use --device cpu."
            raise Refused(
                f"--device {device}: Paddle {paddle.__version__} sees {count} GPUs. "
                + (check if built else f"It was built without CUDA. {GPU_BUILD}")
            )
        # Without the library it answers None, and -1 from then on.
        if (paddle.get_cudnn_version() or -1) < 0:
            raise Refused(
                f"--device {device}: Paddle {paddle.__version__} cannot load cuDNN. Put the one "
                f"that it was built for on LD_LIBRARY_PATH, or change the build. {GPU_BUILD}"
            )
    try:
        paddle.set_device(device.replace("cuda", "gpu"))
    except ValueError as error:
        raise Refused(
            f"--device {device}: Paddle {paddle.__version__} has no such device ({error}). Install "
            "its plugin, or use --device cpu."
        ) from None
