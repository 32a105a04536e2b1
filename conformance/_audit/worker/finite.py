"""Which call made the NaN or infinity that a loss or a gradient ends up with.

Masks are infinite on purpose, so making one is no fault until it reaches that far.
"""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from conformance._audit.worker.ledger import Ledger
from conformance._audit.worker.problem import is_float
from conformance._audit.worker.sites import Site
from conformance._core.arrays import wide_blocks
from conformance._core.audit import Observed, Tensors, Weight
from conformance._core.verdict import Finding

_PASSED_ON = "its input already holds NaN"
_ON_PURPOSE = re.compile(r"fill|where|full|pad(\b|_|\d)")


@dataclass(frozen=True)
class Origin:
    phase: Any
    operator: str
    site: Any
    cause: str


def state_of(arrays: Tensors) -> int:
    """0 if all are finite, 1 if some hold infinity, and 2 if some hold NaN."""
    doubtful = [x for x in arrays if is_float(x) and not np.isfinite(x.sum())]
    blocks = (block for x in doubtful for block in wide_blocks(x))
    states = (2 if (x != x).any() else int((abs(x) == np.inf).any()) for x in blocks)
    return max(states, default=0)


class Trace:
    def __init__(self) -> None:
        self._live: list[Origin] = []
        self._absorbed: list[Origin] = []

    def see(self, phase: str, call: Observed, read: Tensors, made: Tensors) -> None:
        after = state_of(made)
        if not after and not self._live:
            return
        before = state_of(read)
        if not after and before and any(is_float(x) for x in made):
            self._absorbed = [self._live.pop()]
        elif after > before or (after == 2 and not self._live):
            kind = ("infinity", "NaN")[after - 1]
            how = ("from finite inputs", "from an input that holds infinity", "")[before]
            cause = f"the first to produce {kind}: {how}" if how else _PASSED_ON
            if after == 2 or not _ON_PURPOSE.search(call.operator):
                self._live.append(Origin(phase, call.operator, call.site, cause))

    def origin(self) -> Origin | None:
        """A call that only passed a NaN on may have been seen before the one that made it."""
        return min(self._live or self._absorbed, key=lambda x: x.cause == _PASSED_ON, default=None)

    def clear(self) -> None:
        self._live, self._absorbed = [], []


class NotFinite:
    """Makes the finding for a loss, gradient or weight that holds NaN or infinity."""

    def __init__(self, ledger: Ledger) -> None:
        self._ledger, self.trace = ledger, Trace()
        self.unaudited_step: int | None = None
        """The step in which one appeared, if that was not audited."""

    def note_unaudited(self, phase: Any, what: str, site: Site, tensor: Any) -> None:
        if self.unaudited_step is None:
            self.unaudited_step = self._ledger.step
            cause = f"{what} is the first to hold NaN or infinity"
            found = Finding(
                step=0, phase=phase, where=what, error=math.inf, allowed=0.0, cause=cause
            )
            self._ledger.add(found, "", site, tensor)

    def trace_back(self, phase: Any, what: str, site: Site) -> None:
        # An earlier fault is the likelier source.
        if self._ledger.findings:
            return
        if origin := self.trace.origin():
            cause = f"{origin.cause}; it reaches {what}"
            self._ledger.fault(origin.phase, origin.operator, cause, origin.site)
        else:
            self._ledger.fault(phase, "backward", f"{what} is not finite", site)

    def see_update(self, operator: str, site: Site, weights: Sequence[Weight]) -> None:
        for weight in weights if not self._ledger.findings else ():
            if state_of(weight.read()[:1]):
                cause = "the first to produce NaN or infinity: the new weight holds one"
                self._ledger.fault("update", operator, cause, site, weight.tensor)
                return
