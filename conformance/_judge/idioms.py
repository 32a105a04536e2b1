"""The two ways in which a backward may depart from the derivative on purpose. Both are exact."""

from collections.abc import Callable, Iterator
from enum import Enum
from typing import Any

import numpy as np

from conformance._core.contract import Array
from conformance._judge.rounding import few_roundings, floor_of

_GROUP = 16
"""The shortest run of weights that share a scale, in block quantization."""


class Idiom(Enum):
    STRAIGHT_THROUGH = "a straight-through estimator"
    REVERSAL = "a gradient reversal"


def idiom_of(
    forward: Callable[[Array], Array], x: Array, dy: Array, dx: Array, dtype: str
) -> Idiom | None:
    """`forward` gives the output whose gradient is `dy`, and the backward gave `dx`."""
    if not x.shape == dy.shape == dx.shape or (y := forward(x)).shape != x.shape:
        return None
    if np.array_equal(y, x) and _is_reversed(dy, dx, dtype):
        return Idiom.REVERSAL
    handed_back = _close(dx, dy, dtype)
    if not (handed_back | (dx == 0)).all() or not _is_projection(forward, x, y, dtype):
        return None
    # Where the output follows the input, the gradient must not be masked.
    moved = x * (1 + 2 * max(few_roundings(dtype), 2.0**-12))
    follows = (y == x) & _close(forward(moved), moved, dtype) & (x != 0)
    return None if (follows & ~handed_back).any() else Idiom.STRAIGHT_THROUGH


def _close(a: Array, b: Array, dtype: str) -> Any:
    return np.abs(a - b) <= few_roundings(dtype) * np.abs(b) + floor_of(dtype)


def _is_reversed(dy: Array, dx: Array, dtype: str) -> bool:
    """A schedule starts the factor at zero, which leaves zeros of the opposite sign."""
    factor = float(np.sum(dx * dy) / np.sum(dy * dy)) if dy.any() else 0.0
    opposite = (np.signbit(dx) != np.signbit(dy)) | (dy == 0)
    return bool(opposite.all() and _close(dx, factor * dy, dtype).all())


def _is_projection(forward: Callable[[Array], Array], x: Array, y: Array, dtype: str) -> bool:
    """Rounding, clamping and casting keep the order of values, and change nothing a second time."""
    keeps_order = any(
        (np.diff(np.take_along_axis(b, np.argsort(a, -1), -1)) >= 0).all()
        for a, b in zip(_rows(x), _rows(y), strict=True)
    )
    return keeps_order and bool(_close(forward(y), y, dtype).all())


def _rows(x: Array) -> Iterator[Array]:
    """The ways to group elements that share a scale: all, along one axis, by rows or in blocks."""
    yield x.reshape(1, -1)
    groupings = [np.moveaxis(x, axis, 0).reshape(n, -1) for axis, n in enumerate(x.shape)]
    groupings += [x.reshape(-1, n) for n in (*x.shape[-1:], _GROUP) if x.size % n == 0]
    # With too few neighbours to compare, any values would seem to keep their order.
    yield from (rows for rows in groupings if rows.size - len(rows) >= _GROUP)
