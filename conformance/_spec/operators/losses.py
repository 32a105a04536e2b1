"""loss = -sum over classes c of target[c] class_weight[c] log p[c], and 0 in an ignored row.

Cross entropy takes logits and NLL takes log p. Smoothing moves a share of the target to all
classes evenly. With index labels the mean divides by the total weight of the labels that count;
with probabilities it divides by the number of rows.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from conformance._core.contract import Array
from conformance._spec.call import Call, TensorCheck
from conformance._spec.causes.fit import Fit, Guess, Hypothesis
from conformance._spec.conventions import (
    COARSE_LOGARITHM,
    FLOORED_LOGITS,
    LOGARITHM_ERROR,
    LOGIT_FLOOR,
)
from conformance._spec.operator import Operator
from conformance._spec.operator_spec import (
    BOOLEAN,
    CHANNELS,
    DTYPES,
    LAYOUTS,
    Case,
    Draw,
    OperatorSpec,
)
from conformance._spec.operators.batch_norm import per_channel
from conformance._spec.operators.softmax import LogSoftmax, Softmax
from conformance._spec.precision import Precision
from conformance._spec.rounded import Tensor, constant, only, undefined, value_of, widened

MEAN_COUNTS_IGNORED = "mean_counts_ignored"
"""The mean divides by the number of rows, ignored or not."""
FLOAT32_SMOOTHING = "float32_smoothing"
"""Smoothed targets are rounded to float32."""
WEIGHTED_ROWS = "weighted_rows"
"""Each row has one weight, its target's mean class weight, and the mean divides by their total."""


@dataclass(frozen=True)
class NLLLoss(Operator):
    arguments = ("x", "labels", "class_weight")

    reduction: str = "mean"
    ignore_index: int = -100
    smoothing: float = 0.0

    def forward(self, log_p: Tensor, labels: Tensor, class_weight: Tensor = None) -> Tensor:
        shares, divisor = self._shares(log_p, labels, class_weight)
        # A class that an index does not name is never read; a zero probability may be multiplied.
        unused, soft = value_of(shares) == 0, labels.ndim == log_p.ndim
        terms = only(shares * log_p, ~unused)
        loss = -undefined(terms, unused & ~np.isfinite(value_of(log_p)) & soft).sum(1)
        return loss if self.reduction == "none" else loss.sum() / divisor

    def backward(self, dy: Tensor, x: Tensor, labels: Tensor, class_weight: Tensor = None) -> Any:
        shares, divisor = self._shares(x, labels, class_weight)
        return (-shares * (dy[:, None] if self.reduction == "none" else dy / divisor),)

    def rows(self, x: Tensor, labels: Array) -> tuple[Tensor, Array]:
        """The logits and the label of each prediction, as a model's accuracy takes them."""
        return x, labels

    def _shares(self, x: Tensor, labels: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
        """The factor of each -log p, and what their total is divided by."""
        classes, indexed = x.shape[1], labels.ndim < x.ndim
        weight = per_channel(constant(np.ones(classes), x) if weight is None else weight, x)
        counted = (labels != self.ignore_index)[:, None] if indexed else np.array(True)
        target = _one_hot(labels, classes) & counted if indexed else labels
        smoothed = target * (1 - self.smoothing) + self.smoothing / classes
        smoothed = constant(smoothed, x) if indexed else smoothed
        if FLOAT32_SMOOTHING in self.conventions:
            smoothed = smoothed + widened(constant(0, x), 2.0**-23)
        by_rows = WEIGHTED_ROWS in self.conventions
        own = (weight * smoothed).sum(1, keepdims=True) if by_rows else weight
        shares = only(own * smoothed, counted)
        if self.reduction != "mean":
            return shares, 1
        if (indexed or by_rows) and MEAN_COUNTS_IGNORED not in self.conventions:
            return shares, (shares if by_rows else weight * target).sum()
        return shares, math.prod(x.shape) // classes


class CrossEntropy(NLLLoss):
    """Its closed-form tolerances are for a model's loss: the mean over one label in each row."""

    @property
    def log_softmax(self) -> LogSoftmax:
        return LogSoftmax(conventions=self.conventions)

    def forward(self, x: Tensor, labels: Tensor, class_weight: Tensor = None) -> Tensor:
        return super().forward(self.log_softmax.forward(x), labels, class_weight)

    def backward(self, dy: Tensor, x: Tensor, labels: Tensor, class_weight: Tensor = None) -> Any:
        (dlog_p,) = super().backward(dy, x, labels, class_weight)
        # An ignored row that holds NaN may get a gradient of zero or of NaN.
        unread = value_of(dlog_p).sum(1, keepdims=True) == 0
        unread = unread & np.isnan(value_of(self.log_softmax.forward(x)))
        return (undefined(self.log_softmax.backward(dlog_p, x)[0], unread),)

    def forward_bound(self, precision: Precision, *arguments: Any) -> Any:
        return self._of_log_softmax(precision, arguments[0]).max() + self._of_logarithm

    def backward_bound(self, precision: Precision, *arguments: Any) -> tuple[Any, ...]:
        x, exact = arguments[1], np.abs(self.backward(*arguments)[0])
        shares = np.exp(self.log_softmax.forward(x)) / len(x)
        allowed = self._of_log_softmax(precision, x) * (exact + shares)
        allowed += self._of_logarithm * shares + 2 * precision.short * precision.autocast * exact
        return (allowed + precision.least_gradient,)

    def _of_log_softmax(self, precision: Precision, x: Array) -> Any:
        size = 2 * np.abs(x).max(axis=1, keepdims=True) + math.log(x.shape[1])
        return precision.of_sum(x.shape[1]) + precision.few * size

    @property
    def _of_logarithm(self) -> float:
        return LOGARITHM_ERROR * (COARSE_LOGARITHM in self.conventions)

    def causes(self, check: TensorCheck, call: Call) -> Iterator[Hypothesis]:
        name, x = list(call.arguments.items())[int(call.method == "backward")]
        yield Guess("the loss is a sum over the batch, not a mean", call.changed(reduction="sum"))
        text = f"a logit counts as at most {LOGIT_FLOOR} below the largest"
        yield Guess(text, call.following(FLOORED_LOGITS))
        text = "label smoothing of {}"
        if call.method == "backward":
            yield Fit(text, lambda share: call.changed(smoothing=share)(), self.smoothing)
            return
        # One number can be fitted to anything, so only round values count.
        for share in (0.01, 0.05, 0.1, 0.2):
            yield Guess(text.format(share), call.changed(smoothing=share))
        yield Guess("the mean divides by n - 1", lambda: check.expected * len(x) / (len(x) - 1))
        yield Guess("softmax is applied twice", call.given({name: Softmax().forward(x)}))


def _valid(case: Case) -> bool:
    indexed = case.get("labels", "index") == "index"
    return bool(
        (indexed or (case.ignored == "none" and case.ignore_index == -100))
        and (case.rank == 4 or case.layout == "nchw")
        and (case.ignore_index < 0 or case.channels > 1)
        and (case.ignored != "some" or case.batch > 1)
    )


def _facts(case: Case) -> dict[str, Any]:
    return {"rows": math.prod(case.image[: case.rank]) // case.channels}


def _one_hot(labels: Any, classes: int) -> Any:
    return np.moveaxis(labels[..., None] == np.arange(classes), -1, 1)


def _inputs(case: Case, draw: Draw) -> dict[str, Any]:
    shape = case.image[: case.rank]
    rows = (shape[0], *shape[2:])
    # Class 0 is kept out where it is the one to ignore.
    lowest = int(case.ignore_index == 0)
    labels = lowest + draw.labels(case.channels - lowest, *rows)
    if case.ignored != "none":
        labels[:: 2 if case.ignored == "some" else 1] = case.ignore_index
    if case.get("labels", "index") != "index":
        other = _one_hot(draw.labels(case.channels, *rows), case.channels)
        share = 0.25 if case.labels == "soft" else 0.0
        labels = (1 - share) * _one_hot(labels, case.channels) + share * other
    dy = draw.plain(*(rows if case.reduction == "none" else ()))
    weight = {"class_weight": draw.positive(case.channels)} if case.weighted else {}
    return {"x": draw.values(*shape), "labels": labels, "dy": dy, **weight}


_OPTIONS = {
    "dtype": DTYPES,
    "layout": LAYOUTS[:2],
    "rank": (2, 4),
    "reduction": ("mean", "sum", "none"),
    "ignored": ("none", "some", "all"),
    "ignore_index": (-100, 0),
    "weighted": BOOLEAN,
    "gradients": ("all", "none"),
}
_SIZES = {
    "batch": (1, 2, 3, 4, 9, 33, 4099),
    "channels": CHANNELS,
    "height": (1, 2, 3),
    "width": (1, 2, 5),
}

_loss = partial(OperatorSpec, sizes=_SIZES, inputs=_inputs, valid=_valid, facts=_facts)

NLL_LOSS = _loss(name="nll_loss", equations=NLLLoss, options=_OPTIONS)
CROSS_ENTROPY = _loss(
    name="cross_entropy",
    equations=CrossEntropy,
    options=_OPTIONS | {"labels": ("index", "one_hot", "soft"), "smoothing": (0.0, 0.125)},
    conventions=(
        MEAN_COUNTS_IGNORED,
        FLOAT32_SMOOTHING,
        WEIGHTED_ROWS,
        FLOORED_LOGITS,
        COARSE_LOGARITHM,
    ),
)
