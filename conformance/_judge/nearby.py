"""The first two rules, for arrays on a device: only single numbers are read from them.

This can only let a result pass. One that does not goes to the host, where `ruling` decides.
"""

import math
from typing import Any

from conformance._core.coverage import sharp_error
from conformance._judge.rounding import (
    MASK,
    SIGMAS,
    few_roundings,
    floor_of,
    is_short,
    pooled,
    share_of_roundings,
    unit_of,
)
from conformance._spec.precision import PRECISIONS

GROUP = 32
"""The elements in one checksum."""
FOLDED_GROWTH = 2 * math.sqrt(GROUP)
"""One element's error may be so many times the relative error that it leaves in its checksum."""


def rms_of(x: Any) -> float:
    flat = x.reshape(-1)
    return math.sqrt(float(flat @ flat) / max(len(flat), 1))


def folded(xp: Any, x: Any, axis: int, weights: Any) -> Any:
    """Weighted sums of elements that lie far apart along that axis. Any rest is kept."""
    group, before, after = len(weights), x.shape[:axis], x.shape[axis + 1 :]
    if not (count := x.shape[axis] // group):
        return x
    whole = (slice(None),) * axis
    head = x[(*whole, slice(count * group))].reshape(math.prod(before), group, -1)
    sums = (weights @ head).reshape(*before, count, *after)
    rest = x[(*whole, slice(count * group, None))]
    return xp.concatenate([sums, rest], axis) if rest.shape[axis] else sums


def plainly_right(xp: Any, found: Any, expected: Any, dtype: str) -> float | None:
    """`rounding.is_plainly_right`, which most right results are. If so, their typical size."""
    if is_short(dtype) or expected.dtype != xp.float64:
        return None
    flat = expected.reshape(-1)
    squares, gap = float(flat @ flat), found - expected
    if not (squares < MASK**2 or float(abs(flat).max()) < MASK):
        return None
    typical, worst = math.sqrt(squares / len(flat)), max(float(gap.max()), -float(gap.min()))
    return typical if worst <= few_roundings(dtype) * typical else None


class Gap:
    """Between a result and float64's. Where both have the same NaN or infinity, there is none."""

    def __init__(self, xp: Any, found: Any, expected: Any, dtype: str) -> None:
        self._xp, self._dtype = xp, dtype
        found, expected = (xp.asarray(x, dtype=xp.float64) for x in (found, expected))
        self._size, self._gap = abs(expected), abs(found - expected)
        self._worst, largest = float(self._gap.max()), float(self._size.max())
        if not math.isfinite(self._worst + largest):
            same = (found == expected) | (xp.isnan(found) & xp.isnan(expected))
            self._gap = xp.where(same, 0.0, self._gap)
            self._size = xp.where(xp.isfinite(self._size), self._size, 0.0)
            self._worst, largest = float(self._gap.max()), float(self._size.max())
        # A mask's elements must not widen the tolerance of the others.
        self._ordinary = self._size
        if largest >= MASK and float(self._size.min()) < MASK:
            self._ordinary = xp.where(self._size < MASK, self._size, 0.0)
        self.typical = rms_of(self._ordinary)

    def is_plainly_right(self) -> bool:
        """Within a few roundings, as `rounding.quick` has them."""
        return self._is_within(self._few(self._size))

    def is_right_checksum(self, norms: Any) -> bool:
        """`norms` has the root of the sum of each one's squared terms, whose errors add up so."""
        return self._is_within(self._few(self._size + 2 * norms))

    def is_explained(self, spread: Any, roundings: float, by_element: bool, growth: float) -> bool:
        """By the `spread` of runs with simulated rounding."""
        spread = self._xp.where(self._xp.isfinite(spread), spread, 0.0)
        allowed = SIGMAS * pooled(spread, rms_of(spread))
        allowed = allowed + share_of_roundings(self._dtype, roundings) * self._size
        return self.is_tolerated(allowed, by_element, growth)

    def is_tolerated(self, allowed: Any, by_element: bool = True, growth: float = 1.0) -> bool:
        """Within a few roundings more than that, and with an error below the cap.

        The cap of each element is lower by `growth`.
        """
        limit = sharp_error(self._dtype)
        if not self._is_within(allowed + self._few(self._size)):
            return False
        cap = limit / growth * self._size.clip(self.typical) + floor_of(self._dtype)
        if by_element and not is_short(self._dtype):
            return self._is_within(cap)
        is_ordinary = self._ordinary == self._size
        is_close = rms_of(self._gap * is_ordinary) <= limit * self.typical
        return is_close and bool((is_ordinary | (self._gap <= cap)).all())

    def _few(self, size: Any) -> Any:
        if PRECISIONS[self._dtype].is_float8:
            return unit_of(self._dtype) * size + PRECISIONS[self._dtype].underflow
        few = few_roundings(self._dtype)
        return few * size + (few * self.typical + floor_of(self._dtype))

    def _is_within(self, allowed: Any) -> bool:
        return math.isfinite(self._worst) and bool((self._gap - allowed).max() <= 0)
