"""Tensors to and from float64, and working on them out of the script's sight."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from contextvars import ContextVar
from typing import Any

import numpy as np
import torch

from conformance_torch._audit import internals
from conformance_torch._audit.alone import Table, packed

_REAL = {"complex64": "float32", "complex128": "float64", "complex32": "float16"}
_DIGITS = {
    **{"float8_e8m0fnu": 1, "float8_e5m2": 3, "float8_e5m2fnuz": 3},
    **{"float8_e4m3fn": 4, "float8_e4m3fnuz": 4, "bfloat16": 8, "float16": 11, "tf32": 10},
    **{"float32": 24, "float64": 53},
}
"""The coarsest first."""
_NEARBY = ContextVar("nearby", default=False)
_WIDE = ContextVar("wide", default=torch.float64)


def dtype_of(tensor: Any) -> str:
    return str(tensor.dtype).removeprefix("torch.")


def is_float(tensor: Any) -> bool:
    return bool(tensor.is_floating_point() or tensor.is_complex())


def is_dense(tensor: Any) -> bool:
    return bool(tensor.layout == torch.strided and not tensor.is_nested)


def is_plain(tensor: Any) -> bool:
    known = tensor.layout in (torch.strided, torch.sparse_coo, torch.sparse_csr, torch.sparse_csc)
    subclass = type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__
    subclass = subclass or internals.is_wrapped(tensor)
    return known and not (subclass or tensor.is_meta or tensor.is_quantized)


def is_distributed() -> bool:
    return bool(torch.distributed.is_available() and torch.distributed.is_initialized())


def coarsest(dtypes: Any) -> str:
    found = {_REAL.get(x, x) for x in dtypes}
    return next((x for x in _DIGITS if x in found), "float64")


def coarsest_around(dtypes: Any) -> str:
    """Of several calls. Float8 is scaled there, so its range says nothing of their results."""
    own = coarsest(dtypes)
    return "bfloat16" if own.startswith("float8") else own


def layout_of(tensor: Any) -> Table:
    found: Table = {"dtype": dtype_of(tensor), "device": str(tensor.device), "strides": None}
    if is_dense(tensor):
        return found | {"strides": list(tensor.stride())}
    if tensor.is_nested:
        return found | {"nested": internals.nested_sizes(tensor).tolist()}
    return found | {"layout": str(tensor.layout).removeprefix("torch.")}


def exact(values: Any, layout: Table) -> Any:
    """A contiguous float64 copy on the CPU."""
    own = np.array(values, np.float64 if values.dtype.kind == "f" else None, order="C")
    return in_form(torch.from_numpy(own), layout)


def in_form(plain: Any, layout: Table) -> Any:
    """From the dense, real form that the audit has of a tensor."""
    own = torch.view_as_complex(plain) if layout["dtype"] in _REAL else plain
    return packed(own, layout) if layout["strides"] is None else own


def plain_form(tensor: Any) -> Any:
    own = tensor.detach().to_padded_tensor(0.0) if tensor.is_nested else tensor.detach().to_dense()
    return torch.view_as_real(own.resolve_conj()) if own.is_complex() else own.resolve_neg()


def as_given(wide: Any, layout: Table, strided: bool = True) -> Any:
    """A copy with the dtype, device and strides that the script had. Gradients go through it."""
    own = wide.to(layout["device"], getattr(torch, layout["dtype"]), copy=True)
    if not strided or layout["strides"] in (None, list(own.stride())) or not own.numel():
        return own
    last = sum((n - 1) * stride for n, stride in zip(own.shape, layout["strides"], strict=True))
    places = torch.arange(last + 1, device=own.device).as_strided(own.shape, layout["strides"])
    return own.new_zeros(last + 1).index_put([places], own).as_strided(own.shape, layout["strides"])


def autocast_now(device: str) -> Table:
    dtype = {"torch": str(torch.get_autocast_dtype(device)).removeprefix("torch.")}
    return {"autocast": [device, dtype, True]} if torch.is_autocast_enabled(device) else {}


def overwrite(tensors: Any, index: int, values: Any) -> None:
    """Through `data`, so that what autograd has saved of that tensor changes with it."""
    with unseen():
        tensors[index].data.copy_(exact(values, layout_of(tensors[index])))


def raised(tensor: Any) -> Any:
    return tensor.to(home_of(tensor.device), widened(tensor.dtype))


def widened(dtype: Any) -> Any:
    if dtype.is_complex:
        return _WIDE.get().to_complex()
    return _WIDE.get() if dtype.is_floating_point else dtype


def home_of(device: Any) -> Any:
    """Where a float64 run computes what the script had on that device."""
    return device if _NEARBY.get() else torch.device("cpu")


@contextmanager
def nearby(really: bool = True, narrow: bool = False) -> Iterator[None]:
    """Float64 runs stay on the script's devices. If they are `narrow`, they are in float32."""
    tokens = _NEARBY.set(really), _WIDE.set(torch.float32 if narrow else torch.float64)
    try:
        yield
    finally:
        _NEARBY.reset(tokens[0])
        _WIDE.reset(tokens[1])


@contextmanager
def unseen(saving: bool = False) -> Iterator[None]:
    """By the script's own modes and, for work that is `saving` tensors, by its hooks on those."""
    modes, hooks = nullcontext(), nullcontext()
    if internals.count_modes():
        modes = internals.without_modes()
    if saving and internals.saved_tensor_hooks():
        hooks = torch.autograd.graph.saved_tensors_hooks(_same, _same)
    with modes, internals.without_function_modes(), hooks:
        yield


def _same(tensor: Any) -> Any:
    return tensor.detach()


def random_state(device: Any) -> Any:
    own = torch.device(device)
    return (
        torch.get_rng_state()
        if own.type == "cpu"
        else torch.get_device_module(own).get_rng_state(own)
    )


def set_random_state(device: Any, state: Any) -> None:
    if (own := torch.device(device)).type == "cpu":
        torch.set_rng_state(state)
    else:
        torch.get_device_module(own).set_rng_state(state, own)


@contextmanager
def same_draws(device: Any) -> Iterator[None]:
    """What is drawn inside is drawn again after it."""
    states = {x: random_state(x) for x in {"cpu", str(device)}}
    try:
        yield
    finally:
        for own, state in states.items():
            set_random_state(own, state)


class Noise:
    """Simulated rounding. A value that its format holds exactly is left as it is."""

    def __init__(self, roundings: float, seed: int) -> None:
        self._roundings, self._seed = roundings, seed

    def __bool__(self) -> bool:
        return bool(self._roundings)

    def __call__(self, tensor: Any, dtype: str, place: int, least: float = 8) -> Any:
        """Each `place` has its own draws. A float32 or float64 kernel makes at `least` so many
        roundings."""
        if tensor is None or not tensor.is_floating_point() or not is_dense(tensor):
            return tensor
        dtype = coarsest([dtype])
        roundings = self._roundings
        if dtype in ("float32", "float64"):
            roundings = np.copysign(max(abs(roundings), least), roundings)
        generator = torch.Generator(tensor.device).manual_seed(hash((self._seed, place)) % 2**31)
        draw = tensor.new_empty(tensor.shape).uniform_(-1, 1, generator=generator)
        size = tensor.abs().clamp(min=2.0**-14) if dtype == "float16" else tensor
        moved = tensor + draw * size * roundings * 2.0 ** -_DIGITS[dtype]
        inexact = (_rounded(tensor, dtype) != tensor) & tensor.isfinite()
        return torch.where(inexact, _rounded(moved, dtype), tensor)


def _rounded(tensor: Any, dtype: str) -> Any:
    fraction, exponent = torch.frexp(tensor)
    scale = 2.0 ** _DIGITS[dtype]
    return (fraction * scale).round() / scale * torch.exp2(exponent.double())
