"""Tensors and modes for ``assert_kernel``."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch

from conformance_torch._audit import internals
from conformance_torch._audit.alone import array
from conformance_torch._audit.tensors import dtype_of, is_dense
from conformance_torch._audit.triton_kernels import noticing_tf32

_MARGIN = 2**14
_UNINITIALISED = ("empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided")
_FILLED = ("zeros", "zeros_like", "new_zeros", "ones", "ones_like", "full", "full_like", "clone")
_CASTS = (torch.Tensor.float, torch.Tensor.half, torch.Tensor.bfloat16)


class KernelKit:
    tensor_type = torch.Tensor

    def read(self, tensor: Any) -> Any:
        return array(tensor, copy=True) if is_dense(tensor) else None

    def form(self, tensor: Any) -> tuple[str, str, list[int] | None, bool]:
        strides = list(tensor.stride()) if is_dense(tensor) and not tensor.is_contiguous() else None
        return dtype_of(tensor), str(tensor.device), strides, tensor.requires_grad

    def make(
        self, values: Any, dtype: str, device: str, strides: Sequence[int] | None, trained: bool
    ) -> Any:
        own = torch.from_numpy(np.array(values, order="C")).to(device, getattr(torch, dtype))
        tensor = torch.empty_strided(
            own.shape, strides or own.stride(), dtype=own.dtype, device=device
        )
        distinct = tuple(slice(None) if stride else slice(1) for stride in tensor.stride())
        tensor[distinct] = own[distinct]
        return tensor.requires_grad_(trained)

    def is_trained(self, tensor: Any) -> bool:
        return bool(tensor.requires_grad)

    def gradients(self, outputs: list[Any], given: list[Any], inputs: list[Any]) -> list[Any]:
        return list(torch.autograd.grad(outputs, inputs, given, allow_unused=True))

    def modes(self, records: bool, autocast: Any) -> Any:
        return torch.set_grad_enabled(records)

    def widening(self) -> Any:
        return _Widening()

    @contextmanager
    def inner_precisions(self) -> Iterator[set[str]]:
        found: set[str] = set()
        with noticing_tf32(lambda: found.add("tf32")):
            yield found

    @contextmanager
    def guarding(self) -> Iterator[list[Any]]:
        overrun: list[Any] = []
        with _Margins() as margins:
            yield overrun
        overrun += [shape for shape, margin in margins.made if not margin.isnan().all()]


class _Widening(torch.overrides.TorchFunctionMode):
    def __torch_function__(self, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        args, kwargs = internals.tree_map(_widened, (args, kwargs or {}))
        return (torch.Tensor.double if function in _CASTS else function)(*args, **kwargs)


def _widened(x: Any) -> Any:
    if isinstance(x, torch.dtype):
        return torch.float64 if x.is_floating_point else x
    return x.double() if torch.is_tensor(x) and x.is_floating_point() else x


class _Margins(internals.DispatchMode):
    """A kernel that lacks a mask then reads NaN, and writes where it does no harm."""

    def __init__(self) -> None:
        super().__init__()
        self.made: list[tuple[Any, Any]] = []

    def __torch_dispatch__(self, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        result, name = function(*args, **kwargs or {}), function.overloadpacket.__name__
        if name not in (*_UNINITIALISED, *_FILLED) or not is_dense(result) or not result.numel():
            return result
        if not result.is_floating_point() or result.element_size() == 1:
            return result
        size = result.untyped_storage().nbytes() // result.element_size()
        storage = result.new_full([size + _MARGIN], torch.nan)
        self.made.append((result.shape, storage[size:]))
        own = storage.as_strided(result.shape, result.stride())
        return own if name in _UNINITIALISED else own.copy_(result)
