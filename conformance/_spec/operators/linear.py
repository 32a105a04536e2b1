"""y = x weight^T + bias, over the last axis of x."""

from typing import Any

import numpy as np

from conformance._spec.rounded import Rounded, products, with_bias
from conformance._spec.search_space import (
    BATCH,
    BOOLEAN,
    CHANNELS,
    DTYPES,
    Case,
    Results,
    SearchSpace,
)
from conformance._spec.values import Draw


def _inputs(case: Case, draw: Draw) -> dict[str, Any]:
    rows = (case.batch, case.length)[: case.rank - 1]
    return {
        "x": draw.values(*rows, case.inputs),
        "weight": draw.plain(case.outputs, case.inputs),
        "dy": draw.plain(*rows, case.outputs),
    } | ({"bias": draw.plain(case.outputs)} if case.bias else {})


def _expect(
    case: Case, x: Rounded, weight: Rounded, dy: Rounded, bias: Rounded | None = None
) -> Results:
    y = products(lambda a, b: a @ b.T, x, weight, case.inputs)
    rows, drows = (each.move(lambda a: a.reshape(-1, a.shape[-1])) for each in (x, dy))
    return {
        "y": with_bias(y, bias, case.inputs),
        "dx": products(np.matmul, dy, weight, case.outputs),
        "dweight": products(lambda a, b: a.T @ b, drows, rows, rows.shape[0]),
        "dbias": drows.sum(0),
    }


LINEAR = SearchSpace(
    name="linear",
    options={
        "dtype": DTYPES,
        "rank": (2, 3, 1),
        "bias": BOOLEAN,
        "gradients": ("all", "none", "x", "weight", "bias"),
    },
    sizes={"batch": (*BATCH, 33), "length": BATCH, "inputs": (*CHANNELS, 515), "outputs": CHANNELS},
    inputs=_inputs,
    expect=_expect,
    differentiable=("x", "weight", "bias"),
    valid=lambda case: case.bias or case.gradients != "bias",
)
