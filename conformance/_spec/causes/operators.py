"""Known ways to get each operator wrong."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from conformance._core.arrays import Array
from conformance._spec.call import Call, TensorCheck
from conformance._spec.causes.fit import Fit, Guess, Hypothesis, number
from conformance._spec.causes.general import with_arguments
from conformance._spec.conventions import LOGIT_FLOOR
from conformance._spec.reference import operators as ops
from conformance._spec.reference.windows import unfold


def operator_hypotheses(claim: TensorCheck) -> Iterator[Hypothesis]:
    if (call := claim.call) is None:
        return
    match call.operator:
        case ops.Conv():
            yield from _convolution(call)
            yield from _window(call, 0.0)
        case ops.MaxPool():
            yield from _window(call, -np.inf)
            yield from _pooling(call)
        case ops.GlobalAveragePool():
            yield from _pooling(call)
        case ops.BatchNorm() if call.method == "track":
            yield from _running_statistics(call)
        case ops.ShardedBatchNorm():
            return  # The others need one shard's statistics.
        case ops.BatchNorm() | ops.FrozenBatchNorm():
            yield from _batch_norm(call, claim)
        case ops.ReLU():
            x = next(iter(call.arguments.values()))
            yield Guess("ReLU passes everything through", lambda: x)
            yield Fit("ReLU leaks, with slope {}", lambda a: a * x + (1 - a) * claim.expected, 0.0)
        case ops.CrossEntropy():
            yield from _cross_entropy(call, claim.expected)


def _changed(call: Call, **settings: Any) -> Call:
    return replace(call, operator=replace(call.operator, **settings))


def _convolution(call: Call) -> Iterator[Hypothesis]:
    name, weight = list(call.arguments.items())[-1]
    for text, kernel in (
        ("the kernel is flipped (a true convolution)", weight[..., ::-1, ::-1]),
        ("the kernel has height and width swapped", weight.swapaxes(2, 3)),
        ("the kernel has input and output channels swapped", weight.swapaxes(0, 1)),
    ):
        yield Guess(text, partial(with_arguments, call, {name: kernel}))


def _window(call: Call, fill: float) -> Iterator[Hypothesis]:
    if call.method != "forward":
        return
    operator, (name, x) = call.operator, next(iter(call.arguments.items()))
    for setting, choices in (("stride", (1, 2, 3)), ("padding", (0, 1, 2, 3))):
        for value in choices:
            text = f"{setting} is {value}; the model says {getattr(operator, setting)}"
            yield Guess(text, _changed(call, **{setting: value}))

    def padded(before: int, after: int, **how: Any) -> Any:
        wide = np.pad(x, [(0, 0), (0, 0), (before, after), (before, after)], **how)
        return with_arguments(_changed(call, padding=0), {name: wide})

    pad = operator.padding
    for text, mode in (("reflect", "reflect"), ("replicate", "edge"), ("circular", "wrap")):
        yield Guess(f"padding is {text}, not constant", partial(padded, pad, pad, mode=mode))
    for shift in (-1, 1):
        text = f"padding is asymmetric: {pad + shift} before and {pad - shift} after"
        yield Guess(text, partial(padded, pad + shift, pad - shift, constant_values=fill))
    text = "padding is only after the input, as with ceil_mode or SAME"
    yield Guess(text, partial(padded, 0, operator.stride - 1, constant_values=fill))


def _pooling(call: Call) -> Iterator[Hypothesis]:
    operator, x = call.operator, list(call.arguments.values())[-1]
    if isinstance(operator, ops.GlobalAveragePool):
        yield Guess("it takes the maximum, not the average", lambda: x.max((2, 3), keepdims=True))
        if call.method == "backward":
            yield Guess("1 / area is rounded to float32", _changed(call, float32_gradient=True))
        return
    windows = unfold(x, operator.kernel, operator.stride, operator.padding, np.nan).swapaxes(0, 2)
    text = "it takes the average, not the maximum"
    yield Guess(text, lambda: np.nanmean(windows, axis=1))
    yield Guess(text, lambda: np.nan_to_num(windows).mean(axis=1))


def _running_statistics(call: Call) -> Iterator[Hypothesis]:
    yield Guess("the buffer is not updated", _changed(call, momentum=0.0))
    biased = _changed(call, biased_running_variance=True)
    yield Guess("the running variance is biased (divided by n, not n - 1)", biased)
    momentum = call.operator.momentum
    text = f"momentum is {{}}; the recipe says {number(momentum, 5)}"
    yield Fit(text, lambda value: _changed(call, momentum=value)(), momentum)


def _batch_norm(call: Call, claim: TensorCheck) -> Iterator[Hypothesis]:
    eps = call.operator.eps
    text = f"eps is {{}}; the recipe says {number(eps)}"
    yield Fit(text, lambda value: _changed(call, eps=value)(), eps)
    arguments = list(call.arguments.values())
    gradient = [arguments.pop(0)] if call.method == "backward" else []
    x, weight, bias, *frozen = arguments
    mean, variance = frozen or ops.centre(x)[1:]

    def on(mean: Array, variance: Array) -> Call:
        given = dict(enumerate([*gradient, x, weight, bias, mean, variance]))
        named = {str(position): value for position, value in given.items()}
        return Call(ops.FrozenBatchNorm(eps), call.method, named, call.index)

    if gradient:
        yield Guess("the gradient treats the batch statistics as constants", on(mean, variance))
        return
    count = x[:, 0].size
    unbiased = variance * count / (count - 1)
    yield Guess("it normalises with the unbiased variance (n - 1)", on(mean, unbiased))
    outside = (np.sqrt(variance) + eps) ** 2 - eps
    yield Guess("eps is added outside the square root", on(mean, outside))
    if frozen:
        yield Guess("eval uses batch statistics", on(*ops.centre(x)[1:]))
        yield Guess("eval uses stale running statistics (0 and 1)", on(0 * mean, 0 * mean + 1))
    else:
        running = (claim.neighbours[f"{claim.where}.running_{kind}"] for kind in ("mean", "var"))
        yield Guess("training uses the running statistics", on(*running))


def _cross_entropy(call: Call, expected: Array) -> Iterator[Hypothesis]:
    logits, labels = list(call.arguments.values())[-2:]
    count, classes = logits.shape
    log_p = ops.log_softmax(logits)
    yield Guess("the loss is a sum over the batch, not a mean", lambda: count * expected)
    text = f"a logit counts as at most {LOGIT_FLOOR} below the largest"
    yield Guess(text, _changed(call, floored_logits=True))
    forward = call.method == "forward"
    uniform = -log_p.mean() if forward else (np.exp(log_p) - 1 / classes) / count
    text = "label smoothing of {}"
    if forward:
        # One number can be fitted to anything, so only round values count.
        for a in (0.01, 0.05, 0.1, 0.2):
            yield Guess(text.format(a), partial(np.add, (1 - a) * expected, a * uniform))
        yield Guess("the mean divides by n - 1", lambda: expected * count / (count - 1))
        twice = partial(call.operator.forward, np.exp(log_p), labels)
        yield Guess("softmax is applied twice", twice)
    else:
        yield Fit(text, lambda a: (1 - a) * expected + a * uniform, 0.0)
