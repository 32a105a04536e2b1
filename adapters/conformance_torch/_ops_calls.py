"""What the operator modules share: tensors in and out, compilation, and missing kernels."""

import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch

from conformance import Refused, Unavailable
from conformance_torch._kernels import choose_kernels

Table = dict[str, Any]
Staged = tuple[Callable[[], Table], Callable[[Table], Table]]
BACKENDS = {"static": "inductor", "aot": "aot_eager"}
_UNFUSED = {"max_fusion_size": 1, "epilogue_fusion": False, "pattern_matcher": False}


def to_tensor(call: Table, name: str, array: Any) -> Any:
    """float64 stands for the call's dtype."""
    options, layout = call["options"], call["options"].get("layout")
    dtype = getattr(torch, options["dtype"]) if array.dtype == "float64" else None
    if strides := call.get("strides", {}).get(name):
        flat = torch.tensor(storage_of(array, strides), dtype=dtype, device=call["device"])
        return flat.as_strided(array.shape, strides).detach()
    tensor = torch.tensor(array, dtype=dtype, device=call["device"])
    last = {"nhwc": True, "nhwc_input": name == "x", "nhwc_gradient": name[0] == "d"}.get(layout)
    return tensor.to(memory_format=torch.channels_last) if last and array.ndim == 4 else tensor


def to_array(tensor: Any) -> Any:
    return tensor.detach().cpu().double().numpy().copy()


def compiled(call: Table, function: Callable[..., Any], whole: bool = True) -> Callable[..., Any]:
    """`function` in the call's mode. Earlier graphs are dropped, so that none is ever reused."""
    choose_kernels(call["device"], call.get("repeatable", True))
    backend, fused = BACKENDS.get(call["mode"]), call["options"].get("fused")
    if fused and backend != "inductor":
        raise Unavailable("fusion", "fused")
    if not backend:
        return function
    from torch._dynamo.utils import counters
    from torch._functorch import config as functorch
    from torch._inductor import config as inductor

    torch._dynamo.reset()
    counters.clear()
    inductor.fx_graph_cache = functorch.enable_autograd_cache = False
    options = _UNFUSED if fused is False and backend == "inductor" else None
    graph = torch.compile(
        function, backend=backend, fullgraph=whole, dynamic=False, options=options
    )

    def run(*arguments: Any) -> Any:
        result = graph(*arguments)
        if not counters["stats"]["unique_graphs"]:
            raise Refused(f"torch.compile fell back silently to eager instead of {backend}.")
        return result

    return run


@contextmanager
def optional_kernels(call: Table) -> Iterator[None]:
    """A 16-bit kernel may be missing. Any other must be there."""
    dtype = call["options"]["dtype"]
    try:
        yield
    except RuntimeError as error:
        if dtype.endswith("16") and re.search("not implemented for '(Half|BFloat16)'", str(error)):
            raise Unavailable(f"{dtype} kernels") from None
        raise


def storage_of(array: Any, strides: list[int]) -> Any:
    """The flat array of which `array` is a view with those strides."""
    places = np.tensordot(strides, np.indices(array.shape), 1)
    storage = np.zeros(places.max() + 1, array.dtype)
    storage[places] = array
    return storage
