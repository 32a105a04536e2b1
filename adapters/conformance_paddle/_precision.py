"""TF32, and `auto_cast` with its loss scaler."""

from contextlib import nullcontext
from typing import Any

import paddle

from conformance import Refused, Setup, Unavailable

_SHORT = ("bfloat16", "float16")


def allow_tf32(device: str) -> None:
    if not device.startswith("cuda") or paddle.device.cuda.get_device_capability()[0] < 8:
        raise Unavailable("TF32 needs an NVIDIA GPU from Ampere on. Use --device cuda.")
    paddle.base.core.set_cublas_switch(True)
    paddle.base.core.set_cudnn_switch(True)


def widened(tensor: Any) -> Any:
    """Dygraph and programs have dtypes of their own, which share only the end of their names."""
    return tensor.astype("float32") if str(tensor.dtype).endswith("16") else tensor


class Precision:
    """Paddle scales the loss only in float16: bfloat16 has float32's range."""

    def __init__(self, setup: Setup) -> None:
        self._dtype = setup.precision if setup.precision in _SHORT else ""
        self._scaler: Any = None
        if self._dtype and setup.device == "cpu":
            raise Unavailable("Paddle turns auto_cast off on a CPU. Use --device cuda.")
        if self._dtype == "float16":
            self._scaler = paddle.amp.GradScaler(
                init_loss_scaling=2.0**16, decr_every_n_nan_or_inf=1
            )
            # At an overflow it prints float(scale), which NumPy 2.4 refuses for a vector of one.
            self._scaler._scale = self._scaler._scale.reshape([])

    def autocast(self) -> Any:
        return paddle.amp.auto_cast(dtype=self._dtype) if self._dtype else nullcontext()

    def confirm(self, logits: Any) -> None:
        if self._dtype and logits.dtype != getattr(paddle, self._dtype):
            raise Refused(f"auto_cast fell back silently: the logits are {logits.dtype}.")

    def loss_scale(self) -> float:
        return float(self._scaler._scale) if self._scaler else 1.0

    def scale(self, loss: Any) -> Any:
        return self._scaler.scale(loss) if self._scaler else loss

    def unscale(self, optimizer: Any) -> None:
        if self._scaler:
            self._scaler.unscale_(optimizer)

    def step(self, optimizer: Any) -> bool:
        """Whether the step was made."""
        if not self._scaler:
            optimizer.step()
            return True
        before = self.loss_scale()
        self._scaler.step(optimizer)
        self._scaler.update()
        return self.loss_scale() >= before

    def rehearse(self, parameters: list[Any]) -> None:
        """All that a step does to the gradients and the loss scale."""
        if self._scaler:
            self.step(paddle.optimizer.SGD(0.0, parameters))
