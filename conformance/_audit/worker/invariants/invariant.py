"""What the invariants share."""

import math
from typing import Any

import numpy as np

from conformance._audit.worker.listener import Host, Listener
from conformance._audit.worker.sites import Site
from conformance._core.audit import Watcher
from conformance._core.coverage import Phase

_CORNER = 16


class Invariant(Listener):
    name = ""
    """For ``--accept``."""
    kind = ""
    """For the summary."""

    def __init__(self, audit: Host) -> None:
        self.audit, self.ledger = audit, audit.ledger
        self.was_checked = False
        self.token_weights: list[list[Any]] = []
        """For the command, which compares them among ranks too."""

    @property
    def watcher(self) -> Watcher:
        """Of the framework that trains."""
        watchers = self.audit.watchers
        return next((x for x in reversed(watchers) if x.optimized() is not None), watchers[-1])

    def contradiction(
        self, phase: Phase, cause: str, site: Site | None = None, tensor: Any = None
    ) -> None:
        """The script cannot mean it, so it differs."""
        self.ledger.fault(phase, self.name, cause, site or self.audit.site(), tensor)

    def suspicion(self, text: str, site: Site | None = None, where: str = "") -> None:
        """The script may mean it, so it is a notice."""
        self.ledger.suspect(self.name, text, site or self.audit.site(), where)

    def finish(self, stopped: bool) -> None:
        """The audit has `stopped` the script, or that has ended."""


def checksum(values: Any) -> tuple[float, float]:
    """It changes with the values of an array, or a `Resident` one. It is zero for None."""
    if values is None or not values.size:
        return 0.0, 0.0
    flat = values.reshape(-1)
    sums = float(flat.sum()), float(flat[: (flat.size + 2) // 3].sum())
    return sums if all(map(math.isfinite, sums)) else (math.inf, math.inf)


def corner(values: Any, whole_axis: int) -> Any:
    """A few rows along that axis, on the host."""
    index = [slice(_CORNER)] * values.ndim
    index[whole_axis] = slice(None)
    return np.moveaxis(np.asarray(values[tuple(index)], np.float64), whole_axis, -1)
