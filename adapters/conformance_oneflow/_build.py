"""Choosing the device, the flags and the trainer for a mode."""

from collections.abc import Callable
from typing import Any

from conformance import Environment, Refused, Setup, Trainer
from conformance_oneflow._eager import EagerTrainer
from conformance_oneflow._graph import GraphTrainer
from conformance_oneflow._libraries import flow
from conformance_oneflow._user_model import UserModel


def environment(mode: str, device: str) -> Environment:
    _select(device)
    platform = {"gpu": flow.cuda.get_device_name(device)} if device != "cpu" else {}
    return Environment(versions={"oneflow": flow.__version__}, platform=platform)


def build(setup: Setup) -> Trainer:
    _select(setup.device)
    flow.set_num_threads(setup.threads)
    return GraphTrainer(setup) if setup.mode == "static" else EagerTrainer(setup)


def open_model(factory: Callable[[], Any], setup: Setup, seed: int) -> UserModel:
    _select(setup.device)
    flow.set_num_threads(setup.threads)
    flow.manual_seed(seed)
    if not isinstance(model := factory(), flow.nn.Module):
        raise TypeError(flow.nn.Module)
    return UserModel(model, setup)


def _select(device: str) -> None:
    if device.startswith("cuda"):
        count = flow.cuda.device_count() if flow.cuda.is_available() else 0
        if int(device.partition(":")[2] or 0) >= count:
            raise Refused(
                f"--device {device}: OneFlow {flow.__version__} sees {count} GPUs. "
                "Check the driver and CUDA_VISIBLE_DEVICES, or use --device cpu."
            )
        # OneFlow has no switch for deterministic cuDNN kernels. This one at least keeps timing
        # out of their choice.
        flow.backends.cudnn.enable_conv_heuristic_search_algo(True)
