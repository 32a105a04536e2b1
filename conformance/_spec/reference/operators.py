"""Each operator's equation, forward and backward side by side.

``forward(*arguments)`` returns the output. ``backward(dy, *arguments)`` returns the gradient of
each argument. Nothing is kept between the two, so either can be applied to anyone's tensors.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np

from conformance._core.arrays import Array
from conformance._spec.conventions import LOGIT_FLOOR
from conformance._spec.reference.windows import fold, unfold

PER_CHANNEL = (0, 2, 3)


class Operator(Protocol):
    @property
    def forward(self) -> Callable[..., Any]: ...

    @property
    def backward(self) -> Callable[..., tuple[Any, ...]]: ...


def channels(vector: Array) -> Array:
    return vector.reshape(-1, 1, 1)


@dataclass(frozen=True)
class Conv:
    """y[n, o, i, j] = sum of w[o, c, p, q] x[n, c, stride i + p - padding, ...] over c, p, q."""

    stride: int
    padding: int

    def forward(self, x: Array, weight: Array) -> Any:
        windows = unfold(x, weight.shape[-1], self.stride, self.padding)
        y = weight.reshape(len(weight), -1) @ windows.reshape(weight[0].size, -1)
        return y.reshape(len(weight), *windows.shape[2:]).swapaxes(0, 1)

    def backward(self, dy: Array, x: Array, weight: Array) -> tuple[Any, Any]:
        windows = unfold(x, weight.shape[-1], self.stride, self.padding)
        dy = dy.swapaxes(0, 1).reshape(len(weight), -1)
        dweight = dy @ windows.reshape(weight[0].size, -1).T
        dwindows = (weight.reshape(len(weight), -1).T @ dy).reshape(windows.shape)
        dx = fold(dwindows, x.shape, weight.shape[-1], self.stride, self.padding)
        return dx, dweight.reshape(weight.shape)


@dataclass(frozen=True)
class BatchNorm:
    """y = weight (x - mean) / sqrt(variance + eps) + bias, on the batch's own statistics."""

    eps: float
    momentum: float
    biased_running_variance: bool = False

    def forward(self, x: Array, weight: Array, bias: Array) -> Any:
        y, _, variance = self.centre(x)
        y *= channels(weight / np.sqrt(variance + self.eps))
        y += channels(bias)
        return y

    def backward(self, dy: Array, x: Array, weight: Array, bias: Array) -> tuple[Any, Any, Any]:
        """dx = weight / std (dy - mean(dy) - z mean(dy z)), where z = (x - mean) / std."""
        centred, _, variance = self.centre(x)
        count, std = x.size // len(weight), np.sqrt(variance + self.eps)
        dweight, dbias = channel_dot(dy, centred) / std, dy.sum(PER_CHANNEL)
        dx = centred * channels(-dweight / (count * std))
        dx += dy
        dx -= channels(dbias / count)
        dx *= channels(weight / std)
        return dx, dweight, dbias

    def track(self, x: Array, running_mean: Array, running_var: Array) -> tuple[Any, Any]:
        """running = (1 - momentum) running + momentum batch, with the variance over n - 1."""
        _, mean, variance = self.centre(x)
        if not self.biased_running_variance:
            count = x.size // len(mean)
            variance = variance * (count / (count - 1))
        keep = 1 - self.momentum
        return (
            keep * running_mean + self.momentum * mean,
            keep * running_var + self.momentum * variance,
        )

    def centre(self, x: Array) -> tuple[Any, Any, Any]:
        return centre(x)


@dataclass(frozen=True)
class ShardedBatchNorm(BatchNorm):
    """Each rank's micro-batch is normalised by its own statistics. Rank 0's come first."""

    shards: int = 1
    tracked: int = 1
    """The running statistics are rank 0's, and move once for each of its micro-batches."""

    @property
    def plain(self) -> BatchNorm:
        return BatchNorm(self.eps, self.momentum, self.biased_running_variance)

    def forward(self, x: Array, weight: Array, bias: Array) -> Any:
        return self.each_forward(self.plain.forward, x, weight, bias)

    def backward(self, dy: Array, x: Array, weight: Array, bias: Array) -> tuple[Any, Any, Any]:
        return self.each_backward(self.plain.backward, dy, x, weight, bias)

    def track(self, x: Array, running_mean: Array, running_var: Array) -> tuple[Any, Any]:
        for part in np.split(x, self.shards)[: self.tracked]:
            running_mean, running_var = self.plain.track(part, running_mean, running_var)
        return running_mean, running_var

    def each_forward(self, forward: Callable[..., Any], x: Array, *rest: Array) -> Any:
        return np.concatenate([forward(part, *rest) for part in np.split(x, self.shards)])

    def each_backward(
        self, backward: Callable[..., Any], dy: Array, x: Array, *rest: Array
    ) -> tuple[Any, Any, Any]:
        parts = zip(np.split(dy, self.shards), np.split(x, self.shards), strict=True)
        dx, dweight, dbias = zip(*(backward(*part, *rest) for part in parts), strict=True)
        return np.concatenate(dx), sum(dweight), sum(dbias)


def centre(x: Array) -> tuple[Any, Any, Any]:
    """Return x - mean, and each channel's mean and variance (over n)."""
    mean = x.mean(PER_CHANNEL)
    centred = x - channels(mean)
    return centred, mean, channel_dot(centred, centred) / (x.size // len(mean))


def channel_dot(a: Array, b: Array) -> Any:
    return np.einsum("nchw,nchw->c", a, b)


@dataclass(frozen=True)
class FrozenBatchNorm:
    """Batch norm in eval: the running statistics stand in for the batch's."""

    eps: float

    def forward(self, x: Array, weight: Array, bias: Array, mean: Array, variance: Array) -> Any:
        y = x - channels(mean)
        y *= channels(weight / np.sqrt(variance + self.eps))
        y += channels(bias)
        return y

    def backward(
        self, dy: Array, x: Array, weight: Array, bias: Array, mean: Array, variance: Array
    ) -> tuple[Any, Any, Any]:
        std = np.sqrt(variance + self.eps)
        dweight = channel_dot(dy, x - channels(mean)) / std
        return dy * channels(weight / std), dweight, dy.sum(PER_CHANNEL)


@dataclass(frozen=True)
class ReLU:
    def forward(self, x: Array) -> Any:
        return np.maximum(x, 0)

    def backward(self, dy: Array, x: Array) -> tuple[Any]:
        return (dy * (x > 0),)


@dataclass(frozen=True)
class Add:
    def forward(self, a: Array, b: Array) -> Any:
        return a + b

    def backward(self, dy: Array, a: Array, b: Array) -> tuple[Any, Any]:
        return dy, dy


@dataclass(frozen=True)
class MaxPool:
    """The largest of each window. Its gradient goes to the first of equals."""

    kernel: int
    stride: int
    padding: int

    def forward(self, x: Array) -> Any:
        return self.windows(x).max(axis=1).swapaxes(0, 1)

    def backward(self, dy: Array, x: Array) -> tuple[Any]:
        windows = self.windows(x)
        dwindows = np.zeros_like(windows)
        chosen = windows.argmax(axis=1, keepdims=True)
        np.put_along_axis(dwindows, chosen, dy.swapaxes(0, 1)[:, None], axis=1)
        return (fold(dwindows, x.shape, self.kernel, self.stride, self.padding),)

    def windows(self, x: Array) -> Array:
        return unfold(x, self.kernel, self.stride, self.padding, fill=-np.inf)


@dataclass(frozen=True)
class GlobalAveragePool:
    """[N, C, H, W] to [N, C, 1, 1]."""

    float32_gradient: bool = False

    def forward(self, x: Array) -> Any:
        return x.mean(axis=(2, 3), keepdims=True)

    def backward(self, dy: Array, x: Array) -> tuple[Any]:
        share = 1 / (x.shape[2] * x.shape[3])
        return (np.full_like(x, np.float32(share) if self.float32_gradient else share) * dy,)


@dataclass(frozen=True)
class Linear:
    """y = flatten(x) weight^T + bias."""

    def forward(self, x: Array, weight: Array, bias: Array) -> Any:
        return x.reshape(len(x), -1) @ weight.T + bias

    def backward(self, dy: Array, x: Array, weight: Array, bias: Array) -> tuple[Any, Any, Any]:
        return (dy @ weight).reshape(x.shape), dy.T @ x.reshape(len(x), -1), dy.sum(axis=0)


@dataclass(frozen=True)
class CrossEntropy:
    """The mean over the batch of -log softmax(logits)[label]."""

    floored_logits: bool = False

    def forward(self, logits: Array, labels: Array) -> Any:
        return -log_softmax(logits, self.floored_logits)[np.arange(len(labels)), labels].mean()

    def backward(self, dy: Any, logits: Array, labels: Array) -> tuple[Any]:
        dlogits = np.exp(log_softmax(logits, self.floored_logits))
        dlogits[np.arange(len(labels)), labels] -= 1
        return (dlogits * (dy / len(labels)),)


def log_softmax(logits: Array, floored: bool = False) -> Any:
    shifted = logits - logits.max(axis=1, keepdims=True)
    shifted = np.maximum(shifted, -LOGIT_FLOOR) if floored else shifted
    return shifted - np.log(np.exp(shifted).sum(axis=1, keepdims=True))


def accuracy_range(logits: Array, labels: Array, k: int) -> tuple[float, float]:
    """The lowest and the highest top-k accuracy that some order of tied logits gives."""
    own = logits[np.arange(len(labels)), labels][:, None]
    surely, possibly = (logits >= own).sum(axis=1) <= k, (logits > own).sum(axis=1) < k
    return float(surely.mean()), float(possibly.mean())
