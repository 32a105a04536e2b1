"""A convolution's input gradient, as a layer. Its weight is [in, out / groups, ...]."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from conformance._core.contract import Arrays
from conformance._spec.operator import Operator
from conformance._spec.operator_spec import (
    BATCH,
    BOOLEAN,
    CHANNELS,
    DTYPES,
    FINITE,
    LAYOUTS,
    LENGTH,
    Case,
    Draw,
    OperatorSpec,
)
from conformance._spec.operators.conv2d import Conv
from conformance._spec.rounded import Tensor, with_bias
from conformance._spec.windows import Pair, pair


@dataclass(frozen=True)
class ConvTranspose(Operator):
    arguments = ("x", "weight", "bias")

    stride: Pair = 1
    padding: Pair = 0
    output_padding: Pair = 0
    dilation: Pair = 1
    groups: int = 1

    def forward(self, x: Tensor, weight: Tensor, bias: Tensor = None) -> Tensor:
        y = self._conv.input_gradient(x, np.empty(self.output(x.shape, weight.shape)), weight)
        terms = math.prod(weight.shape) // weight.shape[1]
        return with_bias(y, None if bias is None else bias[:, None, None], terms)

    def backward(self, dy: Tensor, x: Tensor, weight: Tensor, bias: Tensor = None) -> Any:
        gradients = self._conv.forward(dy, weight), self._conv.weight_gradient(x, dy, weight)
        return gradients if bias is None else (*gradients, dy.sum((0, 2, 3)))

    def output(self, of_input: tuple[int, ...], of_weight: tuple[int, ...]) -> tuple[int, ...]:
        settings = map(pair, (self.stride, self.padding, self.dilation, self.output_padding))
        axes = zip(of_input[2:], of_weight[2:], *settings, strict=True)
        plane = ((n - 1) * s - 2 * p + d * (k - 1) + 1 + more for n, k, s, p, d, more in axes)
        return of_input[0], of_weight[1] * self.groups, *plane

    @property
    def _conv(self) -> Conv:
        return Conv(self.stride, self.padding, self.dilation, self.groups)


def _shapes(case: Case) -> tuple[tuple[int, ...], ...]:
    x = case.batch, case.channels * case.groups, case.height, case.width
    weight = x[1], case.outputs, *case.kernel
    return x, weight, ConvTranspose.for_case(case).output(x, weight)


def _inputs(case: Case, draw: Draw) -> Arrays:
    x, weight, y = _shapes(case)
    inputs = {"x": draw.values(*x), "weight": draw.plain(*weight), "dy": draw.plain(*y)}
    return inputs | ({"bias": draw.plain(y[1])} if case.bias else {})


CONV_TRANSPOSE = OperatorSpec(
    name="conv_transpose2d",
    equations=ConvTranspose,
    options={
        "dtype": DTYPES,
        "layout": LAYOUTS,
        "kernel": ((1, 1), (2, 2), (3, 3), (4, 1)),
        "stride": ((1, 1), (2, 2), (3, 1)),
        "padding": ((0, 0), (1, 1), (0, 1)),
        "output_padding": ((0, 0), (1, 0)),
        "dilation": ((1, 1), (2, 1)),
        "groups": (1, 2),
        "bias": BOOLEAN,
        "gradients": ("all", "none", "x", "weight"),
    },
    sizes={"batch": BATCH[:3], "channels": CHANNELS[:7], "outputs": CHANNELS[:7]}
    | dict.fromkeys(("height", "width"), LENGTH[:8]),
    inputs=_inputs,
    differentiable=("x", "weight", "bias"),
    valid=lambda case: min(_shapes(case)[2]) > 0 and case.output_padding < (case.stride[0], 0),
    kinds=FINITE,
)
