"""Values of another size or kind that keep to what the example's show of their domain."""

from dataclasses import dataclass

import numpy as np

from conformance._core.contract import Array
from conformance._spec.operator_spec import FINITE, VALUES

EXAMPLE = "the example's"
_SCALES = {"zeros": 0.0, "huge": 300.0}
"""The squares of huge values overflow in float16."""
KINDS = (EXAMPLE, *FINITE[1:], *_SCALES)
_Shape = tuple[int, ...]


def resampled(example: Array, shape: _Shape, random: np.random.Generator) -> Array:
    """Its own elements. What is the same all along an axis, as a padding mask is, stays so."""
    if shape == example.shape:
        return example
    picks = (
        np.arange(n) if n == size else random.integers(size, size=n)
        for n, size in zip(shape, example.shape, strict=True)
    )
    return np.array(example[np.ix_(*picks)])


@dataclass(frozen=True)
class Domain:
    """Of a float input."""

    example: Array

    def _rows_add_up(self, shares: Array) -> bool:
        return (
            shares.ndim > 0 and shares.shape[-1] > 1 and np.allclose(shares.sum(-1), 1, atol=0.01)
        )

    @property
    def _repeats(self) -> str:
        """A table of angles has each one twice: in its "halves", or in "pairs"."""
        x = self.example
        if not x.ndim or x.shape[-1] % 2 or x.min() == x.max():
            return ""
        if np.array_equal(x, np.roll(x, x.shape[-1] // 2, -1)):
            return "halves"
        return "pairs" if np.array_equal(x[..., ::2], x[..., 1::2]) else ""

    def allows(self, shape: _Shape) -> bool:
        return not self._repeats or shape[-1] % 2 == 0

    def values(self, shape: _Shape, kind: str, dtype: str, random: np.random.Generator) -> Array:
        x = self.example
        if kind == EXAMPLE and shape == x.shape:
            return x
        if self._repeats:
            half = random.choice(x.ravel(), (*shape[:-1], shape[-1] // 2))
            return np.tile(half, 2) if self._repeats == "halves" else half.repeat(2, -1)
        # A mask, or a table of a few values.
        if not np.isfinite(x).all() or 1 < len(np.unique(x)) <= min(x.size // 4, 3):
            return resampled(x, shape, random)
        noise = np.asarray(random.standard_normal(shape))
        own = VALUES[kind](noise, dtype) if kind in VALUES else _SCALES.get(kind, 1) * noise
        if (x >= 0).all() and self._rows_add_up(x):
            return np.exp(_log_shares(own.clip(-8, 8)))
        if (x <= 0).all() and self._rows_add_up(np.exp(x)):
            return _log_shares(own)
        if x.min() == x.max():
            return np.asarray(x.flat[0] + noise * (abs(x.flat[0]) or 1) / 4)
        if (x >= 0).all() or (x <= 0).all() or kind == EXAMPLE:
            return np.asarray(
                np.interp(random.uniform(0, x.size - 1, shape), range(x.size), np.sort(x, None))
            )
        return np.asarray(own)


def _log_shares(x: Array) -> Array:
    return np.asarray(x - np.logaddexp.reduce(x, -1, keepdims=True)) if x.size else x
