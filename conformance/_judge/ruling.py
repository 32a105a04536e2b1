"""The ruling on one result of one call, from the evidence that its caller gathers.

1. A result must lie within a few roundings of float64's, or within a tolerance of a named source.
2. A tolerance may be wide, but an error may not: above `sharp_error`, a second opinion decides.
3. If a stable evaluation in the same precision is far closer to float64, the result is wrong.
   If not, either its terms cancel, and it is measured against them, or it is ill-conditioned.
"""

import math
from collections.abc import Iterable
from dataclasses import dataclass, replace
from enum import Enum
from typing import Any, NamedTuple, Protocol

import numpy as np

from conformance._core.contract import Array
from conformance._core.coverage import sharp_error
from conformance._judge.rounding import (
    few_roundings,
    floor_of,
    is_short,
    quick,
    relative_error,
    rms,
    typical,
)
from conformance._spec.call import TensorCheck

FAR = 16
"""A right kernel makes up to so many roundings in each term, as in `Precision.few`."""


class Outcome(Enum):
    RIGHT = "right"
    CANCELS = "right against the size of its terms, which cancel"
    WRONG = "beyond every tolerance"
    UNSTABLE = "within a tolerance, but far worse than a stable evaluation"
    ILL_CONDITIONED = "far from float64, as any evaluation in that precision is"
    UNDECIDED = "far from float64, and no second opinion could be had"

    @property
    def passes(self) -> bool:
        return self in (Outcome.RIGHT, Outcome.CANCELS)

    @property
    def fails(self) -> bool:
        return self in (Outcome.WRONG, Outcome.UNSTABLE)


class Tolerance(NamedTuple):
    source: str
    allowed: Any


@dataclass(frozen=True)
class Opinion:
    """How well the call can be computed in its precision."""

    error: float
    """The root mean square error of a plain, stable evaluation."""
    terms: int = 1
    """The most that one element is the sum of."""
    of_terms: float = 0.0
    """If it is a sum, what one rounding of each term moves it by."""


class Evidence(Protocol):
    """Each part is asked for only if what came before did not decide."""

    def tolerances(self) -> Iterable[Tolerance]:
        """The cheapest first."""

    def alternatives(self) -> Iterable[Array]:
        """Other right results, such as float64's for inputs a few roundings away."""

    def opinion(self) -> Opinion | None: ...


@dataclass(frozen=True)
class Ruling:
    outcome: Outcome
    check: TensorCheck
    """With the tolerance that decided."""
    source: str
    """Of that tolerance."""
    resolution: float = math.inf
    """A result that passes would have failed with a relative error above this."""
    error: float = 0.0
    """The measured relative error, where a few roundings did not cover it."""
    worse_by: float = 0.0
    """The error as a multiple of the second opinion's, if that was asked."""


def rule(check: TensorCheck, dtype: str, evidence: Evidence, by_element: bool = True) -> Ruling:
    """`check` allows a few roundings, and infinitely much where any value is right.

    Without `by_element`, only the tensor's error as a whole is held to `sharp_error`.
    """
    source, limit = "a few roundings", sharp_error(dtype)
    if check.excess() <= 1:
        return Ruling(Outcome.RIGHT, check, source, 2 * few_roundings(dtype))
    if check.found.shape != check.expected.shape:
        return Ruling(Outcome.WRONG, check, source, error=math.inf)
    read = np.isfinite(check.allowed) & np.isfinite(check.expected)
    for source, allowed in evidence.tolerances():  # noqa: B007
        check = replace(check, allowed=np.fmax(check.allowed, allowed))
        if check.excess() <= 1:
            break
    expected, by_element = check.expected[read], by_element and not is_short(dtype)
    found = _without_underflow(check.found[read], expected, dtype)
    error = relative_error(found, expected, by_element) if np.isfinite(found).all() else math.inf
    if check.excess() > 1 or not np.isfinite(found).all():
        return Ruling(Outcome.WRONG, check, source, error=error)
    if error > limit:
        for other in evidence.alternatives():
            found = _across_jumps(found, expected, other[read], dtype)
            if (error := relative_error(found, expected, by_element)) <= limit:
                break
    if error <= limit:
        return Ruling(Outcome.RIGHT, check, source, limit, error)
    if not (opinion := evidence.opinion()):
        return Ruling(Outcome.UNDECIDED, check, source, error=error)
    # The errors of a running sum grow with the root of its length. A short format's are float32's.
    far = FAR if is_short(dtype) else max(FAR, math.sqrt(opinion.terms))
    best = opinion.error + floor_of(dtype)
    worse_by = rms(found - expected) / best
    if worse_by > far:
        narrow = np.where(read, np.fmax(quick(check.expected, dtype), far * best), np.inf)
        check = replace(check, allowed=narrow)
        return Ruling(Outcome.UNSTABLE, check, "a second opinion", math.inf, error, worse_by)
    if worse_by * best <= far * opinion.of_terms:
        return Ruling(Outcome.CANCELS, check, source, limit, error, worse_by)
    return Ruling(Outcome.ILL_CONDITIONED, check, source, math.inf, error, worse_by)


def _without_underflow(found: Array, expected: Array, dtype: str) -> Any:
    return np.where(np.abs(found - expected) <= floor_of(dtype), expected, found)


def _across_jumps(found: Array, expected: Array, other: Array, dtype: str) -> Any:
    """Put float64's value in the place of each element that took the other side of a jump."""
    scale = sharp_error(dtype) * (np.abs(expected) + typical(expected))
    jump = np.abs(other - expected)
    took_it = (jump > scale) & (np.abs(found - other) <= np.minimum(jump, 4 * scale) / FAR)
    return np.where(took_it, expected, found)
