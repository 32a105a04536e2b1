"""TF32."""

import os
from functools import partial
from typing import Any

from numpy.typing import NDArray

from conformance import Setup, confirm_tf32
from conformance_oneflow._libraries import TF32_SWITCH, flow
from conformance_oneflow._optimizer import lacking


def allow_tf32(device: str) -> None:
    """OneFlow reads the switch when it first uses a GPU."""
    index = int(device.partition(":")[2] or 0)
    if not device.startswith("cuda") or flow.cuda.get_device_capability(index)[0] < 8:
        raise lacking("has TF32 only on an NVIDIA GPU from Ampere on")
    os.environ[TF32_SWITCH] = "1"


def confirm_products(setup: Setup) -> None:
    if setup.device != "cpu":
        switches = f"NVIDIA_TF32_OVERRIDE and {TF32_SWITCH}"
        confirm_tf32(setup.precision == "tf32", partial(_multiply, setup.device), switches)


def _multiply(device: str, x: Any, weight: Any, dy: Any, stride: int) -> list[NDArray[Any]]:
    x, weight, dy = (flow.tensor(a, device=device, requires_grad=True) for a in (x, weight, dy))
    functional = flow.nn.functional
    y = functional.linear(x, weight) if x.ndim == 2 else functional.conv2d(x, weight, None, stride)
    y.backward(dy.detach())
    return [tensor.detach().cpu().numpy() for tensor in (y, x.grad, weight.grad)]
