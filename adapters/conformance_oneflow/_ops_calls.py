"""What the operator modules share: tensors in and out, graphs, and missing kernels."""

import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from conformance import Refused, Unavailable
from conformance_oneflow._libraries import flow

Table = dict[str, Any]
Staged = tuple[Callable[[], Table], Callable[[Table], Table]]
nn: Any = flow.nn
_NO_KERNEL = re.compile(
    "Cannot find the kernel matching|only supports floating point|InferDataType Failed"
    "|mean of floating types|not support backward for"
)


def to_tensor(call: Table, array: Any, name: str = "") -> Any:
    """float64 stands for the call's dtype."""
    if strides := call.get("strides", {}).get(name):
        return flow.as_strided(to_tensor(call, storage_of(array, strides)), array.shape, strides, 0)
    tensor = flow.from_numpy(np.array(array, order="C")).clone()
    if array.dtype == "float64":
        tensor = tensor.to(getattr(flow, call["options"]["dtype"]))
    return tensor.to(call["device"])


def to_array(tensor: Any) -> Any:
    return np.array(tensor.detach().cpu().to(flow.float64).numpy())


class State(nn.Module):
    """A graph reads and writes only the tensors of a module."""

    def __init__(self, tensors: Table, trained: list[str]) -> None:
        super().__init__()
        for name, tensor in tensors.items():
            if name in trained:
                self.register_parameter(name, nn.Parameter(tensor))
            else:
                self.register_buffer(name, tensor)
        self.tensors = {name: getattr(self, name) for name in tensors}

    def forward(self, function: Callable[[Table], Any], inputs: Table) -> Any:
        return function(inputs | {name: getattr(self, name) for name in self.tensors})


class Graph(nn.Graph):
    """Runs `function` on the state and the inputs, and then the optimizer if there is one."""

    def __init__(
        self, state: State, function: Callable[[Table], Table], fused: bool | None
    ) -> None:
        super().__init__()
        self.state, self.function = state, function
        if fused is not None:
            self.config.allow_fuse_add_to_output(fused)
            self.config.allow_fuse_cast_scale(fused)
            self.config.allow_fuse_model_update_ops(fused)

    def build(self, inputs: Table) -> Table:
        outputs: Table = self.state(self.function, inputs)
        if not any(x.is_lazy for x in outputs.values()):
            raise Refused("nn.Graph fell back silently to eager.")
        return outputs


@contextmanager
def optional_kernels(call: Table) -> Iterator[None]:
    """A 16-bit kernel may be missing. Any other must be there."""
    dtype = call["options"]["dtype"]
    try:
        yield
    except Exception as error:
        if dtype.endswith("16") and _NO_KERNEL.search(str(error)):
            raise Unavailable(f"{dtype} kernels") from None
        raise


def storage_of(array: Any, strides: list[int]) -> Any:
    """The flat array of which `array` is a view with those strides."""
    places = np.tensordot(strides, np.indices(array.shape), 1)
    storage = np.zeros(places.max() + 1, array.dtype)
    storage[places] = array
    return storage
