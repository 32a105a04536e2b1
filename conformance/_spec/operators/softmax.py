"""softmax(x) = exp(x) / sum(exp(x)) along an axis, and its logarithm.

A logit of -inf is masked: its probability is zero. With +inf, or all masked, any answer is right.
"""

from typing import Any

import numpy as np

from conformance._spec.conventions import (
    COARSE_LOGARITHM,
    FLOORED_LOGITS,
    LOGARITHM_ERROR,
    LOGIT_FLOOR,
)
from conformance._spec.rounded import Rounded
from conformance._spec.search_space import DTYPES, IMAGE, LAYOUTS, Case, Results, SearchSpace
from conformance._spec.values import Draw


def log_softmax(case: Case, x: Rounded, axis: int) -> Rounded:
    largest = x.value.max(axis, keepdims=True)
    shifted: Rounded = x - largest
    if FLOORED_LOGITS in case.conventions:
        shifted = Rounded(np.maximum(shifted.value, -LOGIT_FLOOR), shifted.error, x.precision)
    total = shifted.exp().sum(axis, keepdims=True).log()
    total = total.widened(LOGARITHM_ERROR * (COARSE_LOGARITHM in case.conventions))
    return (shifted - total).undefined(np.isinf(largest))


def through_largest(dx: Rounded, x: Rounded, total: Rounded, axis: int) -> Rounded:
    """Differentiating the shift too is right: it adds `total` to the largest, and takes it off."""
    return dx.widened(np.where(x.value == x.value.max(axis, keepdims=True), 2 * total.error, 0))


def _inputs(case: Case, draw: Draw) -> dict[str, Any]:
    shape = case.image[: case.rank]
    return {"x": draw.values(*shape), "dy": draw.plain(*shape)}


def _softmax(case: Case, x: Rounded, dy: Rounded) -> Results:
    y = log_softmax(case, x, case.axis).exp()
    total = (dy * y).sum(case.axis, keepdims=True)
    return {"y": y, "dx": through_largest(y * (dy - total), x, total, case.axis)}


def _log_softmax(case: Case, x: Rounded, dy: Rounded) -> Results:
    y = log_softmax(case, x, case.axis)
    total = dy.sum(case.axis, keepdims=True)
    return {"y": y, "dx": through_largest(dy - y.exp() * total, x, total, case.axis)}


SOFTMAX, LOG_SOFTMAX = (
    SearchSpace(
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
        conventions=(FLOORED_LOGITS, COARSE_LOGARITHM),
        exact_infinities=True,
    )
    for name, expect in (("softmax", _softmax), ("log_softmax", _log_softmax))
)
