"""Between [N, T, width] and the heads [N, heads, T, size]: a slice, a reshape and a transpose."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from conformance._core.contract import Arrays
from conformance._spec.call import Call, TensorCheck
from conformance._spec.causes.fit import Guess, Hypothesis
from conformance._spec.operator import Operator, passed_on
from conformance._spec.operator_spec import BATCH, DTYPES, Case, Draw, OperatorSpec
from conformance._spec.precision import Precision
from conformance._spec.rounded import Tensor, moved


class _Copy(Operator):
    monotone = True

    def forward_bound(self, precision: Precision, *arguments: Any) -> Any:
        return 0.0

    def backward_bound(self, precision: Precision, *arguments: Any) -> tuple[Any, ...]:
        return passed_on(self, precision, *arguments)


@dataclass(frozen=True)
class SplitHeads(_Copy):
    heads: int = 1
    parts: int = 1
    part: int = 0
    """Which of so many equal `parts` of the width it takes, as of a fused query, key and value."""

    def forward(self, x: Tensor) -> Tensor:
        return _split(moved(x, lambda own: np.split(own, self.parts, -1)[self.part]), self.heads)

    def backward(self, dy: Tensor, x: Tensor) -> tuple[Tensor]:
        width = x.shape[-1] // self.parts
        around = width * self.part, width * (self.parts - 1 - self.part)
        return (moved(_merged(dy), lambda own: np.pad(own, ((0, 0), (0, 0), around))),)

    def causes(self, check: TensorCheck, call: Call) -> Iterator[Hypothesis]:
        if call.method == "forward":
            [x], shape = call.arguments.values(), check.expected.shape
            text = "the heads are reshaped without a transpose"
            yield Guess(text, lambda: _merged(check.expected).reshape(shape))
            text = "query, key and value alternate by head, not in three runs"
            by_head = _split(x, self.heads)
            yield Guess(text, lambda: np.split(by_head, self.parts, -1)[self.part])
        for part in range(self.parts):
            text = f"it takes part {part} of the fused projection, not part {self.part}"
            yield Guess(text, call.changed(part=part))


class MergeHeads(_Copy):
    def forward(self, x: Tensor) -> Tensor:
        return _merged(x)

    def backward(self, dy: Tensor, x: Tensor) -> tuple[Tensor]:
        return (_split(dy, x.shape[1]),)

    def causes(self, check: TensorCheck, call: Call) -> Iterator[Hypothesis]:
        x = next(iter(call.arguments.values()))
        text = "the heads are reshaped without a transpose"
        yield Guess(text, lambda: x.reshape(check.expected.shape))


def _split(x: Tensor, heads: int) -> Tensor:
    return moved(x, lambda own: own.reshape(*own.shape[:2], heads, -1).swapaxes(1, 2))


def _merged(x: Tensor) -> Tensor:
    return moved(x, lambda own: own.swapaxes(1, 2).reshape(len(own), own.shape[2], -1))


def _inputs(case: Case, draw: Draw) -> Arrays:
    apart = case.batch, case.heads, case.length, case.size
    joined = case.batch, case.length, case.heads * case.size * case.get("parts", 1)
    given, result = (joined, apart) if "parts" in case else (apart, joined)
    return {"x": draw.values(*given), "dy": draw.plain(*result)}


_copy = partial(
    OperatorSpec,
    sizes={"batch": BATCH, "heads": (1, 2, 3), "length": (1, 2, 5), "size": (1, 2, 8, 17)},
    inputs=_inputs,
    kinds=("ramp", "normal", "nan"),
)

SPLIT_HEADS = _copy(
    name="split_heads",
    equations=SplitHeads,
    options={"dtype": DTYPES, "parts": (1, 3), "part": (0, 1, 2)},
    valid=lambda case: case.part < case.parts,
)
MERGE_HEADS = _copy(name="merge_heads", equations=MergeHeads, options={"dtype": DTYPES})
