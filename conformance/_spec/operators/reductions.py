"""Reductions over some axes of [N, C, H, W], and the running sum along one."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial

import numpy as np

from conformance._core.contract import Arrays
from conformance._spec.call import Call, TensorCheck
from conformance._spec.causes.fit import Guess, Hypothesis
from conformance._spec.operator import Operator
from conformance._spec.operator_spec import BOOLEAN, DTYPES, FINITE, Case, Draw, OperatorSpec
from conformance._spec.rounded import (
    Rounded,
    Tensor,
    constant,
    moved,
    summed,
    undefined,
    value_of,
    widened,
)


@dataclass(frozen=True)
class Reduction(Operator):
    function: str = "sum"
    axes: tuple[int, ...] = (1,)
    keep: bool = False
    unbiased: bool = False

    def forward(self, x: Tensor) -> Tensor:
        y = self._value_and_slope(x)[0]
        return y if self.keep else moved(y, lambda own: own.squeeze(self.axes))

    def backward(self, dy: Tensor, x: Tensor) -> tuple[Tensor]:
        y, slope = self._value_and_slope(x)
        return (dy.reshape(y.shape) * slope,)

    def _value_and_slope(self, x: Tensor) -> tuple[Tensor, Tensor]:
        count, largest = self.count(x.shape), value_of(x).max(self.axes, keepdims=True)
        if self.function in ("sum", "mean"):
            share = constant(np.full(x.shape, 1 / count if self.function == "mean" else 1), x)
            return self._sum(x * share), share
        if self.function == "max":
            # Tied elements may share the gradient in any way.
            top = value_of(x) == largest
            return constant(largest, x), undefined(constant(top, x), top & (self._sum(top) > 1))
        if self.function == "logsumexp":
            y = np.log(self._sum(np.exp(x - largest))) + largest
            # As in softmax, the shift may be differentiated too: the largest gets 1 - the total.
            share = np.exp(x - y)
            rest = self._sum(share).error if isinstance(share, Rounded) else 0
            return y, widened(share, np.where(value_of(x) == largest, rest, 0))
        if self.function == "norm":
            return (y := self._sum(x**2) ** 0.5), x / y
        centred, divisor = x - x.mean(self.axes, keepdims=True), count - self.unbiased
        variance = self._sum(centred**2) / divisor
        if self.function == "var":
            return variance, 2 * centred / divisor
        return (y := variance**0.5), centred / divisor / y

    def count(self, shape: tuple[int, ...]) -> int:
        return math.prod(shape[axis] for axis in self.axes)

    def _sum(self, x: Tensor) -> Tensor:
        return x.sum(self.axes, keepdims=True)

    def causes(self, check: TensorCheck, call: Call) -> Iterator[Hypothesis]:
        text = f"the variance divides by n{' - 1' * (not self.unbiased)}"
        yield Guess(text, call.changed(unbiased=not self.unbiased))


@dataclass(frozen=True)
class CumSum(Operator):
    axis: int = 1

    def forward(self, x: Tensor) -> Tensor:
        return summed(x, lambda own: own.cumsum(self.axis), x.shape[self.axis])

    def backward(self, dy: Tensor, x: Tensor) -> tuple[Tensor]:
        flip = partial(np.flip, axis=self.axis)
        return (moved(self.forward(moved(dy, flip)), flip),)


def _inputs(case: Case, draw: Draw) -> Arrays:
    y = Reduction("sum", case.axes, case.keep).forward(np.zeros(case.image))
    return {"x": draw.values(*case.image), "dy": draw.plain(*y.shape)}


def _count(case: Case) -> int:
    return Reduction(axes=case.axes).count(case.image)


REDUCTION = OperatorSpec(
    name="reduction",
    equations=Reduction,
    options={
        "dtype": DTYPES,
        "function": ("sum", "mean", "max", "var", "std", "logsumexp", "norm"),
        "axes": ((1,), (-1,), (0, 2), (0, 1, 2, 3)),
        "keep": BOOLEAN,
        "unbiased": BOOLEAN,
        "gradients": ("all", "none"),
    },
    inputs=_inputs,
    valid=lambda case: not case.unbiased or (case.function in ("var", "std") and _count(case) > 1),
    facts=lambda case: {"count": _count(case)},
    kinds=FINITE,
)
CUMSUM = OperatorSpec(
    name="cumsum",
    equations=CumSum,
    options={"dtype": DTYPES, "axis": (1, 0, -1), "gradients": ("all", "none")},
    kinds=FINITE,
)
