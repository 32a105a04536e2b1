"""y = max(x, 0), and NaN stays NaN. At zero, any share of the gradient is right."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from conformance._core.contract import Array
from conformance._spec.call import Call, TensorCheck
from conformance._spec.causes.fit import Fit, Guess, Hypothesis
from conformance._spec.operator import Operator, passed_on
from conformance._spec.operator_spec import BOOLEAN, DTYPES, LAYOUTS, OperatorSpec
from conformance._spec.precision import Precision
from conformance._spec.rounded import Rounded, Tensor, constant, only


class ReLU(Operator):
    monotone = selects = True

    def forward(self, x: Array) -> Any:
        return np.maximum(x, 0)

    def backward(self, dy: Any, x: Array) -> tuple[Any]:
        return (dy * (x > 0),)

    def forward_bound(self, precision: Precision, *arguments: Any) -> Any:
        return 0.0

    def backward_bound(self, precision: Precision, *arguments: Any) -> tuple[Any, ...]:
        return passed_on(self, precision, *arguments)

    def open_choices(self, x: Array, tolerance: Any) -> Any:
        return np.abs(x) < tolerance

    def causes(self, check: TensorCheck, call: Call) -> Iterator[Hypothesis]:
        x = next(iter(call.arguments.values()))
        yield Guess("ReLU passes everything through", lambda: x)
        yield Fit("ReLU leaks, with slope {}", lambda a: a * x + (1 - a) * check.expected, 0.0)


def accepted_gradient(x: Rounded, dy: Rounded) -> Tensor:
    (slope,), half = ReLU().backward(1, x.value), only(dy, x.value == 0) / 2
    return (only(dy, slope) + half).widened(np.abs(half.value)).undefined(np.isnan(x.value))


RELU = OperatorSpec(
    name="relu",
    equations=ReLU,
    options={"dtype": DTYPES, "layout": LAYOUTS, "in_place": BOOLEAN, "gradients": ("all", "none")},
    expect=lambda _, x, dy: {
        "y": constant(ReLU().forward(x.value), x),
        "dx": accepted_gradient(x, dy),
    },
    exact_infinities=True,
)
