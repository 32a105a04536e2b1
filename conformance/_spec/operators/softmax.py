"""softmax(x) = exp(x) / sum(exp(x)) along an axis, and its logarithm.

A logit of -inf is masked: its probability is zero. With +inf, or all masked, any answer is right.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np

from conformance._spec.conventions import (
    COARSE_LOGARITHM,
    FLOORED_LOGITS,
    LOGARITHM_ERROR,
    LOGIT_FLOOR,
)
from conformance._spec.operator import Operator
from conformance._spec.operator_spec import DTYPES, LAYOUTS, Case, Draw, OperatorSpec
from conformance._spec.rounded import Rounded, Tensor, undefined, value_of, widened


@dataclass(frozen=True)
class LogSoftmax(Operator):
    axis: int = 1

    def forward(self, x: Tensor) -> Tensor:
        largest = value_of(x).max(self.axis, keepdims=True)
        shifted = x - largest
        if FLOORED_LOGITS in self.conventions:
            shifted = np.maximum(shifted, -LOGIT_FLOOR)
        total = np.log(np.exp(shifted).sum(self.axis, keepdims=True))
        total = widened(total, LOGARITHM_ERROR * (COARSE_LOGARITHM in self.conventions))
        return undefined(shifted - total, np.isinf(largest))

    def backward(self, dy: Tensor, x: Tensor) -> tuple[Tensor]:
        total = dy.sum(self.axis, keepdims=True)
        return (self._through_largest(dy - np.exp(self.forward(x)) * total, x, total),)

    def _through_largest(self, dx: Tensor, x: Tensor, total: Tensor) -> Tensor:
        """A kernel may differentiate the shift too: add `total` to the largest, and take it off."""
        if not isinstance(dx, Rounded):
            return dx
        largest = x.value == x.value.max(self.axis, keepdims=True)
        return dx.widened(np.where(largest, 2 * total.error, 0))


class Softmax(LogSoftmax):
    def forward(self, x: Tensor) -> Tensor:
        return np.exp(super().forward(x))

    def backward(self, dy: Tensor, x: Tensor) -> tuple[Tensor]:
        y = self.forward(x)
        total = (dy * y).sum(self.axis, keepdims=True)
        return (self._through_largest(y * (dy - total), x, total),)


def _inputs(case: Case, draw: Draw) -> dict[str, Any]:
    shape = case.image[: case.rank]
    return {"x": draw.values(*shape), "dy": draw.plain(*shape)}


SOFTMAX, LOG_SOFTMAX = (
    OperatorSpec(
        name=name,
        equations=equations,
        options={
            "dtype": DTYPES,
            "layout": LAYOUTS,
            "rank": (2, 4),
            "axis": (1, 0, -1),
            "gradients": ("all", "none"),
        },
        inputs=_inputs,
        valid=lambda case: case.rank == 4 or case.layout == "nchw",
        facts=lambda case: {"length": case.image[: case.rank][case.axis]},
        conventions=(FLOORED_LOGITS, COARSE_LOGARITHM),
        exact_infinities=True,
    )
    for name, equations in (("softmax", Softmax), ("log_softmax", LogSoftmax))
)
