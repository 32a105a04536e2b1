"""y = x P(x), where P is the standard normal distribution function, or tanh's approximation."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from conformance._spec.call import Call, TensorCheck
from conformance._spec.causes.fit import Guess, Hypothesis
from conformance._spec.conventions import FLOAT32_GELU_CUBIC, FLOAT32_GELU_GRADIENT, OF_GELU
from conformance._spec.operator import Operator
from conformance._spec.operator_spec import DTYPES, FINITE, LAYOUTS, OperatorSpec, scalar
from conformance._spec.rounded import Tensor, smooth

_CUBIC = 0.044715
_erf = np.vectorize(math.erf, otypes=[float])


@dataclass(frozen=True)
class GELU(Operator):
    approximate: str = "none"

    def forward(self, x: Tensor) -> Tensor:
        return x * self._share_and_slope(x)[0]

    def backward(self, dy: Tensor, x: Tensor) -> tuple[Tensor]:
        share, slope = self._share_and_slope(x, FLOAT32_GELU_GRADIENT in self.conventions)
        return (dy * (share + x * slope),)

    def _share_and_slope(self, x: Tensor, coarse: bool = False) -> tuple[Tensor, Tensor]:
        stored = scalar if coarse else float
        scale, half_root = stored(math.sqrt(2 / math.pi)), stored(math.sqrt(0.5))
        cubic = scalar(_CUBIC) if FLOAT32_GELU_CUBIC in self.conventions else stored(_CUBIC)
        if self.approximate == "none":
            return (1 + smooth(x * half_root, _erf)) / 2, scale / 2 * np.exp(-(x**2) / 2)
        tanh = smooth(scale * (x + cubic * x**3), np.tanh)
        return (1 + tanh) / 2, scale / 2 * (1 - tanh**2) * (1 + 3 * cubic * x**2)

    def causes(self, check: TensorCheck, call: Call) -> Iterator[Hypothesis]:
        yield Guess("GELU is tanh's approximation, not exact", call.changed(approximate="tanh"))
        yield Guess("GELU is exact, not tanh's approximation", call.changed(approximate="none"))
        for name in OF_GELU:
            yield Guess("GELU's constants are rounded to float32", call.following(name))
        if call.method == "forward":
            [x] = call.arguments.values()
            yield Guess("GELU is x sigmoid(1.702 x)", lambda: x / (1 + np.exp(-1.702 * x)))


GELU_SPEC = OperatorSpec(
    name="gelu",
    equations=GELU,
    options={
        "dtype": DTYPES,
        "layout": LAYOUTS,
        "approximate": ("none", "tanh"),
        "gradients": ("all", "none"),
    },
    conventions=OF_GELU,
    # At infinity the equation multiplies it by zero, and defines nothing.
    kinds=(*FINITE, "nan"),
)
