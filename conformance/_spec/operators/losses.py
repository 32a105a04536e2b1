"""loss = -sum over classes c of target[c] class_weight[c] log p[c], and 0 in an ignored row.

Cross entropy takes logits and NLL takes log p. Smoothing moves a share of the target to all
classes evenly. With index labels the mean divides by the total weight of the labels that count;
with probabilities it divides by the number of rows.
"""

import math
from typing import Any

import numpy as np

from conformance._spec.conventions import COARSE_LOGARITHM, FLOORED_LOGITS
from conformance._spec.operators.softmax import log_softmax, through_largest
from conformance._spec.rounded import Rounded
from conformance._spec.search_space import (
    BOOLEAN,
    CHANNELS,
    DTYPES,
    LAYOUTS,
    Case,
    Results,
    SearchSpace,
)
from conformance._spec.values import Draw

MEAN_COUNTS_IGNORED = "mean_counts_ignored"
"""The mean divides by the number of rows, ignored or not."""
FLOAT32_SMOOTHING = "float32_smoothing"
"""Smoothed targets are rounded to float32."""
WEIGHTED_ROWS = "weighted_rows"
"""Each row has one weight, its target's mean class weight, and the mean divides by their total."""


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


def _negative_log_likelihood(
    case: Case, log_p: Rounded, labels: Any, dy: Rounded, class_weight: Rounded | None
) -> tuple[Rounded, Rounded]:
    """Return the loss, and its gradient with respect to log p."""
    weight = class_weight or Rounded(np.ones(case.channels), 0, log_p.precision)
    weight = weight[(slice(None), *[None] * (case.rank - 2))]
    indexed, smoothing = not isinstance(labels, Rounded), case.get("smoothing", 0)
    counted = (labels != case.ignore_index)[:, None] if indexed else np.array(True)
    target = _one_hot(labels, case.channels) & counted if indexed else labels
    smoothed = target * (1 - smoothing) + smoothing / case.channels
    if FLOAT32_SMOOTHING in case.conventions:
        smoothed = Rounded(0, 2.0**-23, weight.precision) + smoothed
    by_rows = WEIGHTED_ROWS in case.conventions
    shares = (((weight * smoothed).sum(1, keepdims=True) if by_rows else weight) * smoothed).only(
        counted
    )
    terms = shares * log_p
    # A class that an index does not name is never read; a probability of zero may be multiplied.
    unused = shares.value == 0
    terms = terms.only(~unused).undefined(unused & ~np.isfinite(log_p.value) & (not indexed))
    loss = -terms.sum(1)
    if case.reduction == "none":
        return loss, -shares * dy[:, None]
    divisor: Any = 1 if case.reduction == "sum" else loss.value.size
    by_weight = (indexed or by_rows) and MEAN_COUNTS_IGNORED not in case.conventions
    if case.reduction == "mean" and by_weight:
        divisor = (shares if by_rows else weight * target).sum()
    return loss.sum() / divisor, -shares * (dy / divisor)


def _nll_loss(
    case: Case, x: Rounded, labels: Any, dy: Rounded, class_weight: Rounded | None = None
) -> Results:
    y, dx = _negative_log_likelihood(case, x, labels, dy, class_weight)
    return {"y": y, "dx": dx}


def _cross_entropy(
    case: Case, x: Rounded, labels: Any, dy: Rounded, class_weight: Rounded | None = None
) -> Results:
    log_p = log_softmax(case, x, 1)
    y, dlog_p = _negative_log_likelihood(case, log_p, labels, dy, class_weight)
    total = dlog_p.sum(1, keepdims=True)
    # An ignored row that holds NaN may get a gradient of zero or of NaN.
    unread = (total.value == 0) & np.isnan(log_p.value)
    return {
        "y": y,
        "dx": through_largest(dlog_p - log_p.exp() * total, x, total, 1).undefined(unread),
    }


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

NLL_LOSS = SearchSpace(
    name="nll_loss",
    options=_OPTIONS,
    sizes=_SIZES,
    inputs=_inputs,
    expect=_nll_loss,
    valid=_valid,
    facts=_facts,
)
CROSS_ENTROPY = SearchSpace(
    name="cross_entropy",
    options=_OPTIONS | {"labels": ("index", "one_hot", "soft"), "smoothing": (0.0, 0.125)},
    sizes=_SIZES,
    inputs=_inputs,
    expect=_cross_entropy,
    valid=_valid,
    facts=_facts,
    conventions=(
        MEAN_COUNTS_IGNORED,
        FLOAT32_SMOOTHING,
        WEIGHTED_ROWS,
        FLOORED_LOGITS,
        COARSE_LOGARITHM,
    ),
)
