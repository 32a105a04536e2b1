"""y = x + other, with broadcasting. A gradient is summed over the axes that were repeated."""

from typing import Any

import numpy as np

from conformance._spec.operator import Operator, passed_on
from conformance._spec.operator_spec import DTYPES, LAYOUTS, Case, Draw, OperatorSpec
from conformance._spec.precision import Precision
from conformance._spec.rounded import Tensor, summed_to

# The axes along which `x` and `other` have length 1.
_REPEATED: dict[str, tuple[tuple[int, ...], tuple[int, ...]]] = {
    "none": ((), ()),
    "channels": ((), (0, 2, 3)),
    "batch": ((), (0,)),
    "scalar": ((), (0, 1, 2, 3)),
    "both": ((1, 2), (0, 3)),
}


class Add(Operator):
    arguments = ("x", "other")
    monotone = passes_on = True

    def forward(self, x: Tensor, other: Tensor) -> Tensor:
        return x + other

    def backward(self, dy: Tensor, x: Tensor, other: Tensor) -> tuple[Tensor, ...]:
        return summed_to(dy, x.shape), summed_to(dy, other.shape)

    def forward_bound(self, precision: Precision, *arguments: Any) -> Any:
        share = precision.few + 2 * precision.short * precision.autocast
        return share * self.forward(*map(np.abs, arguments)) + precision.least

    def backward_bound(self, precision: Precision, *arguments: Any) -> tuple[Any, ...]:
        return passed_on(self, precision, *arguments)


def _inputs(case: Case, draw: Draw) -> dict[str, Any]:
    x, other = (
        [1 if axis in axes else length for axis, length in enumerate(case.image)]
        for axes in _REPEATED[case.broadcast]
    )
    return {"x": draw.values(*x), "other": draw.plain(*other), "dy": draw.plain(*case.image)}


ADD = OperatorSpec(
    name="add",
    equations=Add,
    options={
        "dtype": DTYPES,
        "layout": LAYOUTS,
        "broadcast": tuple(_REPEATED),
        "gradients": ("all", "none", "x", "other"),
    },
    inputs=_inputs,
    differentiable=("x", "other"),
    exact_infinities=True,
)
