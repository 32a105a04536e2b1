"""Micro-batches and ranks with unequal counts of labels are weighted by them.

This measures each one's count, and the weight of one label. The command compares them.
"""

import re
from typing import Any

import numpy as np

from conformance._audit.worker.invariants.invariant import Invariant
from conformance._audit.worker.listener import Host
from conformance._core.audit import Loss, Observed, Tensors
from conformance._core.controls import Modules

_REDUCES = re.compile("nll_loss|cross_entropy")
_MOST = 4096


class TokenWeights(Invariant):
    name, kind = "mean_of_means", "gradients"

    def __init__(self, audit: Host) -> None:
        super().__init__(audit)
        self._next: tuple[Any, str] | None = None
        """Which labels count in the loss that is about to be computed, and its reduction."""
        self._calls: dict[Observed, tuple[Any, str]] = {}
        self._passes = 0

    def step_began(self) -> None:
        self._calls, self._passes = {}, 0

    def loss(self, loss: Loss, modules: Modules) -> None:
        labels, self._next = modules.read(loss.target), None
        if (
            loss.kind in ("cross_entropy", "nll")
            and labels is not None
            and labels.dtype.kind == "i"
        ):
            self._next = np.asarray(labels).ravel() != loss.ignored, loss.reduction

    def called(self, call: Observed, outputs: Tensors) -> None:
        if self._next and _REDUCES.search(call.operator):
            self._calls[call], self._next = self._next, None

    def backward_began(self) -> None:
        self._passes += 1

    def differentiated(self, call: Observed, given: Tensors) -> None:
        if not (own := self._calls.pop(call, None)) or given[0] is None:
            return
        (counts, reduction), slopes = own, np.asarray(given[0], np.float64).ravel()
        if reduction == "none":
            slopes = slopes[counts & (slopes != 0)] if slopes.size == counts.size else slopes[:0]
        count = slopes.size if reduction == "none" else int(counts.sum())
        if count and len(self.token_weights) < _MOST:
            weight = float(slopes.mean()) / (count if reduction == "mean" else 1)
            line = call.site.source if call.site else ""
            self.token_weights.append([self.ledger.step, line, self._passes, count, weight])
