"""Tensors to and from float64, and working on them out of the script's sight."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
import torch

from conformance_torch._audit import internals
from conformance_torch._audit.alone import Table, array, packed

_REAL = {"complex64": "float32", "complex128": "float64", "complex32": "float16"}
_DIGITS = {
    **{"float8_e8m0fnu": 1, "float8_e5m2": 3, "float8_e5m2fnuz": 3},
    **{"float8_e4m3fn": 4, "float8_e4m3fnuz": 4, "bfloat16": 8, "float16": 11, "tf32": 10},
    **{"float32": 24, "float64": 53},
}
"""The coarsest first."""


def dtype_of(tensor: Any) -> str:
    return str(tensor.dtype).removeprefix("torch.")


def is_float(tensor: Any) -> bool:
    return bool(tensor.is_floating_point() or tensor.is_complex())


def is_dense(tensor: Any) -> bool:
    return bool(tensor.layout == torch.strided and not tensor.is_nested)


def coarsest(dtypes: Any) -> str:
    found = {_REAL.get(x, x) for x in dtypes}
    return next((x for x in _DIGITS if x in found), "float64")


def layout_of(tensor: Any) -> Table:
    found: Table = {"dtype": dtype_of(tensor), "device": str(tensor.device), "strides": None}
    if is_dense(tensor):
        return found | {"strides": list(tensor.stride())}
    if tensor.is_nested:
        return found | {"nested": internals.nested_sizes(tensor).tolist()}
    return found | {"layout": str(tensor.layout).removeprefix("torch.")}


def exact(values: Any, layout: Table) -> Any:
    """A contiguous float64 copy on the CPU."""
    own = torch.from_numpy(
        np.array(values, np.float64 if values.dtype.kind == "f" else None, order="C")
    )
    own = torch.view_as_complex(own) if layout["dtype"] in _REAL else own
    return packed(own, layout) if layout["strides"] is None else own


def overwrite(tensors: Any, index: int, values: Any) -> None:
    """Through `data`, so that what autograd has saved of that tensor changes with it."""
    with unseen():
        tensors[index].data.copy_(exact(values, layout_of(tensors[index])))


def raised(tensor: Any) -> Any:
    wide = torch.complex128 if tensor.is_complex() else torch.float64
    return tensor.to("cpu", wide if is_float(tensor) else tensor.dtype)


@contextmanager
def unseen(saving: bool = False) -> Iterator[None]:
    """By the script's own modes and, for work that is `saving` tensors, by its hooks on those."""
    with ExitStack() as stack:
        stack.enter_context(internals.without_modes())
        stack.enter_context(internals.without_function_modes())
        if saving and internals.saved_tensor_hooks():
            stack.enter_context(torch.autograd.graph.saved_tensors_hooks(_same, _same))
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
        self._roundings, self._generator = roundings, torch.Generator().manual_seed(seed)

    def __bool__(self) -> bool:
        return bool(self._roundings)

    def __call__(self, tensor: Any, dtype: str, least: float = 8) -> Any:
        """A float32 or float64 kernel makes at `least` so many roundings."""
        if tensor is None or not tensor.is_floating_point() or not is_dense(tensor):
            return tensor
        dtype = coarsest([dtype])
        roundings = self._roundings
        if dtype in ("float32", "float64"):
            roundings = np.copysign(max(abs(roundings), least), roundings)
        draw = torch.rand(tensor.shape, generator=self._generator, dtype=torch.float64) * 2 - 1
        size = tensor.abs().clamp(min=2.0**-14) if dtype == "float16" else tensor
        moved = tensor + draw * size * roundings * 2.0 ** -_DIGITS[dtype]
        inexact = (_rounded(tensor, dtype) != tensor) & tensor.isfinite()
        return torch.where(inexact, _rounded(moved, dtype), tensor)


def _rounded(tensor: Any, dtype: str) -> Any:
    fraction, exponent = torch.frexp(tensor)
    scale = 2.0 ** _DIGITS[dtype]
    return (fraction * scale).round() / scale * torch.exp2(exponent.double())


def runner(
    function: Callable[[list[Any], Noise, bool], Sequence[Any]], layouts: Sequence[Table]
) -> Callable[..., list[Any]]:
    """`Observed.run`, from a function of float64 tensors, the noise, and whether for backward."""

    def run(
        inputs: Any, gradients: Any = None, wanted: Any = (), noise: float = 0.0, seed: int = 0
    ) -> list[Any]:
        with unseen(saving=True), torch.set_grad_enabled(gradients is not None):
            tensors = [exact(*pair) for pair in zip(inputs, layouts, strict=True)]
            leaves = [tensors[i].requires_grad_() for i in wanted]
            outputs = function(tensors, Noise(noise, seed), gradients is not None)
            if gradients is None:
                return [array(x) for x in outputs]
            pairs = [
                (y, exact(dy, layout_of(y)))
                for y, dy in zip(outputs, gradients, strict=False)
                if dy is not None and y.requires_grad
            ]
            if not pairs:
                return [None] * len(leaves)
            ends, given = zip(*pairs, strict=True)
            found = torch.autograd.grad(ends, leaves, given, allow_unused=True)
            return [None if x is None else array(x) for x in found]

    return run
