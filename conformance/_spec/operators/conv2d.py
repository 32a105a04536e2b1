"""y[n, o, i, j] = bias[o] + sum of weight[o, c, p, q] x[n, c, stride i + dilation p - padding, ...]

over p, q and the channels c of o's group.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from conformance._core.contract import Array, Arrays, Layer, Setup
from conformance._spec.call import Call, TensorCheck
from conformance._spec.causes.fit import Guess, Hypothesis
from conformance._spec.causes.windows import window_causes
from conformance._spec.operator import Operator
from conformance._spec.operator_spec import (
    BATCH,
    BOOLEAN,
    DTYPES,
    LAYOUTS,
    LENGTH,
    Case,
    Draw,
    OperatorSpec,
    Results,
    results_of,
)
from conformance._spec.precision import PRECISIONS, Precision
from conformance._spec.products import SumOfProducts
from conformance._spec.rounded import Rounded, Tensor, products, with_bias
from conformance._spec.windows import OUTSIDE, Axis, Pair, Windows, pair
from conformance._spec.winograd import winograd_allowance


@dataclass(frozen=True)
class Conv(SumOfProducts):
    """Each group is one matrix product: [outputs, inputs area] by [inputs area, N H' W']."""

    stride: Pair = 1
    padding: Pair | str = 0
    dilation: Pair = 1
    groups: int = 1

    @classmethod
    def for_layer(cls, layer: Layer, setup: Setup, training: bool) -> Operator:
        return cls(layer.stride, layer.padding, **layer.options)

    def forward(self, x: Tensor, weight: Tensor, bias: Tensor = None) -> Tensor:
        windows, terms = self.windows(x.shape, weight.shape), math.prod(weight.shape[1:])

        def apply(x: Array, weight: Array) -> Any:
            y = self._filters(weight) @ self._columns(windows, x)
            return y.reshape(len(weight), len(x), *windows.shape).swapaxes(0, 1)

        y = products(apply, x, weight, terms)
        return with_bias(y, None if bias is None else bias[:, None, None], terms)

    def backward(self, dy: Tensor, x: Tensor, weight: Tensor, bias: Tensor = None) -> Any:
        gradients = self.input_gradient(dy, x, weight), self.weight_gradient(dy, x, weight)
        return gradients if bias is None else (*gradients, dy.sum((0, 2, 3)))

    def gradient(self, index: int, *arguments: Any) -> Tensor:
        if index == 2:
            return arguments[0].sum((0, 2, 3))
        return (self.input_gradient, self.weight_gradient)[index](*arguments[:3])

    def input_gradient(self, dy: Tensor, x: Tensor, weight: Tensor) -> Tensor:
        windows = self.windows(x.shape, weight.shape)

        def apply(dy: Array, weight: Array) -> Any:
            return windows.fold(self._shares(dy, weight))

        return products(apply, dy, weight, weight.shape[0] * windows.area // self.groups)

    def weight_gradient(self, dy: Tensor, x: Tensor, weight: Tensor) -> Tensor:
        windows = self.windows(x.shape, weight.shape)

        def apply(dy: Array, x: Array) -> Any:
            return (self._rows(dy) @ self._columns(windows, x).swapaxes(1, 2)).reshape(weight.shape)

        return products(apply, dy, x, x.shape[0] * math.prod(windows.shape))

    def windows(self, of_input: Sequence[int], of_weight: Sequence[int]) -> Windows:
        axes = []
        for i, (length, kernel) in enumerate(zip(of_input[-2:], of_weight[-2:], strict=True)):
            stride, dilation, padding = pair(self.stride)[i], pair(self.dilation)[i], self.padding
            total = dilation * (kernel - 1) if isinstance(padding, str) else 2 * pair(padding)[i]
            axes.append(Axis(length, kernel, stride, total // 2, total - total // 2, dilation))
        return Windows(*axes)

    def _filters(self, weight: Array) -> Any:
        return weight.reshape(self.groups, len(weight) // self.groups, -1)

    def _columns(self, windows: Windows, x: Array) -> Any:
        return windows.unfold(x).reshape(self.groups, -1, len(x) * math.prod(windows.shape))

    def _rows(self, dy: Array) -> Any:
        return dy.swapaxes(0, 1).reshape(self.groups, -1, dy[:, 0].size)

    def _shares(self, dy: Array, weight: Array) -> Any:
        """The gradient of each window's elements."""
        shares = self._filters(weight).swapaxes(1, 2) @ self._rows(dy)
        return shares.reshape(-1, weight[0, 0].size, len(dy), *dy.shape[2:])

    def _of_input_sum(self, precision: Precision, dy: Array, x: Array, weight: Array) -> Any:
        """A kernel may add up an input's windows in any order."""
        if (windows := self.windows(x.shape, weight.shape)).area == 1:
            return 0.0
        total, count = windows.fold(np.abs(self._shares(dy, weight))), windows.area
        return math.sqrt(count) * precision.short * total + count * precision.least_gradient

    def may_use_winograd(self, device: str, of_weight: Sequence[int]) -> bool:
        """On a CPU, every convolution is held to a direct one's tolerance."""
        plain = pair(self.stride) == pair(self.dilation) == (1, 1) and max(self._pads) <= 2
        return plain and tuple(of_weight[2:]) == (3, 3) and device != "cpu"

    def winograd_bound(self, precision: Precision, result: str, tensors: Arrays) -> Any:
        """What that algorithm adds to the tolerance of "y", "dx" or "dweight"."""
        names = {"y": ("x", "weight"), "dx": ("dy", "weight"), "dweight": ("dy", "x")}[result]
        first, second = (np.split(tensors[x], self.groups, int(x != "weight")) for x in names)
        groups = zip(first, second, strict=True)
        each = [winograd_allowance(precision, result, *own, self._pads) for own in groups]
        return np.concatenate(each, axis=int(result != "dweight"))

    @property
    def _pads(self) -> tuple[int, ...]:
        return pair(1 if isinstance(self.padding, str) else self.padding)

    def causes(self, check: TensorCheck, call: Call) -> Iterator[Hypothesis]:
        name, weight = list(call.arguments.items())[1 + (call.method == "backward")]
        for text, kernel in (
            ("the kernel is flipped (a true convolution)", weight[..., ::-1, ::-1]),
            ("the kernel has height and width swapped", weight.swapaxes(2, 3)),
            ("the kernel has input and output channels swapped", weight.swapaxes(0, 1)),
        ):
            yield Guess(text, call.given({name: kernel}))
        yield from window_causes(call, 0.0)


def _axes(case: Case) -> Sequence[Axis]:
    conv: Conv = Conv.for_case(case)
    return conv.windows((case.height, case.width), case.kernel).axes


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


def _expect(case: Case, **inputs: Rounded) -> Results:
    """These tensors are too small for their errors to tell which algorithm ran."""
    conv = Conv.for_case(case)
    results: dict[str, Any] = results_of(conv, **inputs)
    if conv.may_use_winograd(case.device, inputs["weight"].shape):
        for name in ("y", "dx", "dweight"):
            values = {key: x.value for key, x in inputs.items()}
            more = conv.winograd_bound(PRECISIONS[case.dtype], name, values)
            # An input that is not finite reaches its whole tile.
            results[name] = results[name].widened(np.where(np.isnan(more), np.inf, more))
    return results


CONV2D = OperatorSpec(
    name="conv2d",
    equations=Conv,
    layer_kind="conv",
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
