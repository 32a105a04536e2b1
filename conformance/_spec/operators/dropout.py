"""Each element is zero with probability p, or else divided by 1 - p. Its gradient goes with it."""

import math

import numpy as np

from conformance._core.expectation import Expectation
from conformance._spec.operator_spec import DTYPES, LAYOUTS, Case, OperatorSpec, Results, scalar
from conformance._spec.rounded import Rounded

FLOAT32_DROPOUT_SCALE = "float32_dropout_scale"
"""1 / (1 - p) is rounded to float32."""

_SIGMAS = 6.5


def _expect(case: Case, x: Rounded, dy: Rounded) -> Results:
    p = case.p * case.training
    if p in (0, 1):
        return {"y": x * (1 - p), "dx": dy * (1 - p)}
    results: Results = {}
    keep = 1 / scalar(1 / (1 - p)) if FLOAT32_DROPOUT_SCALE in case.conventions else 1 - p
    for name, kept in (("y", x / keep), ("dx", dy / keep)):
        either = (np.stack([0 * own, own], -1) for own in (kept.value, kept.error))
        results[f"{name} any"] = Expectation(*either)
    count = x.value.size
    # The second term covers the binomial's long tail where few are expected.
    results["y zeros"] = Expectation(p, _SIGMAS * math.sqrt(p * (1 - p) / count) + _SIGMAS / count)
    return results | ({} if case.gradients == "none" else {"y&dx masks": Expectation(0.0, 0.0)})


DROPOUT = OperatorSpec(
    name="dropout",
    options={
        "dtype": DTYPES,
        "layout": LAYOUTS,
        "p": (0.5, 0.125, 0.0, 1.0),
        "training": (True, False),
        "gradients": ("all", "none"),
    },
    expect=_expect,
    conventions=(FLOAT32_DROPOUT_SCALE,),
    # None of them has a zero.
    kinds=("ramp", "negative", "constant"),
    fixed={"batch": 5, "channels": 8, "height": 17, "width": 56},
)
