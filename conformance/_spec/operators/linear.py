"""y = x weight^T + bias, over the last axis of x. `addmm` keeps its weight the other way."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from conformance._core.contract import Arrays, Layer, Setup
from conformance._spec.call import Call, TensorCheck
from conformance._spec.causes.fit import Guess, Hypothesis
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
from conformance._spec.rounded import Tensor, matmul, transposed, with_bias


@dataclass(frozen=True)
class Linear(SumOfProducts):
    output_axis = -1

    flatten: bool = False
    """All axes but the first count as the last."""

    @classmethod
    def for_layer(cls, layer: Layer, setup: Setup, training: bool) -> Operator:
        return cls(**{"flatten": True, **layer.options})

    def forward(self, x: Tensor, weight: Tensor, bias: Tensor = None) -> Tensor:
        terms = weight.shape[1]
        y = with_bias(matmul(x.reshape(-1, terms), transposed(weight)), bias, terms)
        return y if self.flatten else y.reshape(*x.shape[:-1], -1)

    def backward(self, dy: Tensor, x: Tensor, weight: Tensor, bias: Tensor = None) -> Any:
        return tuple(self.gradient(i, dy, x, weight) for i in range(2 if bias is None else 3))

    def gradient(self, index: int, *arguments: Any) -> Tensor:
        dy, x, weight = arguments[:3]
        outputs, inputs = weight.shape
        drows = dy.reshape(-1, outputs)
        if index == 0:
            return matmul(drows, weight).reshape(x.shape)
        return matmul(transposed(drows), x.reshape(-1, inputs)) if index == 1 else drows.sum(0)

    def causes(self, check: TensorCheck, call: Call) -> Iterator[Hypothesis]:
        name, weight = list(call.arguments.items())[1 + (call.method == "backward")]
        yield Guess("the weight is transposed", call.given({name: weight.T}))

    def standalone(self, inputs: Arrays) -> Arrays:
        return inputs | {"x": inputs["x"].reshape(len(inputs["x"]), -1)} if self.flatten else inputs


class AddMM(Linear):
    """GPT-2's `Conv1D`."""

    weight_axes = (1, 0)

    def forward(self, x: Tensor, weight: Tensor, bias: Tensor = None) -> Tensor:
        return super().forward(x, transposed(weight), bias)

    def gradient(self, index: int, *arguments: Any) -> Tensor:
        dy, x, weight = arguments[:3]
        result = super().gradient(index, dy, x, transposed(weight))
        return transposed(result) if index == 1 else result


def _inputs(case: Case, draw: Draw, order: int = 1) -> dict[str, Any]:
    rows = (case.batch, case.length)[: case.rank - 1]
    return {
        "x": draw.values(*rows, case.inputs),
        "weight": draw.plain(*(case.outputs, case.inputs)[::order]),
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


ADDMM = replace(
    LINEAR,
    name="addmm",
    equations=AddMM,
    options={**LINEAR.options, "rank": (2, 3), "bias": (True,)},
    inputs=partial(_inputs, order=-1),
)
