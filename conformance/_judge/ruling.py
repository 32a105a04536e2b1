"""The ruling on one result, for the suite, the search, ports and the audit alike.

1. A result must lie within a few roundings of float64's, or within a tolerance of a named source.
2. A tolerance may be wide, but an error may not: above `sharp_error`, a second opinion decides.
3. If a stable evaluation in the same precision is far closer to float64, the result is wrong.
   If not, either its terms cancel, and it is measured against them, or it is ill-conditioned.
"""

import math
from collections.abc import Iterable
from dataclasses import dataclass, replace
from enum import Enum
from typing import Any, NamedTuple

import numpy as np

from conformance._core.contract import Array
from conformance._core.coverage import sharp_error
from conformance._judge.rounding import (
    finest_resolution,
    floor_of,
    is_short,
    plain_error,
    quick,
    relative_error,
    resolution_of,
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


class Evidence:
    """What a caller knows besides the result. A part is asked for only if those before it did not
    decide."""

    def tolerances(self) -> Iterable[Tolerance]:
        """The cheapest first."""
        return ()

    def alternatives(self) -> Iterable[Array]:
        """Other right results, such as float64's for inputs a few roundings away."""
        return ()

    def opinion(self) -> Opinion | None:
        return None


@dataclass(frozen=True)
class Ruling:
    outcome: Outcome
    check: TensorCheck
    """With the tolerance that decided."""
    source: str
    """Of that tolerance."""
    share: float
    """The worst element's error, as a multiple of its tolerance."""
    resolution: float = math.inf
    """With a relative error above this, it would not have passed."""
    error: float = 0.0
    """The measured relative error, where a few roundings did not cover it."""
    worse_by: float = 0.0
    """The error as a multiple of the second opinion's, if that was asked."""


def rule(check: TensorCheck, dtype: str, evidence: Evidence, by_element: bool = True) -> Ruling:
    """For a `check` that allows a few roundings, and infinitely much where any value is right.

    Without `by_element`, only the tensor's error as a whole is held to `sharp_error`.
    """
    source, share, read = "a few roundings", check.excess(), None
    if share <= 1:
        return Ruling(Outcome.RIGHT, check, source, share, finest_resolution(dtype))
    if check.found.shape == check.expected.shape:
        read = _read(check)
        for source, allowed in evidence.tolerances():  # noqa: B007
            check = replace(check, allowed=np.fmax(check.allowed, allowed))
            if (share := check.excess()) <= 1:
                break
    if read is None or share > 1 or not np.isfinite(check.found[read]).all():
        return _wrong(check, source, share)
    within = Ruling(Outcome.RIGHT, check, source, share, sharp_error(dtype))
    return _capped(within, read, dtype, evidence, by_element and not is_short(dtype))


def rule_within(
    check: TensorCheck, dtype: str, source: str, evidence: Evidence | None = None
) -> Ruling:
    """For a `check` that already has the tolerance of `source`, which gives the resolution."""
    if (share := check.excess()) > 1:
        return _wrong(check, source, share)
    error = plain_error(check.found, check.expected)
    within = Ruling(Outcome.RIGHT, check, source, share, resolution_of(check, dtype), error)
    if error <= sharp_error(dtype):
        return within
    with np.errstate(all="ignore"):
        return _capped(within, _read(check), dtype, evidence or Evidence(), False)


def _wrong(check: TensorCheck, source: str, share: float) -> Ruling:
    error = math.inf
    if check.found.shape == check.expected.shape:
        found, expected = (np.asarray(x)[_read(check)] for x in (check.found, check.expected))
        with np.errstate(all="ignore"):
            error = relative_error(found, expected, False) if np.isfinite(found).all() else error
    return Ruling(Outcome.WRONG, check, source, share, error=error)


def _read(check: TensorCheck) -> Any:
    """True for the elements that have one right value."""
    read = np.isfinite(check.allowed) & np.isfinite(check.expected)
    return read if check.open_choices is None else read & ~check.open_choices


def _capped(within: Ruling, read: Any, dtype: str, evidence: Evidence, by_element: bool) -> Ruling:
    """The second and third rule, for a result that lies `within` its tolerance."""
    check, limit = within.check, sharp_error(dtype)
    expected = np.asarray(check.expected, np.float64)[read]
    found = _without_underflow(np.asarray(check.found)[read], expected, dtype)
    if (error := relative_error(found, expected, by_element)) > limit:
        for other in evidence.alternatives():
            found = _across_jumps(found, expected, other[read], dtype)
            if (error := relative_error(found, expected, by_element)) <= limit:
                break
    within, distance = replace(within, error=error), rms(found - expected)
    if error <= limit:
        return within
    if distance <= limit * check.terms:
        return replace(within, outcome=Outcome.CANCELS)
    if not (opinion := evidence.opinion()):
        return replace(within, outcome=Outcome.UNDECIDED, resolution=math.inf)
    # The errors of a running sum grow with the root of its length. A short format's are float32's.
    far = FAR if is_short(dtype) else max(FAR, math.sqrt(opinion.terms))
    best = opinion.error + floor_of(dtype)
    within = replace(within, worse_by=distance / best)
    if within.worse_by > far:
        narrow = np.where(read, np.fmax(quick(check.expected, dtype), far * best), np.inf)
        check = replace(check, allowed=narrow)
        own = check, "a second opinion", check.excess(), math.inf, error, within.worse_by
        return Ruling(Outcome.UNSTABLE, *own)
    if distance <= far * opinion.of_terms:
        return replace(within, outcome=Outcome.CANCELS)
    return replace(within, outcome=Outcome.ILL_CONDITIONED, resolution=math.inf)


def describe_instability(ruling: Ruling, dtype: str) -> str:
    """Empty unless the second opinion is what it failed by."""
    if ruling.outcome is not Outcome.UNSTABLE:
        return ""
    return f"a stable evaluation in {dtype} is {ruling.worse_by:,.0f} times as close"


def _without_underflow(found: Array, expected: Array, dtype: str) -> Any:
    return np.where(np.abs(found - expected) <= floor_of(dtype), expected, found)


def _across_jumps(found: Array, expected: Array, other: Array, dtype: str) -> Any:
    """Put float64's value in the place of each element that took the other side of a jump."""
    scale = sharp_error(dtype) * (np.abs(expected) + typical(expected))
    jump = np.abs(other - expected)
    took_it = (jump > scale) & (np.abs(found - other) <= np.minimum(jump, 4 * scale) / FAR)
    return np.where(took_it, expected, found)
