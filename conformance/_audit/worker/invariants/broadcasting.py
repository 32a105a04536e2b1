"""A column of predictions is not broadcast against a row of targets."""

import re
from typing import Any

import numpy as np

from conformance._audit.worker.invariants.invariant import Invariant
from conformance._core.audit import Loss, Observed, Tensors
from conformance._core.controls import Modules

_COMBINES = re.compile(r"\.(__)?r?(sub|mul)(tract|tiply)?(__)?$")


class Broadcasting(Invariant):
    name, kind = "broadcast", "the loss"

    def loss(self, loss: Loss, modules: Modules) -> None:
        if loss.kind == "distance" and hasattr(loss.target, "shape"):
            self._check(tuple(loss.prediction.shape), tuple(loss.target.shape), None)

    def differentiated(self, call: Observed, given: Tensors) -> None:
        """In a model it may be an outer product, and of one vector, its pairwise differences."""
        if len(call.inputs) == 2 and _COMBINES.search(call.operator) and call.site:
            a, b = call.inputs
            self.was_checked = True
            is_suspect = call.site.module is None and _cross(a.shape, b.shape)
            if is_suspect and not (np.any(a) and np.array_equal(np.ravel(a), np.ravel(b))):
                self._check(a.shape, b.shape, call.site)

    def _check(self, a: tuple[int, ...], b: tuple[int, ...], site: Any) -> None:
        if _cross(a, b):
            count = max(a[0], b[0])
            self.suspicion(
                f"{list(a)} and {list(b)} are broadcast to [{count}, {count}], so each prediction "
                "meets every target. Give them one shape",
                site,
            )


def _cross(a: tuple[int, ...], b: tuple[int, ...]) -> bool:
    row, column = sorted((a, b), key=len)
    return len(row) == 1 and row[0] > 1 and column == (*row, 1)
