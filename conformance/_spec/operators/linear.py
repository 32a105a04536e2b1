"""y = x weight^T + bias, over the last axis of x."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from conformance._core.contract import Arrays, Layer, Setup
from conformance._spec.operator import Operator
from conformance._spec.operator_spec import (
    BATCH,
    BOOLEAN,
    CHANNELS,
    DTYPES,
    Case,
    Draw,
    OperatorSpec,
)
from conformance._spec.products import SumOfProducts
from conformance._spec.rounded import Tensor, products, with_bias


@dataclass(frozen=True)
class Linear(SumOfProducts):
    flatten: bool = False
    """All axes but the first count as the last."""

    @classmethod
    def for_layer(cls, layer: Layer, setup: Setup, training: bool) -> Operator:
        return cls(**{"flatten": True, **layer.options})

    def forward(self, x: Tensor, weight: Tensor, bias: Tensor = None) -> Tensor:
        terms = weight.shape[1]
        x = x.reshape(-1, terms) if self.flatten else x
        return with_bias(products(lambda a, b: a @ b.T, x, weight, terms), bias, terms)

    def backward(self, dy: Tensor, x: Tensor, weight: Tensor, bias: Tensor = None) -> Any:
        outputs, inputs = weight.shape
        rows, drows = x.reshape(-1, inputs), dy.reshape(-1, outputs)
        dx = products(np.matmul, dy, weight, outputs).reshape(x.shape)
        dweight = products(lambda a, b: a.T @ b, drows, rows, rows.shape[0])
        return (dx, dweight) if bias is None else (dx, dweight, drows.sum(0))

    def standalone(self, inputs: Arrays) -> Arrays:
        return inputs | {"x": inputs["x"].reshape(len(inputs["x"]), -1)} if self.flatten else inputs


def _inputs(case: Case, draw: Draw) -> dict[str, Any]:
    rows = (case.batch, case.length)[: case.rank - 1]
    return {
        "x": draw.values(*rows, case.inputs),
        "weight": draw.plain(case.outputs, case.inputs),
        "dy": draw.plain(*rows, case.outputs),
    } | ({"bias": draw.plain(case.outputs)} if case.bias else {})


LINEAR = OperatorSpec(
    name="linear",
    equations=Linear,
    options={
        "dtype": DTYPES,
        "rank": (2, 3, 1),
        "bias": BOOLEAN,
        "gradients": ("all", "none", "x", "weight", "bias"),
    },
    sizes={"batch": (*BATCH, 33), "length": BATCH, "inputs": (*CHANNELS, 515), "outputs": CHANNELS},
    inputs=_inputs,
    differentiable=("x", "weight", "bias"),
    valid=lambda case: case.bias or case.gradients != "bias",
)
