"""Two whole steps side by side: a run and its golden, a port and its original, or two commands.

A step is too large to keep, so each tensor is compared as a whole, by the norm of a sketch.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from conformance._core.contract import Array
from conformance._core.coverage import Phase, sharp_error
from conformance._core.verdict import Finding
from conformance._judge.tally import Tally

NOT_FINITE = "the value is NaN or infinite"
_FAR_APART = 1e30
"""The relative distance of a finite tensor from one that is zero."""


@dataclass(frozen=True)
class Gap:
    """Between one tensor and the trusted one. The first three are norms."""

    error: float
    allowed: float
    size: float = 1.0
    agreement: float | None = None
    """A measured relative error. If it is given, it decides whether the tensor is sharp: noise
    cannot hide a fault in one that was seen to agree much better than that."""

    @property
    def is_wrong(self) -> bool:
        return not (self.error <= self.allowed and math.isfinite(self.error))

    def resolution(self, dtype: str) -> float:
        """A right tensor may lie at one end of its tolerance, and a fault must take it past the
        other."""
        across, limit = 2 * share(self.allowed, self.size), sharp_error(dtype)
        if self.agreement is None:
            return across
        return min(across, limit) if 2 * self.agreement <= limit else math.inf


def norm(values: Array | float) -> float:
    """Infinite if any is not finite."""
    size = float(np.linalg.norm(np.asarray(values, np.float64)))
    return size if np.isfinite(size) else np.inf


def share(part: float, size: float) -> float:
    return part / size if 0 < size < np.inf else np.inf if part else 0.0


def distances(found: Array, expected: Array, floor: Any = 0.0) -> Array:
    """Of sketches along the last axis, each relative to the expected length and `floor`.

    What is not finite is infinitely far.
    """
    with np.errstate(all="ignore"):
        gap, size = (np.linalg.norm(x, axis=-1) for x in (found - expected, expected))
        error = np.where(gap == 0, 0.0, gap / (size + floor))
    return np.where(np.isfinite(error), error, np.where(np.isfinite(gap), _FAR_APART, np.inf))


def count(tally: Tally, phase: str, gaps: Mapping[str, Gap], why: str) -> bool:
    """Returns whether all are sharp. `why` says what makes a tolerance wide."""
    sharp = [tally.judged(phase, x.resolution(tally.dtype), why, k) for k, x in gaps.items()]
    return all(sharp)


def first_wrong(step: int, phase: Phase, gaps: Mapping[str, Gap], what: str) -> Finding | None:
    """`gaps` are in the order in which to suspect them, and `what` is their plural noun."""
    names = list(gaps)
    if not (wrong := [name for name, x in gaps.items() if x.is_wrong]):
        return None
    gap = gaps[wrong[0]]
    if len(wrong) == len(names):
        context = f"all {len(names)} {what} differ" if names[1:] else ""
    else:
        context = f"{len(wrong)} of {len(names)} {what} differ"
        context += f", up to {wrong[-1]}" if wrong[1:] else ""
        if before := names.index(wrong[0]):
            context += f"; {before} before it agree"
    return Finding(
        step=step,
        phase=phase,
        where=wrong[0],
        error=share(gap.error, gap.size),
        allowed=share(gap.allowed, gap.size),
        cause="" if math.isfinite(gap.error) else NOT_FINITE,
        context=context,
    )
