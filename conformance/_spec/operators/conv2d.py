"""y[n, o, i, j] = bias[o] + sum of weight[o, c, p, q] x[n, c, stride i + dilation p - padding, ...]

over p, q and the channels c of o's group.
"""

from typing import Any

import numpy as np

from conformance._spec.rounded import Rounded, products, with_bias
from conformance._spec.search_space import (
    BATCH,
    BOOLEAN,
    DTYPES,
    LAYOUTS,
    LENGTH,
    Case,
    Results,
    SearchSpace,
)
from conformance._spec.values import Draw
from conformance._spec.windows import OUTSIDE, Axis, Windows


def _axes(case: Case) -> list[Axis]:
    axes = []
    for i, length in enumerate((case.height, case.width)):
        kernel, dilation = case.kernel[i], case.dilation[i]
        total = dilation * (kernel - 1) if case.padding == "same" else 2 * case.padding[i]
        axes.append(Axis(length, kernel, case.stride[i], total // 2, total - total // 2, dilation))
    return axes


def _valid(case: Case) -> bool:
    return (
        all(axis.room >= 0 for axis in _axes(case))
        and (case.padding != "same" or case.stride == (1, 1))
        and (case.gradients != "bias" or case.bias)
        and case.groups * max(case.group_inputs, case.group_outputs) <= 72
        and case.batch * case.height * case.width * case.groups * case.group_inputs <= 2**14
    )


def _facts(case: Case) -> dict[str, Any]:
    return {
        "strided": case.stride != (1, 1),
        "dilated": any(k > 1 and d > 1 for k, d in zip(case.kernel, case.dilation, strict=True)),
        "padded": any(axis.after for axis in _axes(case)),
        "evenly_padded": len({pad for x in _axes(case) for pad in (x.before, x.after)}) == 1,
        "columns_miss_input": bool((_axes(case)[1].table == OUTSIDE).all()),
        "depthwise": case.group_inputs == 1 < case.groups,
    }


def _inputs(case: Case, draw: Draw) -> dict[str, Any]:
    outputs = case.groups * case.group_outputs
    return {
        "x": draw.values(case.batch, case.groups * case.group_inputs, case.height, case.width),
        "weight": draw.plain(outputs, case.group_inputs, *case.kernel),
        "dy": draw.plain(case.batch, outputs, *(axis.count for axis in _axes(case))),
    } | ({"bias": draw.plain(outputs)} if case.bias else {})


class Convolution:
    """Each group is one matrix product: [outputs, inputs area] by [inputs area, N H' W']."""

    def __init__(self, windows: Windows, groups: int, x: Rounded, weight: Rounded) -> None:
        self._windows, self._groups, self._x, self._weight = windows, groups, x, weight
        self._places = (x.shape[0], *windows.shape)

    def forward(self) -> Rounded:
        def apply(x: Any, weight: Any) -> Any:
            y = self._filters(weight) @ self._columns(x)
            return y.reshape(-1, *self._places).swapaxes(0, 1)

        return products(apply, self._x, self._weight, self._weight.value[0].size)

    def input_gradient(self, dy: Rounded) -> Rounded:
        def apply(dy: Any, weight: Any) -> Any:
            columns = self._filters(weight).swapaxes(1, 2) @ self._rows(dy)
            windows = columns.reshape(-1, self._windows.area, *self._places)
            return self._windows.fold(windows.transpose(2, 0, 3, 4, 1))

        return products(apply, dy, self._weight, self._weight.value[:, 0].size // self._groups)

    def weight_gradient(self, dy: Rounded) -> Rounded:
        def apply(dy: Any, x: Any) -> Any:
            return (self._rows(dy) @ self._columns(x).swapaxes(1, 2)).reshape(self._weight.shape)

        return products(apply, dy, self._x, dy.value[:, 0].size)

    def _filters(self, weight: Any) -> Any:
        return weight.reshape(self._groups, len(weight) // self._groups, -1)

    def _columns(self, x: Any) -> Any:
        windows = self._windows.unfold(x).transpose(1, 4, 0, 2, 3)
        return windows.reshape(self._groups, -1, np.prod(self._places))

    def _rows(self, dy: Any) -> Any:
        return dy.swapaxes(0, 1).reshape(self._groups, -1, np.prod(self._places))


def _expect(
    case: Case, x: Rounded, weight: Rounded, dy: Rounded, bias: Rounded | None = None
) -> Results:
    convolution = Convolution(Windows.sliding(*_axes(case)), case.groups, x, weight)
    y = convolution.forward()
    return {
        "y": with_bias(y, bias and bias[:, None, None], weight.value[0].size),
        "dx": convolution.input_gradient(dy),
        "dweight": convolution.weight_gradient(dy),
        "dbias": dy.sum((0, 2, 3)),
    }


CONV2D = SearchSpace(
    name="conv2d",
    options={
        "dtype": DTYPES,
        "layout": LAYOUTS,
        "kernel": ((1, 1), (2, 2), (3, 3), (1, 3), (5, 2)),
        "stride": ((1, 1), (2, 2), (1, 3)),
        "padding": ((0, 0), (1, 1), (0, 2), (3, 1), "same"),
        "dilation": ((1, 1), (2, 2), (3, 1)),
        "groups": (1, 2, 3, 16),
        "bias": BOOLEAN,
        "gradients": ("all", "none", "x", "weight", "bias"),
    },
    sizes={
        "batch": (*BATCH, 16),
        "group_inputs": (1, 2, 3, 4, 8, 17),
        "group_outputs": (1, 2, 3, 4, 8, 17),
        "height": LENGTH,
        "width": LENGTH,
    },
    inputs=_inputs,
    expect=_expect,
    differentiable=("x", "weight", "bias"),
    valid=_valid,
    facts=_facts,
)
