"""Operators that only pick elements, and `scatter`. A gradient is summed over an element's uses."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, ClassVar

import numpy as np

from conformance._core.contract import Array, Arrays
from conformance._spec.operator import Operator
from conformance._spec.operator_spec import (
    BATCH,
    BOOLEAN,
    CHANNELS,
    DTYPES,
    FINITE,
    IMAGE,
    Case,
    Draw,
    OperatorSpec,
)
from conformance._spec.rounded import Tensor, moved, only, summed
from conformance._spec.windows import Axis, Pair, Windows, pair


class _Picking(Operator):
    """A subclass says how to `pick` from a plain array. Padding is zero."""

    pick: ClassVar[Callable[..., Any]]

    def forward(self, x: Tensor, *indices: Array) -> Tensor:
        return moved(x, lambda own: self.pick(own, *indices))

    def backward(self, dy: Tensor, x: Tensor, *indices: Array) -> tuple[Tensor]:
        size = math.prod(x.shape)
        places = self.pick(np.arange(1, size + 1).reshape(x.shape), *indices).ravel()

        def add(own: Array) -> Any:
            return np.bincount(places, own.ravel(), size + 1)[1:].reshape(x.shape)

        return (summed(dy, add, int(np.bincount(places).max())),)


@dataclass(frozen=True)
class Gather(_Picking):
    arguments = ("x", "indices")

    axis: int = 0

    def pick(self, x: Array, indices: Array) -> Any:
        return np.take_along_axis(x, indices, self.axis)


@dataclass(frozen=True)
class Index(_Picking):
    """x[i], index_select along the second axis, x[i, j], x[i, :, j], or "take" along an axis."""

    arguments = ("x", "indices")

    form: str = "rows"
    axis: int = 0

    def pick(self, x: Array, indices: Array) -> Any:
        if self.form == "take":
            return x.take(indices, self.axis)
        (i, j), whole = indices, slice(None)
        forms = {"rows": (i,), "select": (whole, i), "pairs": (i, j), "apart": (i, whole, j)}
        return x[forms[self.form]]


@dataclass(frozen=True)
class Unfold(_Picking):
    """From [N, C, H, W] to each window's elements, [N, C area, windows]."""

    kernel: Pair = 1
    stride: Pair = 1
    padding: Pair = 0
    dilation: Pair = 1

    def pick(self, x: Array) -> Any:
        columns = self.windows(x.shape).unfold(x).transpose(2, 0, 1, 3, 4)
        return columns.reshape(len(x), -1, math.prod(columns.shape[3:]))

    def windows(self, shape: tuple[int, ...]) -> Windows:
        settings = self.kernel, self.stride, self.padding, self.padding, self.dilation
        return Windows(*(Axis(*x) for x in zip(shape[2:], *map(pair, settings), strict=True)))


@dataclass(frozen=True)
class SlidingWindow(_Picking):
    """`Tensor.unfold`: windows along one axis, with their elements on a new last one."""

    axis: int = 0
    window: int = 1
    step: int = 1

    def pick(self, x: Array) -> Any:
        windows = np.lib.stride_tricks.sliding_window_view(x, self.window, self.axis)
        return windows.take(range(0, windows.shape[self.axis], self.step), self.axis)


@dataclass(frozen=True)
class Scatter(Operator):
    """y is x, with each element of `source` put at, or added to, its index along the axis."""

    arguments = ("x", "source", "indices")

    axis: int = 0
    accumulate: bool = False

    def forward(self, x: Tensor, source: Tensor, indices: Array) -> Tensor:
        return self._kept(x, indices) + Gather(self.axis).backward(source, x, indices)[0]

    def backward(self, dy: Tensor, x: Tensor, source: Tensor, indices: Array) -> Any:
        return self._kept(dy, indices), Gather(self.axis).forward(dy, indices)

    def _kept(self, x: Tensor, indices: Array) -> Tensor:
        kept = np.ones(x.shape, bool)
        np.put_along_axis(kept, indices, self.accumulate, self.axis)
        return only(x, kept)


def _shape(case: Case) -> tuple[int, ...]:
    return case.batch, case.length, case.width


def _with_gradient(operator: type[Operator], case: Case, draw: Draw, **inputs: Array) -> Arrays:
    x = draw.values(*(case.image if "height" in case else _shape(case)))
    y = operator.for_case(case).forward(np.zeros(x.shape), *inputs.values())
    return {"x": x, **inputs, "dy": draw.plain(*y.shape)}


def _along_axis(case: Case, draw: Draw) -> Array:
    """Unless they are accumulated, a scatter's indices do not repeat."""
    shape = list(_shape(case))
    if not case.get("accumulate", True):
        count = min(case.count, shape[case.axis])
        return draw.random.random_sample(shape).argsort(case.axis).take(range(count), case.axis)
    length, shape[case.axis] = shape[case.axis], case.count
    return draw.labels(length, *shape)


def _of_scatter(case: Case, draw: Draw) -> Arrays:
    indices = _along_axis(case, draw)
    return _with_gradient(Scatter, case, draw, source=draw.plain(*indices.shape), indices=indices)


def _of_index(case: Case, draw: Draw) -> Arrays:
    first = case.length if case.form == "select" else case.batch
    lengths = np.array([[first], [case.width if case.form == "apart" else case.length]])
    indices = draw.labels(2**16, 2, case.count) % lengths - lengths * case.negative
    return _with_gradient(Index, case, draw, indices=indices)


_OPTIONS = {"dtype": DTYPES, "gradients": ("all", "none")}
_SIZES = {"batch": BATCH, "length": (1, 2, 3, 7, 17), "width": CHANNELS}

_indexed = partial(
    OperatorSpec, sizes=_SIZES | {"count": (1, 2, 5, 35)}, kinds=(*FINITE[:5], "nan")
)

GATHER = _indexed(
    name="gather",
    equations=Gather,
    options=_OPTIONS | {"axis": (0, 1, -1)},
    inputs=lambda case, draw: _with_gradient(Gather, case, draw, indices=_along_axis(case, draw)),
)
SCATTER = _indexed(
    name="scatter",
    equations=Scatter,
    options=_OPTIONS
    | {"axis": (0, 1, -1)}
    | {"accumulate": BOOLEAN, "gradients": ("all", "none", "x", "source")},
    inputs=_of_scatter,
    differentiable=("x", "source"),
)
INDEX = _indexed(
    name="index",
    equations=Index,
    options=_OPTIONS | {"form": ("rows", "select", "pairs", "apart"), "negative": BOOLEAN},
    inputs=_of_index,
    valid=lambda case: case.form != "select" or not case.negative,
)
SLIDING_WINDOW = _indexed(
    name="sliding_window",
    equations=SlidingWindow,
    options=_OPTIONS | {"axis": (0, 1, 2), "window": (1, 2, 3), "step": (1, 2, 4)},
    sizes=_SIZES,
    inputs=partial(_with_gradient, SlidingWindow),
    valid=lambda case: case.window <= _shape(case)[case.axis],
)
UNFOLD = _indexed(
    name="unfold",
    equations=Unfold,
    options=_OPTIONS
    | {
        "kernel": ((1, 1), (2, 2), (3, 2)),
        "stride": ((1, 1), (2, 2), (1, 3)),
        "padding": ((0, 0), (1, 1), (2, 0)),
        "dilation": ((1, 1), (1, 2)),
    },
    sizes=IMAGE | {"channels": CHANNELS[:5]},
    inputs=partial(_with_gradient, Unfold),
    valid=lambda case: all(x.room >= 0 for x in Unfold.for_case(case).windows(case.image).axes),
)
