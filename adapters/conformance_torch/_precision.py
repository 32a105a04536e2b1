"""TF32, and autocast with its loss scaler."""

from contextlib import nullcontext
from functools import partial
from typing import Any

import torch
from numpy.typing import NDArray

from conformance import Refused, Unavailable, confirm_tf32

_SHORT = {"bfloat16": torch.bfloat16, "float16": torch.float16}


def confirm_products(device: torch.device, tf32: bool) -> None:
    if device.type != "cpu":
        switches = "NVIDIA_TF32_OVERRIDE and TORCH_ALLOW_TF32_CUBLAS_OVERRIDE"
        confirm_tf32(tf32, partial(_multiply, device), switches)


def _multiply(
    device: torch.device, x: Any, weight: Any, dy: Any, stride: int
) -> list[NDArray[Any]]:
    x, weight, dy = (torch.tensor(a, device=device, requires_grad=True) for a in (x, weight, dy))
    functional = torch.nn.functional
    y = functional.linear(x, weight) if x.ndim == 2 else functional.conv2d(x, weight, None, stride)
    return [own.detach().cpu().numpy() for own in (y, *torch.autograd.grad(y, (x, weight), dy))]


class Precision:
    """Without autocast, the scaler passes everything through."""

    def __init__(self, name: str, device: torch.device) -> None:
        self._dtype, self._kind = _SHORT.get(name), device.type
        self.scaler = torch.amp.GradScaler(device.type, enabled=self._dtype is not None)
        if name == "tf32":
            if device.type != "cuda" or torch.cuda.get_device_capability(device)[0] < 8:
                raise Unavailable("TF32 needs an NVIDIA GPU from Ampere on. Use --device cuda.")
            torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = True
            confirm_products(device, tf32=True)

    def autocast(self) -> Any:
        if not self._dtype:
            return nullcontext()
        # A cached cast would be shared by the probes' pass, which has no gradients.
        return torch.autocast(self._kind, self._dtype, cache_enabled=False)

    def confirm(self, logits: torch.Tensor) -> None:
        if self._dtype and logits.dtype != self._dtype:
            raise Refused(f"autocast fell back silently: the logits are {logits.dtype}.")
