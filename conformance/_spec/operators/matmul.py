"""y = x other, with broadcast batches. A vector is a row on the left, a column on the right."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from conformance._core.contract import Arrays
from conformance._spec.operator import Operator
from conformance._spec.operator_spec import BATCH, CHANNELS, DTYPES, Case, Draw, OperatorSpec
from conformance._spec.rounded import Tensor, matmul, summed_to, transposed


@dataclass(frozen=True)
class MatMul(Operator):
    arguments = ("x", "other")

    transpose: str = "none"
    """The argument that is given with its last two axes swapped."""

    def forward(self, x: Tensor, other: Tensor) -> Tensor:
        y = matmul(*self._matrices(x, other))
        rows, columns = y.shape[-2:]
        return y.reshape((*y.shape[:-2], *[rows] * (x.ndim > 1), *[columns] * (other.ndim > 1)))

    def backward(self, dy: Tensor, x: Tensor, other: Tensor) -> tuple[Tensor, Tensor]:
        return self.gradient(0, dy, x, other), self.gradient(1, dy, x, other)

    def gradient(self, index: int, *arguments: Any) -> Tensor:
        dy, x, other = arguments
        a, b = self._matrices(x, other)
        dy = dy.reshape(*np.broadcast_shapes(a.shape[:-2], b.shape[:-2]), a.shape[-2], b.shape[-1])
        if index == 0:
            da = summed_to(matmul(dy, transposed(b)), a.shape)
            return self._swapped("x", da).reshape(x.shape)
        db = summed_to(matmul(transposed(a), dy), b.shape)
        return self._swapped("other", db).reshape(other.shape)

    def _matrices(self, x: Tensor, other: Tensor) -> tuple[Tensor, Tensor]:
        a, b = x if x.ndim > 1 else x[None], other if other.ndim > 1 else other[:, None]
        return self._swapped("x", a), self._swapped("other", b)

    def _swapped(self, name: str, tensor: Tensor) -> Tensor:
        return transposed(tensor) if self.transpose == name else tensor


def _inputs(case: Case, draw: Draw) -> Arrays:
    n, k, m, batch = case.rows, case.terms, case.columns, case.batch
    shapes: dict[str, tuple[Any, Any]] = {
        "matrices": ((n, k), (k, m)),
        "batched": ((batch, n, k), (batch, k, m)),
        "shared": ((batch, n, k), (k, m)),
        "broadcast": ((batch, 1, n, k), (3, k, m)),
        "matrix_vector": ((batch, n, k), (k,)),
        "vector_matrix": ((k,), (batch, k, m)),
    }
    operator = MatMul(case.transpose)
    x, other = draw.values(*shapes[case.form][0]), draw.plain(*shapes[case.form][1])
    x, other = operator._swapped("x", x), operator._swapped("other", other)
    return {
        "x": x,
        "other": other,
        "dy": draw.plain(*operator.forward(np.zeros(x.shape), other).shape),
    }


MATMUL = OperatorSpec(
    name="matmul",
    equations=MatMul,
    options={
        "dtype": DTYPES,
        "form": ("matrices", "batched", "shared", "broadcast", "matrix_vector", "vector_matrix"),
        "transpose": ("none", "x", "other"),
        "gradients": ("all", "none", "x", "other"),
    },
    sizes={"batch": BATCH, "rows": CHANNELS, "terms": (*CHANNELS, 515), "columns": CHANNELS},
    inputs=_inputs,
    differentiable=("x", "other"),
    valid=lambda case: case.transpose == "none" or "vector" not in case.form,
)
