"""The numbers that examples are made of. Each is exact in the example's dtype."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from conformance._core.arrays import Array

# About 1 / sqrt(u): a mean of squares then loses a unit variance, which the data still hold.
_LARGE_MEAN = {"float32": 1000.0, "float64": 3e7, "bfloat16": 8.0, "float16": 16.0}


def _spoil(x: Array, value: float) -> Array:
    return np.where(x == x.max(), value, x)


VALUES: dict[str, Callable[[Array, str], Any]] = {
    "ramp": lambda x, _: (np.arange(x.size) % 61 + 1.0).reshape(x.shape),
    "normal": lambda x, _: x,
    "negative": lambda x, _: -1 - np.abs(x),
    "ties": lambda x, _: np.clip(np.round(x), -1, 1),
    "constant": lambda x, _: np.full_like(x, 0.3),
    "large_mean": lambda x, dtype: x + _LARGE_MEAN[dtype],
    "tiny_variance": lambda x, _: 1e-4 * x,
    "wide": lambda x, _: 60 * x,
    "nan": lambda x, _: _spoil(x, math.nan),
    "infinity": lambda x, _: _spoil(x, math.inf),
    "masked": lambda x, _: np.where(x <= max(x.min(), 0), -math.inf, x),
}
"""Each kind of values, made from normal noise."""

FINITE = tuple(VALUES)[:8]


def representable(x: Any, dtype: str) -> Array:
    """Round to `dtype`, and return float64."""
    if dtype != "bfloat16":
        return np.asarray(x, dtype).astype(np.float64)
    fraction, exponent = np.frexp(np.asarray(x, np.float64))
    return np.asarray(np.ldexp(np.round(fraction * 256) / 256, exponent))


def scalar(value: float) -> float:
    """Frameworks store some settings as float32, so all of them get that value."""
    return float(np.float32(value))


class Draw:
    """A float64 array reaches the framework in the example's dtype; any other keeps its own."""

    def __init__(self, dtype: str, kind: str, seed: int) -> None:
        self._dtype, self._kind = dtype, kind
        self.random = np.random.RandomState(seed)

    def values(self, *shape: int) -> Array:
        """The input that gets the example's kind of values."""
        noise = np.asarray(self.random.standard_normal(shape))
        return self.exact(VALUES[self._kind](noise, self._dtype))

    def plain(self, *shape: int) -> Array:
        """Finite, and never zero. Beside a ramp, quarters that can be checked by hand.

        Beside a constant they are positive, so that a sum grows until a short accumulator stalls.
        """
        noise = np.asarray(self.random.standard_normal(shape))
        size = np.ceil(4 * np.abs(noise)) / 4 if self._kind == "ramp" else np.abs(noise) + 1 / 64
        return self.exact(size if self._kind == "constant" else np.copysign(size, noise))

    def positive(self, *shape: int) -> Array:
        return np.abs(self.plain(*shape))

    def labels(self, classes: int, *shape: int) -> Array:
        return self.random.randint(classes, size=shape).astype(np.int64)

    def exact(self, x: Any) -> Array:
        return representable(x, self._dtype)
