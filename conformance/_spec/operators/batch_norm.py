"""y = weight (x - mean) / sqrt(variance + eps) + bias.

In training the statistics are the batch's, and running = (1 - momentum) running + momentum batch,
with the variance over n - 1. In eval they are the running ones, which stay as they are.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from conformance._core.contract import Array, Arrays, Layer, Setup
from conformance._spec.call import Call, TensorCheck
from conformance._spec.causes.fit import Fit, Guess, Hypothesis, number
from conformance._spec.conventions import BIASED_RUNNING_VARIANCE, ONE_PASS_VARIANCE
from conformance._spec.operator import Operator
from conformance._spec.operator_spec import (
    BOOLEAN,
    DTYPES,
    LAYOUTS,
    Case,
    Draw,
    OperatorSpec,
    Results,
    results_of,
    scalar,
)
from conformance._spec.precision import SIGMAS, Precision
from conformance._spec.rounded import Rounded, Tensor, value_of

EPS = scalar(1e-5)
BIASED_VARIANCE_CAUSE = "the running variance is biased (divided by n, not n - 1)"
_RUNNING = ("running_mean", "running_var")


@dataclass(frozen=True)
class BatchNorm(Operator):
    arguments = ("x", "weight", "bias", *_RUNNING)

    eps: float = EPS
    momentum: float = 0.125
    training: bool = True
    shards: int = 1
    """Each rank's micro-batch is normalised by its own statistics. Rank 0's come first."""
    tracked: int = 1
    """The running statistics are rank 0's, and move once for each of its micro-batches."""

    @classmethod
    def for_layer(cls, layer: Layer, setup: Setup, training: bool) -> Operator:
        """No other layer can tell that a batch was split: a mean of equal means is the mean."""
        shards = (setup.ranks * setup.accumulation, setup.accumulation) if training else (1, 1)
        return cls(setup.bn_eps, setup.bn_momentum, training, *shards)

    def forward(self, x: Tensor, weight: Tensor, bias: Tensor, *running: Tensor) -> Tensor:
        if self.shards > 1:
            return self._each_forward(self.unsharded().forward, x, weight, bias)
        y = self._normalised(x, *running)[0]
        if weight is not None:
            y *= per_channel(weight, x)
            y += per_channel(bias, x)
        return y

    def backward(self, dy: Tensor, x: Tensor, weight: Tensor, *rest: Tensor) -> Any:
        """dx = weight / std (dy - mean(dy) - z mean(dy z)) in training, with z the normalised x."""
        if self.shards > 1:
            return self._each_backward(self.unsharded().backward, dy, x, weight, *rest)
        z, std = self._normalised(x, *rest[1:])
        (dweight, along), (dbias, mean) = sum_and_mean(dy, z), sum_and_mean(dy)
        dx = dy - per_channel(mean, x) if self.training else dy
        if self.training:
            z *= per_channel(along, x)
            dx -= z
        dx = dx * (1 if weight is None else per_channel(weight, x))
        dx /= per_channel(std, x)
        return dx, dweight, dbias

    def track(self, x: Tensor, running_mean: Tensor, running_var: Tensor) -> tuple[Any, Any]:
        for part in np.split(x, self.shards)[: self.tracked] if self.shards > 1 else [x]:
            (_, mean, variance), count = self.statistics(part), value_of(part)[:, 0].size
            unbias = 1 if BIASED_RUNNING_VARIANCE in self.conventions else count / (count - 1)
            running_mean = (1 - self.momentum) * running_mean + self.momentum * mean
            running_var = (1 - self.momentum) * running_var + self.momentum * unbias * variance
        return running_mean, running_var

    def statistics(self, x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """x - mean, and each channel's mean and variance (over n)."""
        mean = sum_and_mean(x)[1]
        centred = x - per_channel(mean, x)
        variance = sum_and_mean(centred, centred)[1]
        if ONE_PASS_VARIANCE in self.conventions and isinstance(x, Rounded):
            variance = variance.widened((sum_and_mean(x, x)[1] - mean**2).error)
        return centred, mean, variance

    def _normalised(self, x: Tensor, *running: Tensor) -> tuple[Tensor, Tensor]:
        if self.training:
            z, _, variance = self.statistics(x)
        else:
            z, variance = x - per_channel(running[0], x), running[1]
        std = (variance + self.eps) ** 0.5
        z /= per_channel(std, x)
        return z, std

    def unsharded(self) -> BatchNorm:
        return replace(self, shards=1, tracked=1)

    def _each_forward(self, forward: Callable[..., Any], x: Array, *rest: Array) -> Any:
        return np.concatenate([forward(part, *rest) for part in np.split(x, self.shards)])

    def _each_backward(self, backward: Callable[..., Any], dy: Array, x: Array, *rest: Any) -> Any:
        parts = zip(np.split(dy, self.shards), np.split(x, self.shards), strict=True)
        dx, dweight, dbias = zip(*(backward(*part, *rest) for part in parts), strict=True)
        return np.concatenate(dx), sum(dweight), sum(dbias)

    def forward_bound(self, precision: Precision, *arguments: Any) -> Any:
        x, weight, bias, *running = arguments
        if self.shards > 1:
            bound = partial(self.unsharded().forward_bound, precision)
            return self._each_forward(bound, *arguments)
        if self.training:
            allowed, _, shift, stretch = self._errors_of_z(precision, x)
            allowed *= per_channel(np.abs(weight) * stretch, x)
            allowed += per_channel(np.abs(weight) * shift + precision.few * np.abs(bias), x)
        else:
            sizes = (*map(np.abs, (x, weight, bias)), -np.abs(running[0]), running[1])
            allowed = precision.few * self.forward(*sizes)
        if precision.autocast:
            size = np.abs(self.forward(*arguments)) + per_channel(np.abs(bias), x)
            allowed += 2 * precision.short * size + precision.least
        return allowed

    def backward_bound(self, precision: Precision, *arguments: Any) -> Any:
        dy, x, weight = arguments[:3]
        if self.shards > 1:
            bound = partial(self.unsharded().backward_bound, precision)
            return self._each_backward(bound, *arguments)
        if not self.training:
            return super().backward_bound(precision, *arguments)
        z, std, shift, stretch = self._errors_of_z(precision, x)
        count, dx, gain = x[:, 0].size, np.abs(dy), np.abs(weight) / std
        total, along = sum_and_mean(dx)[0], sum_and_mean(dx, z)[0]
        dbias = precision.of_statistic(count) * total
        dweight = (precision.of_statistic(count) + stretch) * along + shift * total
        dx *= per_channel(gain * stretch, x)
        z *= per_channel(gain * (dweight + 2 * stretch * along) / count, x)
        dx += z
        dx += per_channel(gain * (dbias + stretch * total + shift * along) / count, x)
        if not precision.autocast:
            return dx, dweight, dbias
        pairs = zip((dx, dweight, dbias), self._of_autocast(precision, *arguments), strict=True)
        return tuple(own + more + precision.least_gradient for own, more in pairs)

    def track_bound(self, precision: Precision, x: Array, *running: Array) -> Any:
        total = np.zeros_like(running)
        for part in np.split(x, self.shards)[: self.tracked]:
            count, square = part[:, 0].size, sum_and_mean(part, part)[1]
            sizes = np.array([np.sqrt(square), 3 * square * count / (count - 1)])
            total += precision.few * np.abs(running)
            total += self.momentum * precision.of_statistic(count) * sizes
            running = self.unsharded().track(part, *running) if self.tracked > 1 else running
        return total

    def _errors_of_z(self, precision: Precision, x: Array) -> tuple[Any, Any, Any, Any]:
        """Return |z|, std, and (shift, stretch) such that z is off by shift + stretch |z|.

        The variance may be taken in one pass, as mean(x^2) - mean(x)^2.
        """
        centred, mean, variance = self.statistics(x)
        std, square = np.sqrt(variance + self.eps), variance + mean**2
        of_sum = precision.of_statistic(x[:, 0].size)
        shift = (of_sum + precision.few) * np.sqrt(square) / std
        stretch = precision.few + 1.5 * of_sum * square / std**2
        z = np.abs(centred, out=centred)
        z /= per_channel(std, x)
        return z, std, shift, stretch

    def _of_autocast(self, precision: Precision, dy: Array, x: Array, *affine: Array) -> Any:
        """A fused kernel may take the gradient before it was rounded for its tap.

        And the forward pass may have saved the mean and 1 / std short, as inductor's does.
        """
        (z, std), count, short = self._normalised(x), x[:, 0].size, precision.short
        dx, dweight, dbias = map(np.abs, self.backward(dy, x, *affine))
        shift = short * np.abs(sum_and_mean(x)[1]) / std
        doubt = 2 * short * np.abs(dy) + precision.least_gradient
        of_bias, of_weight = (_of_rounded_terms(short, dy * by, doubt * by) for by in (1, z))
        of_weight += shift * dbias + short * dweight
        doubt += per_channel(of_bias + shift * dweight, x) / count
        doubt += np.abs(z) * per_channel(of_weight + short * dweight, x) / count
        doubt *= per_channel(np.abs(affine[0]) / std, x)
        return doubt + 3 * short * dx, of_weight, of_bias

    def roughest(self) -> Operator:
        return _OnePassBatchNorm(**vars(self))

    def standalone(self, inputs: Arrays) -> Arrays:
        return dict.fromkeys(self.arguments[1:], np.ones(inputs["x"].shape[1])) | inputs

    def causes(self, check: TensorCheck, call: Call) -> Iterator[Hypothesis]:
        if call.method == "track":
            yield Guess("the buffer is not updated", call.changed(momentum=0.0))
            yield Guess(BIASED_VARIANCE_CAUSE, call.following(BIASED_RUNNING_VARIANCE))
            text = f"momentum is {{}}; the recipe says {number(self.momentum, 5)}"
            yield Fit(text, lambda value: call.changed(momentum=value)(), self.momentum)
        elif self.shards == 1:
            text = f"eps is {{}}; the recipe says {number(self.eps)}"
            yield Fit(text, lambda value: call.changed(eps=value)(), self.eps)
            yield from self._other_statistics(check, call)

    def _other_statistics(self, check: TensorCheck, call: Call) -> Iterator[Hypothesis]:
        end = 3 + (call.method == "backward")
        values = list(call.arguments.values())
        x = values[end - 3]
        mean, variance = self.statistics(x)[1:] if self.training else values[end:]

        def on(*statistics: Array) -> Call:
            arguments = {str(i): own for i, own in enumerate([*values[:end], *statistics])}
            return replace(call.changed(training=False), arguments=arguments)

        if call.method == "backward":
            yield Guess("the gradient treats the batch statistics as constants", on(mean, variance))
            return
        unbiased = variance * x[:, 0].size / max(x[:, 0].size - 1, 1)
        yield Guess("it normalises with the unbiased variance (n - 1)", on(mean, unbiased))
        outside = (np.sqrt(variance) + self.eps) ** 2 - self.eps
        yield Guess("eps is added outside the square root", on(mean, outside))
        if not self.training:
            yield Guess("eval uses batch statistics", on(*self.statistics(x)[1:]))
            yield Guess("eval uses stale running statistics (0 and 1)", on(0 * mean, 0 * mean + 1))
            return
        names = [f"{check.where}.{y}" for y in _RUNNING]
        if running := values[end:] or [check.neighbours[y] for y in names if y in check.neighbours]:
            yield Guess("training uses the running statistics", on(*running))


class _OnePassBatchNorm(BatchNorm):
    """With plain running sums, and the variance as mean(x^2) - mean(x)^2."""

    def statistics(self, x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        rows = x.swapaxes(0, 1).reshape(x.shape[1], -1)
        mean, square = (y.cumsum(axis=1)[:, -1] / rows.shape[1] for y in (rows, rows * rows))
        return x - per_channel(mean, x), mean, np.maximum(square - mean * mean, 0)


def per_channel(vector: Tensor, x: Tensor) -> Tensor:
    return vector.reshape(-1, *[1] * (x.ndim - 2))


def sum_and_mean(a: Tensor, b: Tensor = None) -> tuple[Tensor, Tensor]:
    """In each channel, of `a` or of its product with `b`."""
    axes, others = range(a.ndim), (0, *range(2, a.ndim))
    if isinstance(a, Rounded):
        terms = a if b is None else a * b
        return terms.sum(others), terms.mean(others)
    total = a.sum(others) if b is None else np.einsum(a, [*axes], b, [*axes], [1])
    return total, total / a[:, 0].size


def _of_rounded_terms(short: float, terms: Array, doubts: Array) -> Any:
    """A plane's terms may all round one way: an average's gradient is the same all over it."""
    planes = np.square(short * terms.sum(axis=tuple(range(2, terms.ndim)))).sum(axis=0)
    spread = SIGMAS * np.sqrt(sum_and_mean(doubts, doubts)[0] / 4 + planes)
    return np.minimum(spread, sum_and_mean(np.abs(doubts))[0])


def _count(case: Case) -> int:
    return int(math.prod(case.image[: case.rank]) // case.channels)


def _valid(case: Case) -> bool:
    return (
        (_count(case) > 1 or not case.training)
        and (case.affine or case.gradients not in ("weight", "bias"))
        and (case.rank == 4 or case.layout == "nchw")
        and (not case.float32_parameters or case.dtype in ("bfloat16", "float16"))
    )


def _inputs(case: Case, draw: Draw) -> dict[str, Any]:
    shape, size = case.image[: case.rank], case.channels
    vectors = {"running_mean": draw.plain(size), "running_var": draw.positive(size)}
    if case.affine:
        vectors |= {"weight": draw.plain(size), "bias": draw.plain(size)}
    if case.float32_parameters:
        vectors = {name: vector.astype("float32") for name, vector in vectors.items()}
    return {"x": draw.values(*shape), "dy": draw.plain(*shape), **vectors}


def _expect(case: Case, **inputs: Rounded) -> Results:
    norm, running = BatchNorm.for_case(case), [inputs[name] for name in _RUNNING]
    running = norm.track(inputs["x"], *running) if norm.training else running
    return results_of(norm, **inputs) | dict(zip(_RUNNING, running, strict=True))


BATCH_NORM = OperatorSpec(
    name="batch_norm",
    equations=BatchNorm,
    options={
        "dtype": DTYPES,
        "layout": LAYOUTS,
        "training": (True, False),
        "affine": (True, False),
        "rank": (4, 2),
        "momentum": (0.125, 0.0, 1.0),
        "eps": (EPS, 2.0**-4, 2.0**-30),
        "float32_parameters": BOOLEAN,
        "gradients": ("all", "none", "x", "weight", "bias"),
    },
    inputs=_inputs,
    expect=_expect,
    differentiable=("x", "weight", "bias"),
    buffers=_RUNNING,
    valid=_valid,
    facts=lambda case: {"count": _count(case), "area": _count(case) // case.batch},
    conventions=(BIASED_RUNNING_VARIANCE, ONE_PASS_VARIANCE),
)
