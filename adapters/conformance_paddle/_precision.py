"""TF32, and `auto_cast` with its loss scaler."""

from contextlib import nullcontext
from typing import Any

import paddle
from numpy.typing import NDArray

from conformance import Refused, Setup, Unavailable, confirm_tf32
from conformance_paddle import _internals

_SHORT = ("bfloat16", "float16")


def require_tf32(device: str) -> None:
    if not device.startswith("cuda") or paddle.device.cuda.get_device_capability()[0] < 8:
        raise Unavailable("TF32 needs an NVIDIA GPU from Ampere on. Use --device cuda.")


def confirm_products(setup: Setup) -> None:
    if setup.device != "cpu":
        paddle.disable_static()  # An earlier Program of this process may have left it on.
        switches = "NVIDIA_TF32_OVERRIDE, FLAGS_cublas_allow_tf32 and FLAGS_cudnn_allow_tf32"
        confirm_tf32(setup.precision == "tf32", _multiply, switches)


def _multiply(x: Any, weight: Any, dy: Any, stride: int) -> list[NDArray[Any]]:
    x, weight, dy = (paddle.to_tensor(own, stop_gradient=False) for own in (x, weight, dy))
    if x.ndim == 2:
        y = paddle.matmul(x, weight, transpose_y=True)
    else:
        y = paddle.nn.functional.conv2d(x, weight, None, stride)
    return [own.numpy() for own in (y, *paddle.grad(y, [x, weight], dy))]


def widened(tensor: Any) -> Any:
    """Dygraph and programs have dtypes of their own, which share only the end of their names."""
    return tensor.astype("float32") if str(tensor.dtype).endswith("16") else tensor


def _name(dtype: Any) -> str:
    """Its spelling differs between releases, and between dygraph and programs."""
    last = str(dtype).rpartition(".")[2].lower()
    return {"fp16": "float16", "bf16": "bfloat16", "fp32": "float32"}.get(last, last)


class Precision:
    """Paddle scales the loss only in float16: bfloat16 has float32's range."""

    def __init__(self, setup: Setup) -> None:
        self._dtype = setup.precision if setup.precision in _SHORT else ""
        self.scaler: Any = None
        self._watched: set[str] = set()
        if self._dtype and setup.device == "cpu":
            raise Unavailable("Paddle turns auto_cast off on a CPU. Use --device cuda.")
        if self._dtype == "float16":
            self.scaler = paddle.amp.GradScaler(
                init_loss_scaling=2.0**16, decr_every_n_nan_or_inf=1
            )
            # At an overflow it prints float(scale), which NumPy 2.4 refuses for a vector of one.
            scale, steps = _internals.scale_of(self.scaler), _internals.good_steps(self.scaler)
            _internals.set_scale(self.scaler, scale.reshape([]), steps)

    def autocast(self) -> Any:
        return paddle.amp.auto_cast(dtype=self._dtype) if self._dtype else nullcontext()

    def watch(self, layer: Any) -> None:
        """Note its output's dtype, in each eager call and in each program as it is traced."""

        def note(layer: Any, inputs: Any, output: Any) -> None:
            # Paddle 2 casts a program only after it has traced it.
            if paddle.base.framework.in_dynamic_or_pir_mode():
                self._watched.add(_name(output.dtype))

        if self._dtype:
            layer.register_forward_post_hook(note)

    def confirm(self, logits: Any) -> None:
        """The logits may be float32 in a right run: before 3.3.1, a bias is added in float32."""
        if not self._dtype:
            return
        for other in self._watched - {self._dtype}:
            raise Refused(
                f"auto_cast fell back silently: a layer gives {other}. Paddle turns it off "
                f"on a device without {self._dtype}: use another --precision or --device."
            )
        if not self._watched and _name(logits.dtype) != self._dtype:
            raise Unavailable("nothing proves auto_cast in a program of Paddle 2. Use Paddle 3.")

    def loss_scale(self) -> float:
        return float(_internals.scale_of(self.scaler)) if self.scaler else 1.0

    def scale(self, loss: Any) -> Any:
        return self.scaler.scale(loss) if self.scaler else loss

    def unscale(self, optimizer: Any) -> None:
        if self.scaler:
            self.scaler.unscale_(optimizer)

    def step(self, optimizer: Any) -> bool:
        """Whether the step was made."""
        if not self.scaler:
            optimizer.step()
            return True
        before = self.loss_scale()
        self.scaler.step(optimizer)
        self.scaler.update()
        return self.loss_scale() >= before

    def rehearse(self, parameters: list[Any]) -> None:
        """All that a step does to the gradients and the loss scale."""
        if self.scaler:
            self.step(paddle.optimizer.SGD(0.0, parameters))
