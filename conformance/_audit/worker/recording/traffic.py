"""What a rank sends and receives in a step."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from conformance._audit.worker.auditor import Audit
from conformance._audit.worker.recording.record import NARROW, Step, sample, sketch
from conformance._core.contract import Array
from conformance._core.controls import Collective

_Parts = Sequence[Array | None]


class Traffic:
    def __init__(self, audit: Audit, step: Callable[[], Step]) -> None:
        self._audit, self._step = audit, step

    def sent(self, call: Collective, parts: _Parts) -> Callable[[_Parts], None]:
        entry: dict[str, Any] = vars(call) | {"sent": _condensed(call, parts), "received": []}
        entry["size"] = max((x.size for x in parts if x is not None), default=0)
        entry["phase"], entry["line"] = self._audit.phase, self._audit.site().source
        self._step().collectives.append(entry)
        return lambda received: entry.update(received=_condensed(call, received))

    def paired(self, rank: int) -> None:
        if rank not in (peers := self._step().peers):
            peers.append(rank)


def _condensed(call: Collective, parts: _Parts) -> list[Array | None]:
    """A sketch keeps sums, and a sample keeps maxima."""
    found: dict[int, Array] = {}
    for x in (x for x in parts if x is not None and id(x) not in found):
        with np.errstate(all="ignore"):
            is_linear = call.reduction not in ("max", "min")
            found[id(x)] = sketch(x, NARROW) if is_linear else sample(x).astype(np.float64)
    return [found.get(id(x)) for x in parts]
