"""Choosing the device, the flags and the trainer for a mode."""

import os
from collections.abc import Callable
from typing import Any

from conformance import Environment, Refused, Setup, Trainer
from conformance_oneflow._eager import EagerTrainer
from conformance_oneflow._graph import GraphTrainer
from conformance_oneflow._kernels import choose_kernels
from conformance_oneflow._libraries import cuda_versions, flow
from conformance_oneflow._optimizer import lacking
from conformance_oneflow._precision import allow_tf32, confirm_products
from conformance_oneflow._profiler import profile, synchronise
from conformance_oneflow._user_model import OneFlowModel

__all__ = ["build", "environment", "open_model", "profile", "synchronise"]


def environment(mode: str, device: str) -> Environment:
    _select(device)
    versions, platform = {"oneflow": flow.__version__}, {}
    if device.startswith("cuda"):
        versions |= cuda_versions()
        platform = {"gpu": flow.cuda.get_device_name(int(device.partition(":")[2] or 0))}
    return Environment(versions=versions, platform=platform)


def build(setup: Setup) -> Trainer:
    _select(setup.device)
    flow.set_num_threads(setup.threads)
    if setup.precision == "tf32":
        allow_tf32(setup.device)
    choose_kernels(setup.device, setup.repeatable)
    confirm_products(setup)
    if setup.channels_last and setup.device == "cpu":
        raise lacking("has no channels-last batch norm on a CPU: it aborts (batch_norm_nhwc_eval)")
    os.environ["ONEFLOW_ENABLE_NHWC"] = str(int(setup.channels_last))
    return GraphTrainer(setup) if setup.mode == "static" else EagerTrainer(setup)


def open_model(factory: Callable[[], Any], setup: Setup, seed: int) -> OneFlowModel:
    _select(setup.device)
    flow.set_num_threads(setup.threads)
    choose_kernels(setup.device, setup.repeatable)
    confirm_products(setup)
    flow.manual_seed(seed)
    if not isinstance(model := factory(), flow.nn.Module):
        raise TypeError(flow.nn.Module)
    return OneFlowModel(model, setup)


def _select(device: str) -> None:
    if device.startswith("cuda"):
        count = flow.cuda.device_count() if flow.cuda.is_available() else 0
        if int(device.partition(":")[2] or 0) >= count:
            raise Refused(
                f"--device {device}: OneFlow {flow.__version__} sees {count} GPUs. "
                "Check the driver and CUDA_VISIBLE_DEVICES, or use --device cpu."
            )
    elif device != "cpu":
        try:
            flow.zeros(1, device=device).numpy()
        except RuntimeError:
            raise Refused(
                f"--device {device}: OneFlow {flow.__version__} has no such device. Install its "
                "plugin, or use --device cpu."
            ) from None
