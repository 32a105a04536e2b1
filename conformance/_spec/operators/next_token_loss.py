"""A language model's loss: cross entropy of the logits [N, T, V] at t against the label at t + 1.

It is the mean over all labels that are not ignored.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from conformance._core.contract import IGNORED, Array, Arrays
from conformance._spec.call import Call, TensorCheck
from conformance._spec.causes.fit import Guess, Hypothesis
from conformance._spec.conventions import FLOORED_LOGITS, LOGIT_FLOOR, OF_LOSSES
from conformance._spec.operator import Operator
from conformance._spec.operator_spec import (
    BATCH,
    BOOLEAN,
    CHANNELS,
    DTYPES,
    FINITE,
    Case,
    Draw,
    OperatorSpec,
)
from conformance._spec.operators.losses import CrossEntropy
from conformance._spec.precision import Precision
from conformance._spec.rounded import Tensor, moved


@dataclass(frozen=True)
class NextTokenLoss(Operator):
    arguments = ("x", "labels")

    shift: int = 1

    def forward(self, x: Tensor, labels: Array) -> Tensor:
        return self._of_rows.forward(*self.rows(x, labels))

    def backward(self, dy: Tensor, x: Tensor, labels: Array) -> tuple[Tensor]:
        return (self._spread(self._of_rows.backward(dy, *self.rows(x, labels))[0], labels),)

    def rows(self, x: Tensor, labels: Array) -> tuple[Tensor, Array]:
        """The logits and the label of each prediction that counts."""
        targets = self._targets(labels)
        return x[targets != IGNORED], targets[targets != IGNORED]

    def _targets(self, labels: Array) -> Any:
        after = ((0, 0), (0, self.shift))
        return np.pad(labels, after, constant_values=IGNORED)[:, self.shift :]

    def _spread(self, rows: Tensor, labels: Array) -> Tensor:
        def place(own: Array) -> Any:
            whole = np.zeros((*labels.shape, own.shape[1]), own.dtype)
            whole[self._targets(labels) != IGNORED] = own
            return whole

        return moved(rows, place)

    @property
    def _of_rows(self) -> CrossEntropy:
        return CrossEntropy(conventions=self.conventions)

    def forward_bound(self, precision: Precision, *arguments: Any) -> Any:
        x, labels = self.rows(*arguments)
        of_mean = precision.of_statistic(len(x)) * self._of_rows.forward(x, labels)
        return self._of_rows.forward_bound(precision, x, labels) + of_mean

    def backward_bound(self, precision: Precision, *arguments: Any) -> tuple[Any, ...]:
        dy, x, labels = arguments
        [allowed] = self._of_rows.backward_bound(precision, dy, *self.rows(x, labels))
        return (self._spread(allowed, labels),)

    def causes(self, check: TensorCheck, call: Call) -> Iterator[Hypothesis]:
        *_, (_, x), (name, labels) = call.arguments.items()
        counted = (self._targets(labels) != IGNORED).sum()
        yield Guess("the labels are not shifted", call.changed(shift=0))
        yield Guess("the labels are shifted twice", call.changed(shift=2))
        text = "ignored labels are counted as token 0"
        yield Guess(text, call.given({name: np.maximum(labels, 0)}))
        for text, divisor in (
            ("the loss is a sum over the tokens, not a mean", 1),
            ("the mean counts the ignored labels too", labels[:, 1:].size),
            ("the mean counts the ignored labels too", labels.size),
        ):
            yield Guess(text, partial(np.multiply, check.expected, counted / divisor))
        for parts in (n for n in range(2, len(x) + 1) if len(x) % n == 0):
            of = "sequence" if parts == len(x) else f"of {parts} parts of the batch"
            text = f"the loss is a mean of means, one for each {of}, not one mean over all tokens"
            yield Guess(text, partial(_mean_of_means, call, parts))
        text = f"a logit counts as at most {LOGIT_FLOOR} below the largest"
        yield Guess(text, call.following(FLOORED_LOGITS))


def _mean_of_means(call: Call, parts: int) -> Any:
    names = list(call.arguments)[-2:]
    shards = zip(*(np.split(call.arguments[name], parts) for name in names), strict=True)
    each = [call.given(dict(zip(names, shard, strict=True)))() for shard in shards]
    return np.mean(each) if call.method == "forward" else np.concatenate(each) / parts


def _inputs(case: Case, draw: Draw) -> Arrays:
    labels = draw.labels(case.vocabulary, case.batch, case.length)
    if case.ignored:
        labels[:, 2:][draw.labels(2, case.batch, case.length - 2) > 0] = IGNORED
    return {"x": draw.values(*labels.shape, case.vocabulary), "labels": labels, "dy": draw.plain()}


NEXT_TOKEN_LOSS = OperatorSpec(
    name="next_token_loss",
    equations=NextTokenLoss,
    options={"dtype": DTYPES[:2], "ignored": BOOLEAN, "gradients": ("all", "none")},
    sizes={"batch": BATCH, "length": (2, 3, 5, 17), "vocabulary": (*CHANNELS, 263)},
    inputs=_inputs,
    kinds=FINITE,
    conventions=OF_LOSSES,
)
