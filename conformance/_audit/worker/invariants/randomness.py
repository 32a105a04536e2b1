"""Loader workers, epochs and steps do not repeat one random stream."""

import zlib
from collections import Counter
from typing import Any

from conformance._audit.worker.invariants.invariant import Invariant
from conformance._audit.worker.listener import Host, ModuleCall


class Randomness(Invariant):
    name, kind = "repeated_randomness", "randomness"

    def __init__(self, audit: Host) -> None:
        super().__init__(audit)
        self._starts = Counter[tuple[int, str, str, int]]()
        self._draws: dict[tuple[int, int, int], int] = {}
        """By a model and the generator's state before and after it, the step of that call."""

    def _state(self, call: ModuleCall) -> int:
        controls: Any = getattr(call.watcher, "controls", None)
        return zlib.crc32(controls.random_state()) if controls else 0

    def entering(self, call: ModuleCall) -> None:
        if not call.caller and not self.audit.in_backward:
            call.kept[self] = self._state(call)

    def left(self, call: ModuleCall) -> None:
        if self not in call.kept or not self.audit.in_audited_step or not call.output:
            return
        before, after, step = call.kept[self], self._state(call), self.ledger.step
        if before != after and call.modules.needs_gradient(call.output[0]):
            self.was_checked = True
            if (first := self._draws.setdefault((id(call.module), before, after), step)) != step:
                text = f"the model draws the same random numbers in steps {first} and {step}"
                self.suspicion(f"{text}. Seed once, before the loop")

    def step_began(self) -> None:
        self._starts.update(self.audit.events.streams.starts())

    def finish(self, stopped: bool) -> None:
        self.step_began()
        self.was_checked |= bool(self._starts)
        for (_, dataset, generator, _), count in self._starts.items():
            if count > 1:
                text = (
                    f"{count} workers or epochs of {dataset} start {generator} from one state, so "
                    "they draw the same numbers. Seed it in each from the worker's own seed"
                )
                self.ledger.suspect(self.name, text, None)
