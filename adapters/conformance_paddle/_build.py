"""Choosing the device, the flags and the trainer for a mode."""

import os
from collections.abc import Callable
from typing import Any

import paddle

from conformance import Environment, Refused, Setup, Trainer, Unavailable
from conformance_paddle._dygraph import DygraphTrainer
from conformance_paddle._precision import allow_tf32
from conformance_paddle._profiler import peak_memory, profile, synchronise
from conformance_paddle._program import ProgramTrainer
from conformance_paddle._user_model import UserModel

__all__ = ["build", "environment", "open_model", "peak_memory", "profile", "synchronise"]


def environment(mode: str, device: str) -> Environment:
    _select(device)
    if "cinn" in mode and not paddle.is_compiled_with_cinn():
        raise Unavailable(f"Paddle {paddle.__version__} was built without CINN.")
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
    _select(setup.device)
    paddle.base.core.set_num_threads(setup.threads)
    paddle.set_default_dtype(setup.dtype)
    # Every tensor is loaded next, and Paddle's random initialisers are slow.
    paddle.nn.initializer.set_global_initializer(paddle.nn.initializer.Constant(0))
    if setup.precision == "tf32":
        allow_tf32(setup.device)
    return ProgramTrainer(setup) if setup.mode == "program" else DygraphTrainer(setup)


def open_model(factory: Callable[[], Any], setup: Setup, seed: int) -> UserModel:
    if setup.mode == "program":
        raise Unavailable("a Program is built by hand, not from a factory. Use paddle_static.")
    _select(setup.device)
    paddle.base.core.set_num_threads(setup.threads)
    paddle.set_default_dtype("float32")
    paddle.seed(seed)
    if not isinstance(model := factory(), paddle.nn.Layer):
        raise TypeError(paddle.nn.Layer)
    paddle.set_default_dtype(setup.dtype)
    return UserModel(model, setup)


def _select(device: str) -> None:
    if device.startswith("cuda"):
        count = paddle.device.cuda.device_count() if paddle.is_compiled_with_cuda() else 0
        if int(device.partition(":")[2] or 0) >= count:
            raise Refused(
                f"--device {device}: Paddle {paddle.__version__} sees {count} GPUs. Install "
                "paddlepaddle-gpu and check the driver, or use --device cpu."
            )
        paddle.set_flags(
            {"FLAGS_cudnn_deterministic": True, "FLAGS_cudnn_exhaustive_search": False}
        )
        paddle.base.core.set_cublas_switch(False)
        paddle.base.core.set_cudnn_switch(False)
    try:
        paddle.set_device(device.replace("cuda", "gpu"))
    except ValueError as error:
        raise Refused(
            f"--device {device}: Paddle {paddle.__version__} has no such device ({error}). Install "
            "its plugin, or use --device cpu."
        ) from None
