"""TF32, and autocast with its loss scaler."""

from contextlib import nullcontext
from typing import Any

import torch

from conformance import Refused, Unavailable

_SHORT = {"bfloat16": torch.bfloat16, "float16": torch.float16}


class Precision:
    """Without autocast, the scaler passes everything through."""

    def __init__(self, name: str, device: torch.device) -> None:
        self._dtype, self._kind = _SHORT.get(name), device.type
        self.scaler = torch.amp.GradScaler(device.type, enabled=self._dtype is not None)
        if name == "tf32":
            if device.type != "cuda" or torch.cuda.get_device_capability(device)[0] < 8:
                raise Unavailable("TF32 needs an NVIDIA GPU from Ampere on. Use --device cuda.")
            torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = True

    def autocast(self) -> Any:
        if not self._dtype:
            return nullcontext()
        # A cached cast would be shared by the probes' pass, which has no gradients.
        return torch.autocast(self._kind, self._dtype, cache_enabled=False)

    def confirm(self, logits: torch.Tensor) -> None:
        if self._dtype and logits.dtype != self._dtype:
            raise Refused(f"autocast fell back silently: the logits are {logits.dtype}.")
