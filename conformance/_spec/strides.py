"""Options of every differentiable operator: how its inputs and gradients lie in memory."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from conformance._core.contract import Array, Arrays
from conformance._spec.operator_spec import Case, OperatorSpec

Shape = Sequence[int]
CONTIGUOUS = "contiguous"
OF_STRIDES = ("strides", "strided")


def _in_order(shape: Shape, order: Sequence[int], step: int = 1) -> list[int]:
    """`order` has the axes from the slowest to the fastest."""
    after = (order[order.index(axis) + 1 :] for axis in range(len(shape)))
    return [step * math.prod(shape[axis] for axis in faster) for faster in after]


STRIDES: dict[str, Callable[[Shape, list[int]], list[int]]] = {
    "transposed": lambda shape, axes: _in_order(shape, axes[:-2] + axes[:-3:-1]),
    "reversed": lambda shape, axes: _in_order(shape, axes[::-1]),
    "sequence_first": lambda shape, axes: _in_order(shape, axes[2:] + axes[:2]),
    "sliced": lambda shape, axes: _in_order(shape, axes, 2),
    "overlapping": lambda shape, _: [1] * len(shape),
    "broadcast": lambda shape, axes: [0, *_in_order(shape, axes)[1:]],
    "expanded": lambda shape, _: [0] * len(shape),
}
_INPUTS = ("x", "other", "key", "value", "source")
_STRIDED = {"all": (*_INPUTS, "dy"), "inputs": _INPUTS, "gradient": ("dy",)}


def with_strides(spec: OperatorSpec) -> OperatorSpec:
    def valid(case: Case) -> bool:
        if not is_strided(case):
            return case.strided == "all" and spec.valid(case)
        used = case.strided != "gradient" or case.get("gradients") != "none"
        return used and case.get("layout", "nchw") == "nchw" and spec.valid(case)

    options = {**spec.options, "strides": (CONTIGUOUS, *STRIDES), "strided": tuple(_STRIDED)}
    return replace(spec, options=options, valid=valid)


def is_strided(case: Case) -> bool:
    return bool(case.get("strides", CONTIGUOUS) != CONTIGUOUS)


def strides_of(case: Case, inputs: Arrays) -> dict[str, list[int]]:
    """In elements, for each array that is not to be contiguous."""
    names = _STRIDED[case.strided] if is_strided(case) else ()
    shapes = {name: inputs[name].shape for name in names if np.ndim(inputs.get(name, 0))}
    return {k: STRIDES[case.strides](x, list(range(len(x)))) for k, x in shapes.items()}


def laid_out(array: Array, strides: list[int]) -> Any:
    """What it holds with those strides, under which some elements may be one and the same."""
    places = np.tensordot(strides, np.indices(array.shape), 1)
    storage = np.zeros(places.max() + 1, array.dtype)
    storage[places] = array
    return storage[places]
