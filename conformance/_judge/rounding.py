"""How far a result lies from float64's, and how far a few roundings may take it."""

import math
from typing import Any

import numpy as np

from conformance._core.arrays import blocks
from conformance._core.contract import Array
from conformance._core.coverage import sharp_error
from conformance._spec.call import TensorCheck
from conformance._spec.precision import PRECISIONS

MASK = 5000.0
"""Below the -10,000 of the mildest attention mask, even with a score added to it."""
_MASK_GAP = 16
_SAMPLE = 521
SIGMAS = 4
"""A result may be off by so many times the spread of runs with simulated rounding."""
_OUTLIER = 1e4
"""A spread so much above the typical one is a jump's, and says nothing of its neighbours."""


def unit_of(dtype: str) -> float:
    """The unit roundoff. A TF32 kernel may cut digits off, where others round."""
    precision = PRECISIONS[dtype]
    return precision.short * (2 if dtype == "tf32" else 1) or precision.unit


def is_short(dtype: str) -> bool:
    """True for a format with fewer digits than float32, whose kernels accumulate in float32."""
    return bool(PRECISIONS[dtype].short)


def floor_of(dtype: str) -> float:
    """What underflow can lose."""
    return PRECISIONS[dtype].tiny + 4 * PRECISIONS[dtype].least


def few_roundings(dtype: str) -> float:
    """The relative error that needs no explanation."""
    return unit_of(dtype) * (2 if is_short(dtype) else 64)


def finest_resolution(dtype: str) -> float:
    """Of a result within a few roundings. In float8 that is one, and nothing could be closer."""
    return min(2 * few_roundings(dtype), sharp_error(dtype))


def rms(x: Array) -> float:
    """Of the finite elements."""
    size = np.abs(x[np.isfinite(x)])
    largest = float(size.max(initial=0))
    return largest * math.sqrt(np.mean(np.square(size / largest))) if largest else 0.0


def masked(x: Array) -> Any:
    """True for elements that stand far above all others, as a mask's do."""
    size = np.abs(x)
    large = size >= MASK
    if large.all() or size[large].min(initial=np.inf) < _MASK_GAP * np.nanmax(size[~large]):
        return np.zeros(size.shape, bool)
    return large


def typical(x: Array) -> float:
    """The size of the elements, without those of a mask."""
    size = np.abs(x[np.isfinite(x)])
    if size.max(initial=0) < MASK:
        return math.sqrt(np.mean(np.square(size))) if size.size else 0.0
    if (mask := masked(size)).any():
        return rms(size[~mask])
    return 3 * float(np.quantile(size[size > 0], 0.25))


def quick(expected: Array, dtype: str) -> Any:
    """A few roundings of each element, and of a typical one. In float8, one of each element."""
    if PRECISIONS[dtype].is_float8:
        return unit_of(dtype) * np.abs(expected) + PRECISIONS[dtype].underflow
    return few_roundings(dtype) * (np.abs(expected) + typical(expected)) + floor_of(dtype)


def simulated_roundings(dtype: str, terms: int | None) -> float:
    """How far a simulated run moves a value. `terms` is None unless the call is one operator."""
    if is_short(dtype):
        return 1.0
    return 8.0 if terms is None else 4 + math.sqrt(terms) / 2


def share_of_roundings(dtype: str, roundings: float) -> float:
    """What those may do to a result that the runs do not show, as a share of it."""
    return SIGMAS * roundings * unit_of(dtype) / (2 if is_short(dtype) else 1)


def pooled(spread: Any, usual: float) -> Any:
    """A few runs may all miss one element, but not its whole row or column."""
    if not spread.ndim or 0 in spread.shape:
        return spread
    squares = spread.clip(None, _OUTLIER * usual) ** 2
    return sum((squares.mean(axis, keepdims=True) ** 0.5 for axis in {0, spread.ndim - 1}), spread)


def is_plainly_right(found: Array, expected: Array, dtype: str) -> bool:
    """A test in three passes. What passes it is within `quick`, and most right results do."""
    if found.shape != expected.shape or not expected.size or is_short(dtype):
        return False
    flat = expected.ravel(order="K")
    squares, gap = float(flat @ flat), np.subtract(found, expected)
    if not (squares < MASK**2 or max(flat.max(), -flat.min()) < MASK):
        return False
    worst = max(float(gap.max()), -float(gap.min()))
    return worst <= few_roundings(dtype) * math.sqrt(squares / flat.size)


def relative_error(found: Array, expected: Array, by_element: bool) -> float:
    """The relative L2 error. `by_element`, at least the worst element's, against its own size
    or a typical one's, so that one wrong row is not lost among many right ones."""
    gap, mask = np.abs(found - expected), masked(expected)
    errors = [_ratio(rms(gap[part]), rms(expected[part])) for part in (mask, ~mask)]
    if by_element and gap.any():
        scale = np.maximum(np.abs(expected), typical(expected))
        errors.append(float(np.max(gap[gap > 0] / scale[gap > 0])))
    return max(errors)


def plain_error(found: Array, expected: Array) -> float:
    """The relative L2 error, quickly. Infinite if there may be a mask, a NaN or an infinity."""
    in_order = expected.ndim and found.flags.c_contiguous and expected.flags.c_contiguous
    errors = sizes = 0.0
    with np.errstate(all="ignore"):
        for own, right in blocks(found, expected) if in_order else [[found, expected]]:
            gap = np.subtract(own, right, dtype=np.float64).ravel(order="K")
            flat = np.asarray(right, np.float64).ravel(order="K")
            squares = _squares(flat)
            if not (squares < MASK**2 or np.abs(flat).max() < MASK):
                return math.inf
            errors, sizes = errors + _squares(gap), sizes + squares
    return _ratio(math.sqrt(errors), math.sqrt(sizes)) if math.isfinite(errors) else math.inf


def resolution_of(check: TensorCheck, dtype: str) -> float:
    """The least relative error that takes an element of a right tensor beyond its tolerance."""
    arrays = [
        np.atleast_1d(x) for x in np.broadcast_arrays(check.found, check.expected, check.allowed)
    ]
    size = arrays[0].size
    # One failing element fails the tensor, so a sample can only overestimate this.
    places = np.arange(count := min(size, _SAMPLE)) * (size - 1) // max(count - 1, 1)
    if (least := _least_scaling(*(x.flat[places] for x in arrays))) <= sharp_error(dtype):
        return least
    if arrays[1].any():
        return _least_scaling(*arrays) if size > _SAMPLE else least
    widest = float(arrays[2].max(initial=0))
    return 0.0 if widest <= floor_of("float32") else _ratio(widest, check.terms)


def _least_scaling(found: Array, expected: Array, allowed: Array) -> float:
    with np.errstate(all="ignore"):
        reach = allowed + np.fmin(np.abs(found - expected), allowed)
        return float(np.fmin.reduce(reach / np.abs(found), axis=None, initial=math.inf))


def _squares(flat: Array) -> float:
    """Without BLAS, whose threads would wait for a busy core in every small block."""
    return float(np.einsum("i,i", flat, flat))


def _ratio(error: float, size: float) -> float:
    if size:
        return error / size
    return math.inf if error else 0.0
