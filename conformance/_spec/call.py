"""The record that is judged: an operator call, and one result of the target's beside it.

Replay, the graph check, the operator search, the port check and the audit all make these.
"""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from conformance._core.arrays import blocks
from conformance._core.contract import Array
from conformance._core.expectation import excess
from conformance._spec.precision import Precision

_BLOCKWISE_FROM = 2**16


@dataclass(frozen=True)
class Call:
    """``getattr(operator, method)(*arguments)``, or the result of it at `index`."""

    operator: Any
    method: str
    arguments: Mapping[str, Any]
    index: int | None = None

    def __call__(self) -> Any:
        result = getattr(self.operator, self.method)(*self.arguments.values())
        return result if self.index is None else result[self.index]

    def bound(self, precision: Precision) -> Any:
        result = getattr(self.operator, f"{self.method}_bound")(precision, *self.arguments.values())
        return result if self.index is None else result[self.index]

    def given(self, arguments: Mapping[str, Any]) -> Call:
        """The same call, with some other arguments."""
        return replace(self, arguments={**self.arguments, **arguments})

    def changed(self, **options: Any) -> Call:
        return replace(self, operator=replace(self.operator, **options))

    def following(self, convention: str) -> Call:
        return self.changed(conventions=(*self.operator.conventions, convention))


@dataclass(frozen=True)
class TensorCheck:
    phase: str
    where: str
    what: str
    """The tensor, in words: "output", "input gradient", ..."""
    found: Array
    expected: Array
    allowed: Any
    call: Call | None = None
    neighbours: Mapping[str, Array] = field(default_factory=dict)
    """Other tensors that a fault may have mixed in or mixed up."""
    right_under: tuple[str, ...] = ()
    """Conventions under which this wrong tensor has been found right."""
    finite: bool = True
    """NaN and infinity are wrong even where they follow from the inputs, as in any training."""
    origin: tuple[int | None, ...] = ()
    """For a piece of a larger result, where it starts along each axis that is cut."""
    terms: float = 0.0
    """If it is what is left of larger terms, their size. Its error is measured against that."""
    open_choices: Any = None
    """True for elements beside a non-differentiable point, where either gradient is right."""
    is_whole_call: bool = False
    """`found` is what the target made of exactly the arguments of `call`."""

    def excess(self, expected: Any = None) -> float:
        """The worst element's error as a multiple of its tolerance: above 1 is wrong."""
        expected = np.asarray(self.expected if expected is None else expected)
        if expected.shape != self.found.shape:
            return math.inf
        arrays = (self.found, expected, np.broadcast_to(self.allowed, expected.shape))
        in_order = expected.size > _BLOCKWISE_FROM and all(x.flags.c_contiguous for x in arrays)
        pieces = blocks(*arrays) if in_order else [list(arrays)]
        with np.errstate(all="ignore"):
            worst = float(np.max([_worst_share(*piece) for piece in pieces]))
        # Among finite numbers that is all that the full rule says, and much quicker.
        if math.isfinite(worst):
            return worst
        if self.finite and not all(np.isfinite(x).all() for x in arrays[:2]):
            return math.inf
        return float(excess(*arrays).max())

    def worst_element(self) -> tuple[float, float]:
        """Its error and its bound, relative to the tensor's largest element."""
        if math.isinf(excess := self.excess()):
            return math.inf, 0.0
        error = np.abs(self.found - self.expected)
        scale = np.abs(self.expected).max() or np.abs(self.found).max()
        worst = float(error.flat[np.argmax(error / self.allowed)] / scale)
        return worst, worst / excess


def _worst_share(found: Array, expected: Array, allowed: Array) -> Any:
    """In place, and in the order in which `expected` lies in memory."""
    gap = np.subtract(found, expected, out=np.empty_like(expected, np.float64))
    return np.divide(np.abs(gap, out=gap), allowed, out=gap).max()
