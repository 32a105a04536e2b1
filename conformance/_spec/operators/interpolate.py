"""Resizing [N, C, H, W]: each axis is multiplied by a matrix of weights.

Output i lies at (i + 1/2) in / out - 1/2 of the input, or with aligned corners at
i (in - 1) / (out - 1). "nearest" takes the element floor(i in / out). Cubic has a = -0.75.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from conformance._core.contract import Arrays
from conformance._spec.call import Call, TensorCheck
from conformance._spec.causes.fit import Guess, Hypothesis
from conformance._spec.operator import Operator
from conformance._spec.operator_spec import (
    BOOLEAN,
    DTYPES,
    FINITE,
    LAYOUTS,
    Case,
    Draw,
    OperatorSpec,
)
from conformance._spec.precision import PRECISIONS
from conformance._spec.rounded import Rounded, Tensor, constant, matmul, transposed, widened

FLOAT32_PLACES = "float32_places"
"""The places and their weights are only as exact as float32."""


@dataclass(frozen=True)
class Interpolate(Operator):
    method: str = "nearest"
    align_corners: bool = False
    size: tuple[int, int] = (0, 0)
    factor: float = 0.0
    """In place of `size`. It then stands for out / in, although the size is rounded down."""

    def forward(self, x: Tensor) -> Tensor:
        return matmul(matmul(self._weights(x, 0), x), transposed(self._weights(x, 1)))

    def backward(self, dy: Tensor, x: Tensor) -> tuple[Tensor]:
        return (matmul(matmul(transposed(self._weights(x, 0)), dy), self._weights(x, 1)),)

    def output(self, plane: tuple[int, ...]) -> tuple[int, ...]:
        return tuple(int(x * self.factor) for x in plane) if self.factor else self.size

    def places(self, plane: tuple[int, ...], axis: int, dtype: str = "float64") -> Any:
        length, count = plane[axis], self.output(plane)[axis]
        if self.align_corners:
            return np.arange(count) * (length - 1) / max(count - 1, 1)
        step = np.array(1 / self.factor if self.factor else length / count, dtype)
        at = np.arange(count, dtype=dtype)
        return np.floor(at * step) if self.method == "nearest" else (at + 0.5) * step - 0.5

    def _weights(self, x: Tensor, axis: int) -> Tensor:
        length, places = x.shape[2 + axis], self.places(x.shape[2:], axis)[:, None]
        taps = np.floor(places).astype(int) + np.arange(-1, 3)
        d = np.abs(places - taps)
        shares = np.maximum(1 - d, 0)
        if self.method == "bicubic":
            near, far = (1.25 * d - 2.25) * d * d + 1, -0.75 * (((d - 5) * d + 8) * d - 4)
            shares = np.where(d <= 1, near, far)
        hits = np.clip(taps, 0, length - 1)[..., None] == np.arange(length)
        weights = constant((shares[..., None] * hits).sum(1), x) * 1
        if self.method == "nearest" or not isinstance(x, Rounded):
            return weights
        # A place is rounded, and the weights around it move with it.
        precision = PRECISIONS["float32"] if FLOAT32_PLACES in self.conventions else x.precision
        error = precision.few * (1 + np.abs(places)) + 2 * x.precision.short
        return widened(weights, error * hits.any(1))

    def causes(self, check: TensorCheck, call: Call) -> Iterator[Hypothesis]:
        text = f"the corners are {'not ' * self.align_corners}aligned"
        yield Guess(text, call.changed(align_corners=not self.align_corners))
        size = self.output(list(call.arguments.values())[-1].shape[2:])
        text = "the step follows from the rounded size, not from the factor"
        yield Guess(text, call.changed(factor=0.0, size=size))


def _inputs(case: Case, draw: Draw) -> Arrays:
    size = Interpolate.for_case(case).output(case.image[2:])
    return {"x": draw.values(*case.image), "dy": draw.plain(*case.image[:2], *size)}


def _valid(case: Case) -> bool:
    operator, plane = Interpolate.for_case(case), case.image[2:]
    if (case.factor and case.size != (4, 4)) or not min(operator.output(plane)):
        return False
    # Which element is nearest must not depend on rounding.
    return case.method != "nearest" or (
        not case.align_corners
        and all(
            (operator.places(plane, x) == operator.places(plane, x, "f4")).all() for x in (0, 1)
        )
    )


INTERPOLATE = OperatorSpec(
    name="interpolate",
    equations=Interpolate,
    options={
        "dtype": DTYPES,
        "layout": LAYOUTS,
        "method": ("nearest", "bilinear", "bicubic"),
        "align_corners": BOOLEAN,
        "size": ((4, 4), (1, 1), (3, 7), (13, 2)),
        "factor": (0.0, 2.0, 0.5, 1.5),
        "gradients": ("all", "none"),
    },
    inputs=_inputs,
    valid=_valid,
    facts=lambda case: {
        "whole": all((x * case.factor) % 1 == 0 for x in case.image[2:]),
        "shortest": min(Interpolate.for_case(case).output(case.image[2:])),
    },
    conventions=(FLOAT32_PLACES,),
    kinds=FINITE,
)
