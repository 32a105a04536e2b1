"""A cached 16-bit copy is of the present weight."""

from typing import Any

from conformance._audit.worker.invariants.invariant import Invariant


class CachedCasts(Invariant):
    name, kind = "stale_cast", "state"

    def cast_reused(self, weight: Any) -> None:
        cause = (
            "the forward pass used a 16-bit copy that was made before this weight was last "
            "updated, so it never sees the training. Leave the autocast block before each update"
        )
        if not any(x.operator == self.name for x in self.ledger.findings):
            self.contradiction("forward", cause, tensor=weight)
