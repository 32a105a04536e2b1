"""Adam's count is the number of real updates."""

from collections.abc import Callable, Mapping, Sequence

from conformance._audit.worker.invariants.invariant import Invariant, checksum
from conformance._audit.worker.listener import Host
from conformance._core.audit import Weight


class UpdateCount(Invariant):
    name, kind = "update_count", "state"

    def __init__(self, audit: Host) -> None:
        super().__init__(audit)
        self._updated: set[int] = set()
        """The parameters that have had an update with a gradient."""
        self._steps_seen = 0

    def step_began(self) -> None:
        self._steps_seen += 1

    def updating(
        self, weights: Sequence[Weight], clipping: Mapping[str, float] | None
    ) -> Callable[[], None]:
        own = [(x, x.rule["count"]) for x in weights if x.rule and x.rule["name"] == "adam"]
        saw_all = self._steps_seen > self.ledger.step
        is_first = saw_all and not any(id(x.tensor) in self._updated for x, _ in own)
        new = (x for x, _ in own if id(x.tensor) not in self._updated)
        self._updated |= {id(x.tensor) for x in new if any(checksum(x.read()[1]))}
        self.was_checked |= bool(own)
        is_counted = own and all(count for _, count in own)
        is_empty = is_counted and not any(any(checksum(x.read()[3])) for x, _ in own)
        if is_empty and any(any(checksum(x.read()[1])) for x, _ in own):
            text = (
                f"Adam's count is {own[0][1]}, and its averages are all zero, so its bias "
                "correction runs ahead. Reset the count with them, and take no step to fill them"
            )
            if is_first:
                self.contradiction("update", text, tensor=own[0][0].tensor)
            else:
                self.suspicion(text)
        return lambda: None
