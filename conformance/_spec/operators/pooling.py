"""The largest or the mean of each window, whether the windows slide or adapt to an output size."""

from collections.abc import Iterator
from dataclasses import dataclass, fields, replace
from functools import partial
from typing import Any

import numpy as np

from conformance._core.contract import Array, Layer, Setup
from conformance._core.expectation import Expectation
from conformance._spec.call import Call, TensorCheck
from conformance._spec.causes.fit import Guess, Hypothesis
from conformance._spec.causes.windows import window_causes
from conformance._spec.conventions import FLOAT32_POOL_GRADIENT
from conformance._spec.operator import Operator, passed_on
from conformance._spec.operator_spec import (
    BOOLEAN,
    DTYPES,
    LAYOUTS,
    Case,
    Draw,
    OperatorSpec,
    Results,
)
from conformance._spec.precision import Precision
from conformance._spec.rounded import Rounded, Tensor, constant, moved, summed, value_of
from conformance._spec.windows import OUTSIDE, AdaptiveWindows, Axis, Pair, Windows, pair

TIES_ALL_GET_GRADIENT = "ties_all_get_gradient"
"""Each of a window's largest elements gets its whole gradient."""


@dataclass(frozen=True)
class _Pool(Operator):
    monotone = True

    kernel: Pair = 1
    stride: Pair = 1
    padding: Pair = 0
    dilation: Pair = 1
    ceil_mode: bool = False
    output: Pair | None = None
    """If it is set, the windows adapt to it."""

    @classmethod
    def for_layer(cls, layer: Layer, setup: Setup, training: bool) -> Operator:
        return cls(layer.kernel, layer.stride, layer.padding, **layer.options)

    def windows(self, shape: tuple[int, ...]) -> Windows:
        if self.output:
            return AdaptiveWindows(shape[2:], pair(self.output))
        settings = (self.kernel, self.stride, self.padding, self.padding, self.dilation)
        both = zip(shape[2:], *map(pair, settings), (self.ceil_mode,) * 2, strict=True)
        return Windows(*(Axis(*each) for each in both))

    def spread(self, dy: Tensor, shares: Any, shape: tuple[int, ...]) -> Tensor:
        """Give each window's elements their `shares` of its gradient."""
        windows = self.windows(shape)
        most = int(windows.fold(1.0 * windows.inside).max())
        return summed(_by_window(dy) * shares, windows.fold, most)

    def backward_bound(self, precision: Precision, *arguments: Any) -> tuple[Any, ...]:
        return passed_on(self, precision, *arguments)


class MaxPool(_Pool):
    """Its gradient goes to the first of equals, but any way to share it among them is right."""

    selects = conserves = True

    def forward(self, x: Array) -> Any:
        return self.unfold(x).max(axis=1).swapaxes(0, 1)

    def backward(self, dy: Array, x: Array) -> tuple[Any]:
        values = self.unfold(x)
        offsets = np.arange(values.shape[1]).reshape(-1, 1, 1, 1)
        return (self.spread(dy, offsets == values.argmax(axis=1, keepdims=True), x.shape),)

    def unfold(self, x: Array) -> Any:
        return self.windows(x.shape).unfold(x, -np.inf)

    def forward_bound(self, precision: Precision, *arguments: Any) -> Any:
        return 0.0

    def open_choices(self, x: Array, tolerance: Any) -> Any:
        tied = self.unfold(x + tolerance) >= self.unfold(x - tolerance).max(1, keepdims=True)
        return tied & (tied.sum(axis=1, keepdims=True) > 1)

    def undecided(self, size: Array, shape: tuple[int, ...], choices: Array) -> Any:
        return self.spread(size, choices, shape)

    def causes(self, check: TensorCheck, call: Call) -> Iterator[Hypothesis]:
        yield from () if self.output else window_causes(call, -np.inf)
        for count_padding in (False, True):
            mean = AveragePool(**vars(self), count_padding=count_padding and not self.output)
            yield Guess("it takes the average, not the maximum", replace(call, operator=mean))


@dataclass(frozen=True)
class AveragePool(_Pool):
    count_padding: bool = False
    """The divisor then counts the padding, but never what hangs over its end."""
    divisor: int = 0

    def forward(self, x: Tensor) -> Tensor:
        windows = self.windows(x.shape)
        divisor = np.asarray(self.divisor or self._counts(windows), value_of(x).dtype)
        return summed(x, lambda a: windows.unfold(a).sum(1).swapaxes(0, 1) / divisor, windows.area)

    def backward(self, dy: Tensor, x: Tensor) -> tuple[Tensor]:
        counts = self._counts(windows := self.windows(x.shape))
        share = (1 / counts).astype("f4" if FLOAT32_POOL_GRADIENT in self.conventions else "f8")
        share = constant(share * (counts / (self.divisor or counts)), dy)
        return (self.spread(dy * share, windows.inside, x.shape),)

    def _counts(self, windows: Windows) -> Any:
        if not self.count_padding:
            return windows.inside.sum(1)[0, 0]
        return np.outer(*((x.positions < x.length + x.after).sum(1) for x in windows.axes))

    def forward_bound(self, precision: Precision, *arguments: Any) -> Any:
        share = precision.of_statistic(self.windows(arguments[0].shape).area)
        share += 2 * precision.short * precision.autocast
        return share * self.forward(np.abs(arguments[0])) + precision.least

    def causes(self, check: TensorCheck, call: Call) -> Iterator[Hypothesis]:
        largest = MaxPool(**{x.name: getattr(self, x.name) for x in fields(MaxPool)})
        yield Guess("it takes the maximum, not the average", replace(call, operator=largest))
        if call.method == "backward":
            yield Guess("1 / area is rounded to float32", call.following(FLOAT32_POOL_GRADIENT))


@dataclass(frozen=True)
class AdaptiveMaxPool(MaxPool):
    output: Pair | None = 1


@dataclass(frozen=True)
class AdaptiveAveragePool(AveragePool):
    output: Pair | None = 1


def _by_window(dy: Tensor) -> Tensor:
    return moved(dy, lambda x: x.swapaxes(0, 1)[:, None])


def _accepted(case: Case, x: Rounded, dy: Rounded) -> Results:
    """Tied elements may share a window's gradient in any way, but it is handed on exactly once."""
    pool = MaxPool.for_case(case)
    windows, values, y = pool.windows(x.shape), pool.unfold(x.value), pool.forward(x.value)
    winners = windows.inside & ((values == _by_window(y)) | np.isnan(values))
    # Where the gradient of a window with NaN goes is not defined.
    with_nan = np.isnan(_by_window(y))
    ties = winners & (winners.sum(1, keepdims=True) > 1)
    repeated = TIES_ALL_GET_GRADIENT in case.conventions
    open_ = np.where(with_nan, windows.inside, ties & (not repeated))
    dx = pool.spread(dy, np.where(open_, 0.5, winners), x.shape)
    total = dy.sum((2, 3)).undefined(np.isnan(y).any((2, 3)) | repeated)
    results: Results = {
        "y": constant(y, x),
        "dx": dx.widened(pool.undecided(np.abs(dy.value) / 2, x.shape, open_)),
        "dx total": Expectation(total.value, total.error + dx.error.sum((2, 3))),
    }
    if case.indices:
        places = windows.unfold(np.arange(x.value[0, 0].size).reshape(1, 1, *windows.plane))
        first = np.where(winners, places, np.inf).min(1, keepdims=True)
        choices = np.where(winners, places, first).transpose(2, 0, 3, 4, 1)
        results["indices any"] = Expectation(choices, np.zeros(()))
    return results


def _windows(case: Case) -> Windows:
    pool: _Pool = _Pool.for_case(case)
    return pool.windows(case.image)


def _valid(case: Case) -> bool:
    return all(
        2 * axis.before <= axis.kernel and axis.room >= 0 and (axis.table != OUTSIDE).any(1).all()
        for axis in _windows(case).axes
    )


def _sliding_facts(case: Case) -> dict[str, Any]:
    axes = _windows(case).axes
    return {
        "starts_outside": any(axis.starts_outside for axis in axes),
        "overhangs": any(axis.overhangs for axis in axes),
        "padded": any(case.padding),
        "dilated": any(axis.dilation > 1 < axis.kernel for axis in axes),
        "area": case.kernel[0] * case.kernel[1],
    }


def _adaptive_facts(case: Case) -> dict[str, Any]:
    pairs = list(zip(case.image[2:], case.output, strict=True))
    return {
        "divisible": not any(length % count for length, count in pairs),
        "enlarges": any(length < count for length, count in pairs),
        "global": case.output == (1, 1),
        "area": _windows(case).area,
    }


def _inputs(case: Case, draw: Draw) -> dict[str, Any]:
    dy = draw.plain(*case.image[:2], *_windows(case).shape)
    return {"x": draw.values(*case.image), "dy": dy}


_COMMON = {"dtype": DTYPES, "layout": LAYOUTS, "gradients": ("all", "none")}


_SLIDING = _COMMON | {
    "kernel": ((1, 1), (2, 2), (3, 3), (2, 3), (7, 5)),
    "stride": ((1, 1), (2, 2), (3, 1), (2, 4)),
    "padding": ((0, 0), (1, 1), (0, 1), (3, 2)),
    "ceil_mode": BOOLEAN,
}


_ADAPTIVE = _COMMON | {"output": ((1, 1), (2, 2), (1, 3), (5, 4), (7, 7))}


_sliding = partial(OperatorSpec, inputs=_inputs, valid=_valid, facts=_sliding_facts)
_adaptive = partial(OperatorSpec, inputs=_inputs, facts=_adaptive_facts)

MAX_POOL = _sliding(
    name="max_pool",
    equations=MaxPool,
    options=_SLIDING | {"dilation": ((1, 1), (2, 2), (1, 3)), "indices": BOOLEAN},
    expect=_accepted,
    conventions=(TIES_ALL_GET_GRADIENT,),
    exact_infinities=True,
)
AVG_POOL = _sliding(
    name="avg_pool",
    equations=AveragePool,
    options=_SLIDING | {"count_padding": BOOLEAN, "divisor": (0, 3)},
    conventions=(FLOAT32_POOL_GRADIENT,),
)
ADAPTIVE_MAX_POOL = _adaptive(
    name="adaptive_max_pool",
    equations=AdaptiveMaxPool,
    options=_ADAPTIVE | {"indices": BOOLEAN},
    expect=_accepted,
    exact_infinities=True,
)
ADAPTIVE_AVG_POOL = _adaptive(
    name="adaptive_avg_pool",
    equations=AdaptiveAveragePool,
    layer_kind="average_pool",
    options=_ADAPTIVE,
    conventions=(FLOAT32_POOL_GRADIENT,),
)
