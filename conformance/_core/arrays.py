"""Simple measures of tensors, and of their differences."""

import zlib
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from conformance._core.contract import IMAGES, AnyBatch, Array, Arrays, Batch, TokenBatch
from conformance._core.resident import Resident

_CACHED_ELEMENTS = 2**15


def blocks(*arrays: Array) -> Iterator[list[Array]]:
    """Matching flat pieces that fit the cache: several times faster than whole-array passes."""
    flat = [array.reshape(-1) for array in arrays]
    for start in range(0, flat[0].size, _CACHED_ELEMENTS):
        yield [array[start : start + _CACHED_ELEMENTS] for array in flat]


def wide_blocks(values: Any) -> Iterator[Any]:
    """Flat pieces in float64. Those of a `Resident` stay on its device."""
    if not isinstance(values, Resident):
        return (wide(block) for (block,) in blocks(values))
    flat, device = values.reshape(-1), values.device
    return (device.wide(flat[i : i + device.piece]) for i in range(0, flat.size, device.piece))


class MeanDifference:
    """The mean absolute difference between two models' tensors, which may come a few at a time."""

    _total, _elements = 0.0, 0

    def add(self, a: Arrays, b: Arrays, names: Iterable[str]) -> None:
        for name in names:
            with np.errstate(all="ignore"):
                self._total += float(np.abs(a[name] - b[name]).sum(dtype=np.float64))
            self._elements += a[name].size

    @property
    def value(self) -> float:
        return self._total / self._elements


def relative_gap(found: Array, expected: Array) -> float:
    """The largest difference, as a share of the largest expected element."""
    if found.shape != expected.shape:
        return np.inf
    return float(np.abs(found - expected).max() / (np.abs(expected).max() or 1))


def best_factor(found: Array, expected: Array) -> float:
    """The factor that brings `expected` closest to `found`. NaN if `expected` is zero."""
    a, b = (np.asarray(x, np.float64).ravel() for x in (found, expected))
    with np.errstate(all="ignore"):
        return float(a @ b / (b @ b))


def checksum(arrays: Iterable[Array]) -> int:
    total = 0
    for array in arrays:
        total = zlib.crc32(np.ascontiguousarray(array).data, total)
    return total


def in_dtype(batch: AnyBatch, dtype: str) -> AnyBatch:
    """A copy, with its floats in that dtype."""
    return type(batch)(*(np.array(x, dtype if x.dtype.kind == "f" else None) for x in batch))


def wide(x: Any) -> Array:
    """Floats in float64. Integers stay as they are."""
    array = np.asarray(x)
    return np.asarray(array, np.float64 if array.dtype.kind == "f" else None)


def batch_of(arrays: Arrays) -> AnyBatch:
    """Of the kind whose fields are among them."""
    kind = Batch if IMAGES in arrays else TokenBatch
    return kind(*(arrays[name] for name in kind._fields))
