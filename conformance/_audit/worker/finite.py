"""Which call made the NaN or infinity that a loss or a gradient ends up with.

Masks are infinite on purpose, so making one is no fault until it reaches that far.
"""

import re
from dataclasses import dataclass
from typing import Any

import numpy as np

from conformance._audit.worker.problem import is_float
from conformance._core.arrays import wide_blocks
from conformance._core.audit import Observed, Tensors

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
