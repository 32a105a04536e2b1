"""softmax(x) = exp(x) / sum(exp(x)) along an axis, and its logarithm.

A logit of -inf is masked: its probability is zero. With +inf, or all masked, any answer is right.
"""

from typing import Any

import numpy as np

from conformance._operators._rounded import Rounded
from conformance._operators._spec import DTYPES, IMAGE, LAYOUTS, Case, Operator, Results
from conformance._operators._values import Draw


def log_softmax(x: Rounded, axis: int) -> Rounded:
    largest = x.value.max(axis, keepdims=True)
    shifted = x - largest
    return (shifted - shifted.exp().sum(axis, keepdims=True).log()).undefined(np.isinf(largest))


def _inputs(case: Case, draw: Draw) -> dict[str, Any]:
    shape = case.image[: case.rank]
    return {"x": draw.values(*shape), "dy": draw.plain(*shape)}


def _softmax(case: Case, x: Rounded, dy: Rounded) -> Results:
    y = log_softmax(x, case.axis).exp()
    return {"y": y, "dx": y * (dy - (dy * y).sum(case.axis, keepdims=True))}


def _log_softmax(case: Case, x: Rounded, dy: Rounded) -> Results:
    y = log_softmax(x, case.axis)
    return {"y": y, "dx": dy - y.exp() * dy.sum(case.axis, keepdims=True)}


SOFTMAX, LOG_SOFTMAX = (
    Operator(
        name=name,
        options={
            "dtype": DTYPES,
            "layout": LAYOUTS,
            "rank": (2, 4),
            "axis": (1, 0, -1),
            "gradients": ("all", "none"),
        },
        sizes=IMAGE,
        inputs=_inputs,
        expect=expect,
        valid=lambda case: case.rank == 4 or case.layout == "nchw",
        facts=lambda case: {"length": case.image[: case.rank][case.axis]},
        exact_infinities=True,
    )
    for name, expect in (("softmax", _softmax), ("log_softmax", _log_softmax))
)
