"""y = weight[indices]. Repeated indices add up their gradients, and the padding index gets none."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from conformance._core.contract import Array, Arrays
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
from conformance._spec.precision import Precision
from conformance._spec.rounded import Tensor, only, summed

ZERO_AT_PADDING = "zero_at_padding"
"""The padding index gives zeros, whatever its row of the weight holds."""


@dataclass(frozen=True)
class Embedding(Operator):
    arguments = ("indices", "weight")

    padding_index: int = -1
    """Negative if there is none."""

    def forward(self, indices: Array, weight: Tensor) -> Tensor:
        y = weight[indices]
        return self._unpadded(y, indices) if ZERO_AT_PADDING in self.conventions else y

    def backward(self, dy: Tensor, indices: Array, weight: Tensor) -> tuple[None, Tensor]:
        def add(rows: Array) -> Any:
            total = np.zeros(weight.shape, rows.dtype)
            np.add.at(total, indices, rows)
            return total

        return None, summed(self._unpadded(dy, indices), add, _most_repeats(indices))

    def _unpadded(self, rows: Tensor, indices: Array) -> Tensor:
        return only(rows, (indices != self.padding_index)[..., None])

    def forward_bound(self, precision: Precision, *arguments: Any) -> Any:
        return 0.0

    def backward_bound(self, precision: Precision, *arguments: Any) -> tuple[Any, ...]:
        dy, indices, weight = arguments
        share = precision.passed_on + precision.of_statistic(_most_repeats(indices))
        sizes = self.backward(np.abs(dy, dtype=np.float32), indices, weight)[1]
        return None, share * sizes + precision.least_gradient

    def causes(self, check: TensorCheck, call: Call) -> Iterator[Hypothesis]:
        *dy, indices, weight = call.arguments.values()
        if self.padding_index >= 0:
            yield Guess("the padding index gets a gradient", call.changed(padding_index=-1))
            zeroed = call.following(ZERO_AT_PADDING)
            yield Guess("the padding index gives zeros, not its row of the weight", zeroed)
        for index in map(int, np.unique(indices)[[0, -1]]):
            yield Guess(f"index {index} is taken for padding", call.changed(padding_index=index))
        if dy:
            last = np.zeros_like(weight)
            last[indices] = dy[0]
            yield Guess("a repeated index keeps only its last gradient", lambda: last)
            return
        for shift in (1, -1, 2):
            text = f"the indices are off by {shift}"
            yield Guess(text, partial(weight.take, indices + shift, 0, mode="wrap"))


def _most_repeats(indices: Array) -> int:
    return int(np.bincount(indices.ravel()).max())


def _inputs(case: Case, draw: Draw) -> Arrays:
    indices = draw.labels(case.rows, *(case.batch, case.length)[: case.rank])
    indices.flat[:: 2 if case.repeated else indices.size] = max(case.padding_index, 0)
    dy = draw.plain(*indices.shape, case.width)
    return {"indices": indices, "weight": draw.values(case.rows, case.width), "dy": dy}


EMBEDDING = OperatorSpec(
    name="embedding",
    equations=Embedding,
    options={
        "dtype": DTYPES,
        "rank": (1, 2),
        "padding_index": (-1, 0, 2),
        "repeated": BOOLEAN,
        "gradients": ("all", "none"),
    },
    sizes={
        "batch": (*BATCH, 33),
        "length": (1, 2, 17, 130),
        "rows": (1, 2, 3, 35, 300),
        "width": CHANNELS,
    },
    inputs=_inputs,
    differentiable=("weight",),
    valid=lambda case: case.padding_index < case.rows,
    facts=lambda case: {"count": case.batch * case.length ** (case.rank - 1)},
    conventions=(ZERO_AT_PADDING,),
    exact_infinities=True,
)
