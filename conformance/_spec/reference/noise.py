"""Artificial rounding error, from which a golden's bounds are measured."""

from typing import Any

import numpy as np

from conformance._core.contract import Array

_WEIGHT_ULPS = 4


class Noise:
    """Relative errors of up to `size`. A negative size mirrors the same seed's errors."""

    def __init__(self, size: float, seed: int) -> None:
        self._size = size
        self._random = np.random.RandomState(seed)

    def on_result(self, x: Array) -> Any:
        """An error for each place, and one for each channel, as a rounded statistic leaves."""
        per_channel = self._draw((1, x.shape[1]) + (1,) * (x.ndim - 2), x.dtype)
        per_place = self._draw((len(x), 1, *x.shape[2:]), x.dtype)
        y = x * per_place
        y *= per_channel
        return y

    def on_weight(self, weight: Array) -> None:
        """Round a freshly updated weight another way, in place."""
        ulps = self._random.randint(-_WEIGHT_ULPS, _WEIGHT_ULPS + 1) * np.sign(self._size)
        weight *= weight.dtype.type(1 + ulps * np.finfo(weight.dtype).eps)

    def _draw(self, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Array:
        return (1 + self._size * self._random.uniform(-1, 1, shape)).astype(dtype)
