"""A loss gets what it takes: scores for a cross entropy, and log-probabilities for the others."""

import math
from collections import deque
from typing import Any

import numpy as np

from conformance._audit.worker.invariants.invariant import Invariant, corner
from conformance._audit.worker.listener import Host
from conformance._core.audit import Loss, Observed, Tensors
from conformance._core.controls import Modules

_ROUNDING = 0.02
"""Of a row's sum, in 16 bits."""


class LossInputs(Invariant):
    name, kind = "loss_input", "the loss"

    def __init__(self, audit: Host) -> None:
        super().__init__(audit)
        self._sigmoids = deque[tuple[int, float]](maxlen=8)
        """The size and sum of the latest results."""

    def called(self, call: Observed, outputs: Tensors) -> None:
        if call.operator.rstrip("_").endswith(".sigmoid") and outputs[0] is not None:
            self._sigmoids.append((outputs[0].size, float(outputs[0].sum())))

    def loss(self, loss: Loss, modules: Modules) -> None:
        values = modules.read(loss.prediction)
        if values is None or not values.size or not values.ndim or loss.kind == "distance":
            return
        self.was_checked = True
        if loss.kind == "logistic":
            return self._of_logits(values)
        rows = corner(values, min(loss.axis, values.ndim - 1))
        if rows.shape[-1] < 2 or not np.isfinite(rows.max()):
            return
        if loss.kind == "cross_entropy" and _are_probabilities(rows):
            cause = (
                "the cross entropy is given probabilities: each row is positive and sums to 1. It "
                "takes a softmax itself, so give it the scores"
            )
            self.contradiction("forward", cause)
        elif loss.kind != "cross_entropy" and rows.max() > _ROUNDING:
            given = (
                "probabilities" if _are_probabilities(rows) else f"values up to {rows.max():.3g}"
            )
            self.suspicion(f"a loss of log-probabilities is given {given}. Apply log_softmax first")

    def _of_logits(self, values: Any) -> None:
        total = float(values.sum())
        is_one = any(
            n == values.size and math.isclose(x, total, rel_tol=1e-6) for n, x in self._sigmoids
        )
        if is_one and values.size > 1 and 0 <= (rows := corner(values, 0)).min() < rows.max() <= 1:
            self.contradiction(
                "forward",
                "a loss of logits is given a sigmoid's result. Give it that sigmoid's input",
            )


def _are_probabilities(rows: Any) -> bool:
    """So many rows, or so exactly, that scores cannot be so by chance."""
    count, gap = rows.size // rows.shape[-1], np.abs(rows.sum(-1) - 1).max()
    return bool(rows.min() >= 0 and gap <= (_ROUNDING if count >= 4 else 1e-5) and np.ptp(rows))
