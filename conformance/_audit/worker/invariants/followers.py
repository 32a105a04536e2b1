"""A copy that follows a model's weights follows its buffers too."""

from collections.abc import Callable, Mapping, Sequence

from conformance._audit.worker.invariants.invariant import Invariant, checksum
from conformance._audit.worker.invariants.twins import twins
from conformance._audit.worker.listener import Host
from conformance._audit.worker.sites import STATISTICS, Names
from conformance._core.audit import Weight
from conformance._core.text import some


class Followers(Invariant):
    name, kind = "stale_buffers", "state"

    def __init__(self, audit: Host) -> None:
        super().__init__(audit)
        self._pairs: list[dict[str, str]] | None = None
        self._tensors: dict[str, object] = {}
        self._first: dict[str, tuple[float, float]] = {}

    def updating(
        self, weights: Sequence[Weight], clipping: Mapping[str, float] | None
    ) -> Callable[[], None]:
        if self._pairs is None:
            self._find()
            self._first = self._checksums()
        return lambda: None

    def _find(self) -> None:
        self._pairs = []
        if any(k.endswith(STATISTICS) for k in self.ledger.names.tensors):
            # A copy that has not run yet is not among the audit's own names.
            names = Names([self.watcher], self.ledger.names.frameworks)
            names.refresh(every_model=True)
            found = twins(names, set(map(id, self.watcher.optimized() or ())))
            self._pairs = [x for x in found if any(k.endswith(STATISTICS) for k in x)]
            self._tensors = {
                k: names.tensors[k] for x in self._pairs for pair in x.items() for k in pair
            }

    def _checksums(self) -> dict[str, tuple[float, float]]:
        return {k: checksum(self.watcher.read(x)) for k, x in self._tensors.items()}

    def finish(self, stopped: bool) -> None:
        moved = {k for k, x in self._checksums().items() if x != self._first[k]}
        for pairs in self._pairs or ():
            self.was_checked, statistics = True, [k for k in pairs if k.endswith(STATISTICS)]
            is_left = not moved & {*statistics} and any(pairs[k] in moved for k in statistics)
            if is_left and moved & pairs.keys() and self.audit.audited > 1:
                text = (
                    f"a copy follows the weights, but keeps its first {some(statistics, 2)}. "
                    "Copy or average the buffers too"
                )
                self.ledger.suspect(self.name, text, None, statistics[0])
