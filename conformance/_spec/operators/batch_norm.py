"""y = weight (x - mean) / sqrt(variance + eps) + bias.

In training the statistics are the batch's, and running = (1 - momentum) running + momentum batch,
with the variance over n - 1. In eval they are the running ones, which stay as they are.
"""

import math
from typing import Any

from conformance._spec.conventions import BIASED_RUNNING_VARIANCE
from conformance._spec.rounded import Rounded
from conformance._spec.search_space import (
    BOOLEAN,
    DTYPES,
    IMAGE,
    LAYOUTS,
    Case,
    Results,
    SearchSpace,
)
from conformance._spec.values import Draw, scalar

ONE_PASS_VARIANCE = "one_pass_variance"
"""The variance is mean(x^2) - mean(x)^2, and only as exact as that difference."""

EPS = scalar(1e-5)


def _count(case: Case) -> int:
    return int(math.prod(case.image[: case.rank]) // case.channels)


def _valid(case: Case) -> bool:
    return (
        (_count(case) > 1 or not case.training)
        and (case.affine or case.gradients not in ("weight", "bias"))
        and (case.rank == 4 or case.layout == "nchw")
        and (not case.float32_parameters or case.dtype in ("bfloat16", "float16"))
    )


def _inputs(case: Case, draw: Draw) -> dict[str, Any]:
    shape, size = case.image[: case.rank], case.channels
    vectors = {"running_mean": draw.plain(size), "running_var": draw.positive(size)}
    if case.affine:
        vectors |= {"weight": draw.plain(size), "bias": draw.plain(size)}
    if case.float32_parameters:
        vectors = {name: vector.astype("float32") for name, vector in vectors.items()}
    return {"x": draw.values(*shape), "dy": draw.plain(*shape), **vectors}


def batch_norm(
    case: Case,
    x: Rounded,
    dy: Rounded,
    running_mean: Rounded,
    running_var: Rounded,
    weight: Rounded | None = None,
    bias: Rounded | None = None,
) -> Results:
    """dx = weight / std (dy - mean(dy) - z mean(dy z)) in training, where z = (x - mean) / std."""
    others = (0, *range(2, len(x.shape)))
    along = (slice(None), *[None] * (len(x.shape) - 2))
    mean, variance = running_mean, running_var
    if case.training:
        mean = x.mean(others)
        variance = ((x - mean[along]) ** 2).mean(others)
        if ONE_PASS_VARIANCE in case.conventions:
            cancelling = (x**2).mean(others) - mean**2
            variance = variance.widened(cancelling.error)
        count = x.value.size // x.shape[1]
        unbias = 1 if BIASED_RUNNING_VARIANCE in case.conventions else count / (count - 1)
        running_mean = (1 - case.momentum) * running_mean + case.momentum * mean
        running_var = (1 - case.momentum) * running_var + case.momentum * unbias * variance
    std = (variance + case.eps)[along] ** 0.5
    z = (x - mean[along]) / std
    dz = dy - dy.mean(others)[along] - z * (dy * z).mean(others)[along] if case.training else dy
    return {
        "y": z * weight[along] + bias[along] if weight and bias else z,
        "dx": dz * (weight[along] if weight else 1) / std,
        "dweight": (dy * z).sum(others),
        "dbias": dy.sum(others),
        "running_mean": running_mean,
        "running_var": running_var,
    }


BATCH_NORM = SearchSpace(
    name="batch_norm",
    options={
        "dtype": DTYPES,
        "layout": LAYOUTS,
        "training": (True, False),
        "affine": (True, False),
        "rank": (4, 2),
        "momentum": (0.125, 0.0, 1.0),
        "eps": (EPS, 2.0**-4, 2.0**-30),
        "float32_parameters": BOOLEAN,
        "gradients": ("all", "none", "x", "weight", "bias"),
    },
    sizes=IMAGE,
    inputs=_inputs,
    expect=batch_norm,
    differentiable=("x", "weight", "bias"),
    buffers=("running_mean", "running_var"),
    valid=_valid,
    facts=lambda case: {"count": _count(case), "area": _count(case) // case.batch},
    conventions=(BIASED_RUNNING_VARIANCE, ONE_PASS_VARIANCE),
)
