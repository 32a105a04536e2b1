"""A seeded initialiser draws from its documented distribution, and the same seed repeats.

`source = "layer"` is a new layer's own default, under the name of the distribution that the
framework documents for it. Bounds are 6.5 standard deviations: one false alarm in 10^10 tests.
"""

import math
from collections.abc import Callable
from statistics import NormalDist
from typing import Any

import numpy as np

from conformance._core.expectation import QUANTILES, Expectation
from conformance._spec.operator_spec import DTYPES, Case, OperatorSpec, Results
from conformance._spec.precision import PRECISIONS

_DEVIATIONS = 6.5
_NORMAL = NormalDist()
_TAIL = _NORMAL.cdf(-2)
_ENDS = 1e-15

# The inverse distribution function of each family.
_FAMILIES: dict[str, Callable[[float], float]] = {
    "uniform": lambda p: 2 * p - 1,
    "normal": lambda p: _NORMAL.inv_cdf(min(max(p, _ENDS), 1 - _ENDS)),
    "truncated": lambda p: _NORMAL.inv_cdf(_TAIL + p * (1 - 2 * _TAIL)),
}


def _distribution(case: Case) -> tuple[str, float, float]:
    """Its family, centre and scale. A truncated normal is cut at two deviations."""
    area = 9 if case.layer == "conv" else 1
    fan_in, fan_out = case.inputs * area, case.outputs * area
    fan = fan_in if case.fan == "fan_in" else fan_out
    return {
        "uniform": ("uniform", 0.25, 0.5),
        "normal": ("normal", 0.25, 0.5),
        "truncated_normal": ("truncated", 0.25, 0.5),
        "kaiming_normal": ("normal", 0.0, math.sqrt(2 / fan)),
        "kaiming_uniform": ("uniform", 0.0, math.sqrt(6 / fan)),
        "xavier_normal": ("normal", 0.0, math.sqrt(2 / (fan_in + fan_out))),
        "xavier_uniform": ("uniform", 0.0, math.sqrt(6 / (fan_in + fan_out))),
        "fan_in_uniform": ("uniform", 0.0, math.sqrt(1 / fan_in)),
    }[case.distribution]


def _valid(case: Case) -> bool:
    if case.fan != "fan_in" and not case.distribution.startswith("kaiming"):
        return False
    return bool(case.distribution != "fan_in_uniform" or case.source == "layer")


def _expect(case: Case, seeds: Any) -> Results:
    """`weight` is drawn with the first seed. The other results are stacks of it and one more."""
    family, centre, scale = _distribution(case)
    count = case.inputs * case.outputs * (9 if case.layer == "conv" else 1)
    spread = _DEVIATIONS * np.sqrt(QUANTILES * (1 - QUANTILES) / count) + 30 / count
    low, high = (
        centre + scale * np.array([_FAMILIES[family](p) for p in np.clip(shifted, 0, 1)])
        for shifted in (QUANTILES - spread, QUANTILES + spread)
    )
    # A 16-bit type may be made from random numbers of no more bits than it has itself.
    rounding = 4 * PRECISIONS[case.dtype].operation * (scale + np.abs(high))
    deviation = scale * {"uniform": 3**-0.5, "normal": 1, "truncated": 0.879626}[family]
    leeway = _DEVIATIONS / math.sqrt(2 * count) + PRECISIONS[case.dtype].operation
    zero = np.zeros(())
    return {
        "weight quantiles": Expectation((low + high) / 2, (high - low) / 2 + rounding),
        "weight deviation": Expectation(np.array(deviation), np.array(deviation * leeway)),
        "same_seed changed": Expectation(zero, zero),
        "eager changed": Expectation(zero, zero),
        "other_seed changed": Expectation(zero + 1, zero + 0.05),
    }


INITIALISER = OperatorSpec(
    name="initialiser",
    options={
        "dtype": DTYPES,
        "distribution": (
            "uniform",
            "normal",
            "truncated_normal",
            "kaiming_normal",
            "kaiming_uniform",
            "xavier_normal",
            "xavier_uniform",
            "fan_in_uniform",
        ),
        "layer": ("linear", "conv"),
        "fan": ("fan_in", "fan_out"),
        "source": ("initialiser", "layer"),
    },
    sizes={"inputs": (64, 37, 128), "outputs": (256, 101)},
    inputs=lambda case, draw: {"seeds": draw.labels(2**30, 1) + np.array([1, 2])},
    expect=_expect,
    differentiable=(),
    valid=_valid,
    kinds=("normal",),
)
