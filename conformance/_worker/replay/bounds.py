"""How far rounding can move each element of an operator's results.

A sum of n terms is off by at most ``(16 + 2 sqrt(n)) u sum|terms|``, where u is the dtype's unit
roundoff. The 16 covers the roundings inside a term. The square root holds because the
roundings of a running sum do not all fall one way: for the worst order and signs, twice the root
is six standard deviations. Everything here follows from that, to first order.
"""

from __future__ import annotations

import math
from functools import partial
from typing import Any

import numpy as np

from conformance._core.arrays import Array
from conformance._spec.reference import operators as ops
from conformance._spec.reference.operators import PER_CHANNEL, channel_dot, channels
from conformance._spec.reference.windows import fold


class Bounds:
    def __init__(self, dtype: str) -> None:
        self.unit = float(np.finfo(dtype).eps) / 2
        self.few = 16 * self.unit
        self.tiny = float(np.finfo(dtype).tiny) / self.unit
        """Covers terms that a kernel flushes to zero."""
        self.passed_on = self.few
        """Of a gradient that is only copied, scaled or added to a few others."""
        self.least_gradient = 0.0
        """The step between the smallest gradients, where `tiny` does not cover it."""
        self.least = 0.0
        """The same for all other tensors."""
        self.short = 0.0
        """The unit roundoff of a product's operands, if they are shorter than the dtype."""

    def of_sum(self, terms: int) -> float:
        return self.few + 2 * math.sqrt(terms) * self.unit

    def of_statistic(self, terms: int) -> float:
        """Batch norm often sums equal terms: a flat part of an image, an average's gradient.

        Their roundings are equal too, and a plain running sum drifts by up to n u / 2.
        """
        return self.of_sum(terms) + terms * self.unit / 2

    def forward(self, operator: ops.Operator, x: Array, *rest: Array) -> Any:
        match operator:
            case ops.Conv() | ops.Linear():
                sizes = operator.forward(*map(_size, (x, *rest)))
                return self._of_products(sizes, rest[0][0].size)
            case ops.ShardedBatchNorm():
                return operator.each_forward(partial(self.forward, operator.plain), x, *rest)
            case ops.BatchNorm():
                z, _, shift, stretch = self._statistics(x, operator.eps)
                gain = np.abs(rest[0])
                z *= channels(gain * stretch)
                return z + channels(gain * shift + self.few * np.abs(rest[1]))
            case ops.FrozenBatchNorm():
                weight, bias, mean, variance = rest
                sizes = (np.abs(x), np.abs(weight), np.abs(bias), -np.abs(mean), variance)
                return self.few * operator.forward(*sizes)
            case ops.Add():
                return self.few * (np.abs(x) + np.abs(rest[0]))
            case ops.GlobalAveragePool():
                return self.of_statistic(x[0, 0].size) * operator.forward(np.abs(x))
            case ops.CrossEntropy():
                return self._of_log_softmax(x).max()
            case ops.ReLU() | ops.MaxPool():
                return 0.0
        raise NotImplementedError(operator)

    def backward(self, operator: ops.Operator, dy: Any, x: Array, *rest: Array) -> tuple[Any, ...]:
        match operator:
            case ops.Conv() | ops.Linear():
                dx, *dparameters = operator.backward(*map(_size, (dy, x, *rest)))
                uses, batch = rest[0][:, 0].size, dy[:, 0].size
                drifts = [self._drift(dy, sizes) for sizes in dparameters]
                return self._of_products(dx, uses), *(
                    np.maximum(self._of_products(sizes, batch), drift)
                    for sizes, drift in zip(dparameters, drifts, strict=True)
                )
            case ops.ShardedBatchNorm():
                return operator.each_backward(partial(self.backward, operator.plain), dy, x, *rest)
            case ops.BatchNorm():
                return self._batch_norm_backward(operator, dy, x, rest[0])
            case ops.CrossEntropy():
                exact = np.abs(operator.backward(dy, x, rest[0])[0])
                return (self._of_log_softmax(x) * (exact + np.exp(ops.log_softmax(x)) / len(x)),)
            case ops.ReLU() | ops.Add() | ops.GlobalAveragePool() | ops.MaxPool():
                sizes = operator.backward(np.abs(dy), x, *rest)
                return tuple(self.passed_on * size for size in sizes)
        raise NotImplementedError(operator)

    def track(self, operator: ops.BatchNorm, x: Array, *running: Array) -> tuple[Any, ...]:
        if isinstance(operator, ops.ShardedBatchNorm):
            total = np.zeros_like(running)
            for part in np.split(x, operator.shards)[: operator.tracked]:
                total += self.track(operator.plain, part, *running)
                running = operator.plain.track(part, *running)
            return tuple(total)
        count = x[:, 0].size
        square = channel_dot(x, x) / count
        batch = (np.sqrt(square), 3 * square * count / (count - 1))
        return tuple(
            self.few * np.abs(old) + operator.momentum * self.of_statistic(count) * size
            for old, size in zip(running, batch, strict=True)
        )

    def _of_products(self, sizes: Array, terms: int) -> Any:
        """The mean is added for algorithms such as Winograd's, whose errors are not local."""
        sizes += sizes.mean()
        sizes *= self.of_sum(terms)
        return sizes

    def _drift(self, dy: Array, sizes: Array) -> Any:
        """A flat background gives a weight's gradient equal terms, as `of_statistic` describes.

        They are counted in each channel, as the output gradients that repeat their neighbour.
        """
        if dy.ndim != 4:
            return 0.0
        repeats = ((dy[..., 1:] == dy[..., :-1]) & (dy[..., 1:] != 0)).sum(PER_CHANNEL)
        return sizes * (repeats * self.unit / 2).reshape(-1, 1, 1, 1) if repeats.any() else 0.0

    def _of_log_softmax(self, logits: Array) -> Any:
        largest = np.abs(logits).max(axis=1, keepdims=True)
        return self.of_sum(logits.shape[1]) + self.few * (2 * largest + math.log(logits.shape[1]))

    def _statistics(self, x: Array, eps: float) -> tuple[Any, Any, Any, Any]:
        """Return |z|, std, and (shift, stretch) such that z is off by shift + stretch |z|.

        The variance may be taken in one pass, as mean(x^2) - mean(x)^2.
        """
        centred, mean, variance = ops.centre(x)
        std, square = np.sqrt(variance + eps), variance + mean**2
        of_sum = self.of_statistic(x[:, 0].size)
        shift = (of_sum + self.few) * np.sqrt(square) / std
        stretch = self.few + 1.5 * of_sum * square / std**2
        z = np.abs(centred, out=centred)
        z /= channels(std)
        return z, std, shift, stretch

    def _batch_norm_backward(
        self, operator: ops.BatchNorm, dy: Array, x: Array, weight: Array
    ) -> tuple[Any, Any, Any]:
        z, std, shift, stretch = self._statistics(x, operator.eps)
        count, size = x[:, 0].size, np.abs(dy)
        total, along = size.sum(PER_CHANNEL), channel_dot(size, z)
        dbias = self.of_statistic(count) * total
        dweight = (self.of_statistic(count) + stretch) * along + shift * total
        gain = np.abs(weight) / std
        size *= channels(gain * stretch)
        z *= channels(gain * (dweight + 2 * stretch * along) / count)
        size += z
        size += channels(gain * (dbias + stretch * total + shift * along) / count)
        return size, dweight, dbias


def open_choices(operator: ops.ReLU | ops.MaxPool, x: Array, slack: Any) -> Any:
    """Where rounding leaves the gradient's way open: at a ReLU's kink, or among a pool's ties."""
    if isinstance(operator, ops.ReLU):
        return np.abs(x) < slack
    tied = operator.windows(x + slack) >= operator.windows(x - slack).max(1, keepdims=True)
    return tied & (tied.sum(axis=1, keepdims=True) > 1)


def undecided(operator: ops.Operator, size: Array, shape: tuple[int, ...], choices: Array) -> Any:
    """How much of a gradient of this `size` each input may or may not get."""
    if not isinstance(operator, ops.MaxPool):
        return size * choices
    shares = choices * size.swapaxes(0, 1)[:, None]
    return fold(shares, shape, operator.kernel, operator.stride, operator.padding)


def _size(x: Array) -> Any:
    """A bound needs few digits, and float32 products take half the time."""
    return np.abs(x, dtype=np.float32)
