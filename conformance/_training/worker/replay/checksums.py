"""Passing a convolution or a linear layer without computing it whole. This never fails one.

Each result is linear in two operands, so a weighted sum of its channels follows from the same sum
of an operand's. Each such checksum of many elements gets only the mean tolerance of one of them.
A corner of the result is then judged element by element, which gives the resolution.
"""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from conformance._core.arrays import wide
from conformance._core.contract import Array
from conformance._core.coverage import sharp_error
from conformance._judge.nearby import folded
from conformance._judge.rounding import plain_error, resolution_of
from conformance._spec.call import TensorCheck
from conformance._spec.precision import Precision
from conformance._spec.products import SumOfProducts

_LEAST_PRODUCTS = 2**22
"""Fewer are as quickly computed."""
_WEIGHTS = (np.linspace(1, 2, 16) * np.resize([1, -1], 16)).astype(np.float32)
"""None is below 1, so no error shrinks. They differ, so two channels that are swapped show."""
_CORNER = {"batch": 1, "inputs": 32, "outputs": 32}

Tensors = Mapping[str, Array]
_Place = tuple[str, str, str]
"""A check's phase, where and what."""


class _Result(NamedTuple):
    like: str
    """The argument whose shape it has."""
    kept: str
    summed: str
    """The two dimensions that it has. The checksums run along the second."""
    gradient: int | None


_RESULTS = {
    "y": _Result("dy", "batch", "outputs", None),
    "dx": _Result("x", "batch", "inputs", 0),
    "dweight": _Result("weight", "inputs", "outputs", 1),
}


class Checksums:
    """Of one call. `tensors` has its "x" and "weight", and perhaps "bias" and "dy"."""

    def __init__(self, operator: SumOfProducts, precision: Precision, tensors: Tensors) -> None:
        self._operator, self._precision, self._tensors = operator, precision, tensors
        channels, (outputs, inputs) = operator.output_axis, operator.weight_axes
        self._axes: dict[str, dict[str, int]] = {
            "x": {"batch": 0, "inputs": channels},
            "dy": {"batch": 0, "outputs": channels},
            "weight": {"outputs": outputs, "inputs": inputs},
            "bias": {"outputs": 0},
        }

    @property
    def apply(self) -> bool:
        """False for groups, and for a layer that flattens its input."""
        is_paired = self._length("x", "inputs") == self._length("weight", "inputs")
        return is_paired and self._tensors["x"].ndim > 1

    def passing(
        self, result: str, found: Array, place: _Place, others: Array | None = None
    ) -> TensorCheck | None:
        """The check of its corner, if all of `found` is right. `others` is the tolerance of what
        other layers added to it, and was taken out again."""
        kind = _RESULTS[result]
        if found.size * (terms := self._terms(kind)) < _LEAST_PRODUCTS:
            return None
        if kind.like in self._tensors and found.shape != self._tensors[kind.like].shape:
            return None
        sums = self._changed(kind.like, found, [kind.summed], _checksums)
        expected = self._compute(kind, self._operands(kind, [kind.summed], _checksums))
        if sums.shape != expected.shape:
            return None
        means = self._operands(kind, [kind.summed], _mean_size)
        sizes = self._compute(kind, [np.abs(x, dtype=np.float32) for x in means])
        common = self._precision.of_sum(terms) * float(sizes.mean())
        allowed = self._precision.of_products(sizes, terms) + self._precision.tiny
        if others is not None:
            allowed += self._changed(kind.like, others, [kind.summed], _mean_size)
        limit = sharp_error(self._precision.name)
        is_close = TensorCheck(*place, sums, expected, allowed).excess() <= 1
        if not is_close or plain_error(sums, expected) > limit / 2:
            return None
        check = self._corner(kind, found, common, place)
        if others is not None:
            more = self._changed(kind.like, others, [kind.kept, kind.summed], _first)
            check = replace(check, allowed=check.allowed + more)
        is_sharp = check.excess() <= 1 and resolution_of(check, self._precision.name) <= limit
        return check if is_sharp and plain_error(check.found, check.expected) <= limit else None

    def of_bias(self, found: Array, place: _Place) -> TensorCheck | None:
        """The check of its gradient, which needs no product, if that is right."""
        kind = _RESULTS["dweight"]._replace(like="", gradient=2)
        arguments = self._operands(kind, ["inputs"], lambda x, axis, _: x.take([0], axis))
        allowed = self._operator.backward_bound(self._precision, *arguments)[2]
        given = found, self._compute(kind, arguments), allowed + self._precision.tiny
        check = TensorCheck(*place, *given)
        is_close = check.excess() <= 1 and (
            plain_error(found, check.expected) <= sharp_error(self._precision.name)
        )
        return check if is_close else None

    def _corner(self, kind: _Result, found: Array, common: float, place: _Place) -> TensorCheck:
        both = [kind.kept, kind.summed]
        arguments = self._operands(kind, both, _first)
        if kind.gradient is None:
            allowed = self._operator.forward_bound(self._precision, *arguments)
        else:
            allowed = self._operator.backward_bound(self._precision, *arguments)[kind.gradient]
        own = self._changed(kind.like, found, both, _first), self._compute(kind, arguments)
        check = TensorCheck(*place, *own, allowed)
        # A tolerance includes the mean size of the terms, which must be the whole result's.
        return replace(
            check, allowed=allowed + max(common - allowed.mean() / 2, 0) + self._precision.tiny
        )

    def _terms(self, kind: _Result) -> int:
        name = "dy" if kind.like == "weight" else "weight"
        return int(self._tensors[name].size // self._length(name, kind.summed))

    def _length(self, name: str, dimension: str) -> int:
        return int(self._tensors[name].shape[self._axes[name][dimension]])

    def _operands(
        self, kind: _Result, dimensions: list[str], change: Callable[[Array, int, str], Array]
    ) -> list[Array]:
        """In the operator's order. Of the one that the result is a gradient of, only the shape."""
        names = ("x", "weight", "bias") if kind.gradient is None else ("dy", "x", "weight", "bias")
        given = {k: self._tensors[k] for k in names if k in self._tensors}
        changed = {
            k: wide(self._changed(k, x, dimensions, change))
            for k, x in given.items()
            if k != kind.like
        }
        if kind.like in given:
            lengths = {
                dimension: x.shape[axis]
                for name, x in changed.items()
                for dimension, axis in self._axes[name].items()
            }
            shape = list(given[kind.like].shape)
            for dimension, axis in self._axes[kind.like].items():
                shape[axis] = lengths[dimension]
            changed[kind.like] = np.zeros(shape)
        return [changed[name] for name in given]

    def _changed(
        self, name: str, x: Array, dimensions: list[str], change: Callable[[Array, int, str], Array]
    ) -> Array:
        for dimension in (k for k in dimensions if k in self._axes[name]):
            x = change(x, self._axes[name][dimension] % x.ndim, dimension)
        return x

    def _compute(self, kind: _Result, arguments: list[Array]) -> Any:
        if kind.gradient is None:
            return self._operator.forward(*arguments)
        return self._operator.gradient(kind.gradient, *arguments)


def _checksums(x: Array, axis: int, _: str) -> Any:
    return folded(np, x, axis, _WEIGHTS)


def _mean_size(x: Array, axis: int, _: str) -> Any:
    return np.abs(x).mean(axis, keepdims=True)


def _first(x: Array, axis: int, dimension: str) -> Array:
    return x[(*[slice(None)] * axis, slice(_CORNER[dimension]))]
