"""What the operator modules share: arrays in and out, the modes, and missing kernels."""

import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import paddle

from conformance import Refused, Unavailable
from conformance_paddle._kernels import choose_kernels

Table = dict[str, Any]
Staged = tuple[Callable[[], Table], Callable[[Table], Table]]
_NO_KERNEL = re.compile(
    "is not registered|no kernels which are registered|does not have kernel|Check data type error"
    "|The data type of .* must be"
)


def encode(call: Table, array: Any) -> Any:
    """float64 stands for the call's dtype. Paddle takes bfloat16 as uint16."""
    dtype = call["options"]["dtype"] if array.dtype == "float64" else array.dtype
    if dtype == "bfloat16":
        return np.array(array.astype("float32").view("uint32") >> 16, "uint16", order="C")
    return np.array(array, dtype, order="C")


def decode(tensor: Any) -> Any:
    array = np.array(tensor)
    if array.dtype == "uint16":
        array = np.array(array.astype("uint32") << 16).view("float32")
    return array.astype("float64")


def select(call: Table) -> Any:
    """Enter the call's mode, and return the device's name."""
    # Its handler allocates memory, so it hangs where a kernel has corrupted the heap.
    paddle.disable_signal_handler()
    (paddle.enable_static if call["mode"] == "program" else paddle.disable_static)()
    paddle.base.core._set_prim_all_enabled("prim" in call["mode"])
    choose_kernels(call["device"], call.get("repeatable", True))
    paddle.set_device(device := call["device"].replace("cuda", "gpu"))
    # Only CINN fuses, and it always does.
    if call["options"].get("fused") == ("cinn" not in call["mode"]):
        raise Unavailable("fusion" if call["options"]["fused"] else "unfused graphs", "fused")
    return device


class _Traced(paddle.nn.Layer):
    def __init__(self, function: Callable[[Table], Table]) -> None:
        super().__init__()
        self.function = paddle.jit.not_to_static(function)

    def forward(self, tensors: Table) -> Any:
        return paddle.in_dynamic_mode(), self.function(tensors)


def converted(call: Table, function: Callable[[Table], Table]) -> Callable[[Table], Table]:
    """`function` in dygraph, or under `to_static`."""
    if call["mode"] == "dynamic":
        return function
    backend = "CINN" if "cinn" in call["mode"] else None
    layer = paddle.jit.to_static(_Traced(function), full_graph=True, backend=backend)

    def run(tensors: Table) -> Table:
        layer.train() if paddle.is_grad_enabled() else layer.eval()
        eager, outputs = layer(tensors)
        if eager:
            raise Refused("jit.to_static fell back silently to dygraph.")
        return dict(outputs)

    return run


@contextmanager
def new_program() -> Iterator[tuple[Any, Any]]:
    main, startup = paddle.static.Program(), paddle.static.Program()
    with paddle.static.program_guard(main, startup), paddle.utils.unique_name.guard():
        yield main, startup


@contextmanager
def optional_kernels(call: Table) -> Iterator[None]:
    """A 16-bit kernel may be missing. Any other must be there."""
    dtype = call["options"]["dtype"]
    try:
        yield
    except (RuntimeError, TypeError) as error:
        if dtype.endswith("16") and _NO_KERNEL.search(str(error)):
            raise Unavailable(f"{dtype} kernels") from None
        raise


def storage_of(array: Any, strides: list[int]) -> Any:
    """The flat array of which `array` is a view with those strides."""
    places = np.tensordot(strides, np.indices(array.shape), 1)
    storage = np.zeros(places.max() + 1, array.dtype)
    storage[places] = array
    return storage
