"""A module in eval mode writes no buffer and no weight."""

from conformance._audit.worker.invariants.invariant import Invariant, checksum
from conformance._audit.worker.invariants.modes import has_modes
from conformance._audit.worker.listener import Host, ModuleCall


class Evaluation(Invariant):
    name, kind = "eval_writes", "modes"

    def __init__(self, audit: Host) -> None:
        super().__init__(audit)
        self._seen: set[int] = set()
        """The modules that have been checked in this step."""

    def step_began(self) -> None:
        self._seen = set()

    def entering(self, call: ModuleCall) -> None:
        is_resting = not getattr(call.module, "training", True)
        if is_resting and id(call.module) not in self._seen and self.audit.in_audited_step:
            self._seen.add(id(call.module))
            call.kept[self] = self.ledger.step, self._checksums(call)

    def left(self, call: ModuleCall) -> None:
        step, before = call.kept.get(self, (None, {}))
        # A new step may begin with another run's weights.
        after = self._checksums(call) if before and step == self.ledger.step else {}
        self.was_checked |= bool(after)
        for name in [
            k for k, x in after.items() if k in before and before[k][0] == x[0] and before[k] != x
        ][:1]:
            where = self.ledger.names.of(call.module)
            text = f"{where} is in eval mode, and its call changes its {name}"
            if has_modes(call.module):
                fix = "So test data gets into the model. Let it use its running statistics"
                self.contradiction(
                    "forward", f"{text}. {fix}", self.audit.site()._replace(module=call.module)
                )
            else:
                self.suspicion(f"{text}. Write to it only while training", where=where)

    def _checksums(self, call: ModuleCall) -> dict[str, tuple[object, object]]:
        """Of its own floats, by their shapes. A cache is there to be written to."""
        tensors = {k: x for k, x in call.watcher.tensors(call.module).items() if "cache" not in k}
        arrays = call.tensors(tensors)
        return {k: (x.shape, checksum(x)) for k, _, x in arrays if x.dtype.kind == "f"}
