"""SiLU is x sigmoid(x). SwiGLU is SiLU of its gate x, times `other`."""

from collections.abc import Iterator
from functools import partial

import numpy as np

from conformance._core.contract import Arrays
from conformance._spec.call import Call, TensorCheck
from conformance._spec.causes.fit import Guess, Hypothesis
from conformance._spec.operator import Operator
from conformance._spec.operator_spec import DTYPES, FINITE, LAYOUTS, Case, Draw, OperatorSpec
from conformance._spec.operators.gelu import GELU
from conformance._spec.rounded import Tensor, smooth


class SiLU(Operator):
    def forward(self, x: Tensor) -> Tensor:
        return x * _sigmoid(x)

    def backward(self, dy: Tensor, x: Tensor) -> tuple[Tensor]:
        share = _sigmoid(x)
        return (dy * share * (1 + x * (1 - share)),)


class SwiGLU(Operator):
    arguments = ("x", "other")

    def forward(self, x: Tensor, other: Tensor) -> Tensor:
        return SiLU().forward(x) * other

    def backward(self, dy: Tensor, x: Tensor, other: Tensor) -> tuple[Tensor, Tensor]:
        return SiLU().backward(dy * other, x)[0], dy * SiLU().forward(x)

    def causes(self, check: TensorCheck, call: Call) -> Iterator[Hypothesis]:
        if call.method == "forward":
            x, other = call.arguments.values()
            text = "the gate and the up projection are swapped"
            yield Guess(text, lambda: self.forward(other, x))
            yield Guess("the gate is a sigmoid, not SiLU", lambda: _sigmoid(x) * other)
            for gelu in (GELU(), GELU("tanh")):
                yield Guess(
                    "the gate is GELU, not SiLU", partial(np.multiply, gelu.forward(x), other)
                )


def _sigmoid(x: Tensor) -> Tensor:
    return smooth(x, lambda own: (1 + np.tanh(own / 2)) / 2)


def _with_other(case: Case, draw: Draw) -> Arrays:
    return {"x": draw.values(*case.image)} | {k: draw.plain(*case.image) for k in ("other", "dy")}


_OPTIONS = {"dtype": DTYPES, "layout": LAYOUTS, "gradients": ("all", "none")}

SILU = OperatorSpec(name="silu", equations=SiLU, options=_OPTIONS, kinds=(*FINITE, "nan"))
SWIGLU = OperatorSpec(
    name="swiglu",
    equations=SwiGLU,
    options={"dtype": DTYPES, "gradients": ("all", "none", "x", "other")},
    inputs=_with_other,
    differentiable=("x", "other"),
    kinds=SILU.kinds,
)
