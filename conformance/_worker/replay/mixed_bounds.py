"""What TF32 and autocast add to float32's bounds.

A worst case, with h for the short format's unit roundoff, would be h times the sum of the terms'
sizes, which is often more than the result. So what rounding does to the operands is computed, and
what cannot be known is held to its spread: a multiple of h times the root of the terms' squares.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from conformance._core.arrays import Array
from conformance._core.contract import Setup
from conformance._spec.precision import DROPPED_BITS, shorten
from conformance._spec.reference import operators as ops
from conformance._spec.reference.operators import PER_CHANNEL, channels
from conformance._spec.reference.windows import fold
from conformance._worker.replay.bounds import Bounds

_SIGMAS = 3.5
"""A rounding's standard deviation is at most h / sqrt(3), so this is six of those."""
_SPREAD = 6
"""The same for terms with three roundings: two operands, and a partial sum."""
_FLOAT16_STEP = 2.0**-24


def bounds_for(setup: Setup, loss_scale: float = 1.0) -> Bounds:
    if not setup.precision:
        return Bounds(setup.dtype)
    return (
        TF32Bounds() if setup.precision == "tf32" else AutocastBounds(setup.precision, loss_scale)
    )


class TF32Bounds(Bounds):
    """Only the operands of convolutions and matrix products are short."""

    def __init__(self, precision: str = "tf32") -> None:
        super().__init__("float32")
        self._dropped = DROPPED_BITS[precision]
        self.short = 2.0 ** (self._dropped - 24)

    def forward(self, operator: ops.Operator, x: Array, *rest: Array) -> Any:
        allowed = super().forward(operator, x, *rest)
        if isinstance(operator, ops.Conv | ops.Linear):
            [more] = self._of_short_products(lambda *own: [operator.forward(*own)], [], [x, *rest])
            return allowed + more
        return allowed

    def backward(self, operator: ops.Operator, dy: Any, x: Array, *rest: Array) -> tuple[Any, ...]:
        allowed = super().backward(operator, dy, x, *rest)
        if isinstance(operator, ops.Conv | ops.Linear):
            more = self._of_short_products(operator.backward, [dy], [x, *rest])
            return tuple(a + b for a, b in zip(allowed, more, strict=True))
        return allowed

    def _roundings(self, gradients: list[Array], values: list[Array]) -> Iterator[list[Array]]:
        """Some kernels round to the nearest, and some cut the digits off."""
        for nearest in (True, False):
            yield [shorten(x, self._dropped, nearest) for x in (*gradients, *values)]

    def _of_short_products(
        self, compute: Callable[..., Sequence[Any]], gradients: list[Array], values: list[Array]
    ) -> list[Any]:
        exact = compute(*gradients, *values)
        moved: list[Any] = [0.0] * len(exact)
        for operands in self._roundings(gradients, values):
            rows = zip(moved, compute(*operands), exact, strict=True)
            moved = [np.maximum(most, np.abs(own - true)) for most, own, true in rows]
        squares = compute(*map(np.square, (*gradients, *values)))
        return [
            shift + self.short * (_SPREAD * np.sqrt(square) + 2 * np.abs(true))
            for shift, square, true in zip(moved, squares, exact, strict=True)
        ]


class AutocastBounds(TF32Bounds):
    """Every activation and its gradient is stored short too. Batch norm computes in float32."""

    def __init__(self, precision: str, loss_scale: float) -> None:
        super().__init__(precision)
        self.least = _FLOAT16_STEP if precision == "float16" else 0.0
        self.passed_on = 4 * self.short
        self.least_gradient = 4 * self.least / loss_scale

    def forward(self, operator: ops.Operator, x: Array, *rest: Array) -> Any:
        allowed = super().forward(operator, x, *rest)
        match operator:
            case ops.ShardedBatchNorm() | ops.CrossEntropy() | ops.ReLU() | ops.MaxPool():
                return allowed
            case ops.BatchNorm() | ops.FrozenBatchNorm():
                sizes = np.abs(operator.forward(x, *rest)) + channels(np.abs(rest[1]))
                allowed = allowed + 2 * self.short * sizes
            case ops.Add() | ops.GlobalAveragePool():
                allowed = allowed + 2 * self.short * operator.forward(*map(np.abs, (x, *rest)))
        return allowed + self.least

    def backward(self, operator: ops.Operator, dy: Any, x: Array, *rest: Array) -> tuple[Any, ...]:
        allowed = list(super().backward(operator, dy, x, *rest))
        match operator:
            case ops.ShardedBatchNorm():
                return tuple(allowed)
            case ops.BatchNorm():
                more = self._of_batch_norm(operator, dy, x, *rest)
                allowed = [a + b for a, b in zip(allowed, more, strict=True)]
            case ops.Conv() | ops.Linear():
                if isinstance(operator, ops.Conv) and rest[0].shape[-1] > 1:
                    allowed[0] += self._of_window_sum(operator, dy, x, rest[0])
                for index, more in enumerate(self._of_batch_sum(operator, dy, x, *rest), 1):
                    allowed[index] += more
            case ops.CrossEntropy():
                allowed[0] += 2 * self.short * np.abs(operator.backward(dy, x, *rest)[0])
        return tuple(size + self.least_gradient for size in allowed)

    def _roundings(self, gradients: list[Array], values: list[Array]) -> Iterator[list[Array]]:
        """A gradient is short already."""
        if self.least:
            yield [*gradients, *(x.astype(np.float16).astype(np.float64) for x in values)]
        else:
            yield [*gradients, *(shorten(x, self._dropped, nearest=True) for x in values)]

    def _of_window_sum(self, conv: ops.Conv, dy: Array, x: Array, weight: Array) -> Any:
        """A kernel may add up an input's k^2 windows in the short format, in any order."""
        size = weight.shape[-1]
        shares = weight.reshape(len(weight), -1).T @ dy.swapaxes(0, 1).reshape(len(weight), -1)
        sizes = np.abs(shares, out=shares).reshape(x.shape[1], size**2, len(dy), *dy.shape[2:])
        total = fold(sizes, x.shape, size, conv.stride, conv.padding)
        return size * self.short * total + size**2 * self.least_gradient

    def _of_batch_sum(
        self, operator: ops.Operator, dy: Array, x: Array, *rest: Array
    ) -> Iterator[Any]:
        """A kernel may add each image's share to a parameter's gradient in the short format.

        The shares can be far larger than their sum, since batch norm makes them cancel.
        """
        dy, x, *parameters = (np.asarray(array, np.float32) for array in (dy, x, *rest))
        sums, squares = ([np.zeros_like(own) for own in parameters] for _ in range(2))
        for image in zip(dy[:, None], x[:, None], strict=True):
            shares = operator.backward(*image, *parameters)[1:]
            for share, total, square in zip(shares, sums, squares, strict=True):
                total += share
                square += np.square(share, out=share)
                square += np.square(total)
        for square in squares:
            yield _SIGMAS * self.short * np.sqrt(square) + self.least_gradient * len(x)

    def _of_batch_norm(
        self, operator: ops.BatchNorm, dy: Array, x: Array, weight: Array, bias: Array
    ) -> tuple[Any, Any, Any]:
        """A fused kernel may take the gradient before it was rounded for its tap.

        And the forward pass may have saved the mean and 1 / std short, as inductor's does.
        """
        z, mean, variance = ops.centre(x)
        std, count = np.sqrt(variance + operator.eps), x[:, 0].size
        z /= channels(std)
        dx, dweight, dbias = map(np.abs, operator.backward(dy, x, weight, bias))
        shift = self.short * np.abs(mean) / std
        doubt = 2 * self.short * np.abs(dy) + self.least_gradient
        of_bias, of_weight = (self._of_rounded_terms(dy * by, doubt * by) for by in (1, z))
        of_weight += shift * dbias + self.short * dweight
        doubt += channels(of_bias + shift * dweight) / count
        doubt += np.abs(z) * channels(of_weight + self.short * dweight) / count
        doubt *= channels(np.abs(weight) / std)
        return doubt + 3 * self.short * dx, of_weight, of_bias

    def _of_rounded_terms(self, terms: Array, doubts: Array) -> Any:
        """A plane's terms may all round one way: an average's gradient is the same all over it."""
        planes = np.square(self.short * terms.sum(axis=(2, 3))).sum(axis=0)
        spread = _SIGMAS * np.sqrt(np.square(doubts).sum(PER_CHANNEL) / 4 + planes)
        return np.minimum(spread, np.abs(doubts).sum(PER_CHANNEL))
