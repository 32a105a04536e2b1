"""The schedule is stepped after the optimizer, and does not die out within the first steps."""

from collections.abc import Callable, Mapping, Sequence

from conformance._audit.worker.invariants.invariant import Invariant
from conformance._audit.worker.listener import Host
from conformance._audit.worker.sites import Site
from conformance._core.audit import Weight
from conformance._core.text import some

_FIRST_STEPS, _DEAD = 10, 0.011
"""A rate has died out once it is a hundredth of its highest."""


class ScheduleOrder(Invariant):
    name, kind = "schedule", "state"

    def __init__(self, audit: Host) -> None:
        super().__init__(audit)
        self._early: list[Site] = []
        self._has_updated = self._is_scaled = False
        self._rates: dict[int, list[float]] = {}
        """By an optimizer's first parameter, its highest rate in each of the first steps."""
        self._site: Site | None = None

    def schedule_stepped(self) -> None:
        if (
            not self._has_updated
            and self.ledger.step <= 0
            and not (site := self.audit.site()).constructing
        ):
            self._early.append(site)

    def rescaling(self, tensors: Sequence[object], how: Mapping[str, object]) -> None:
        self._is_scaled |= "factor" in how

    def updating(
        self, weights: Sequence[Weight], clipping: Mapping[str, float] | None
    ) -> Callable[[], None]:
        # Many early steps catch up with a checkpoint, or follow updates that loss scaling skipped.
        is_scaled = self._is_scaled or any(abs(x.factor) != 1 for x in weights)
        if len(self._early) == 1 and not (self._has_updated or is_scaled or self.ledger.step):
            text = "the schedule is stepped before the optimizer, so its first rate is never used"
            self.suspicion(f"{text}. Step it after the update", self._early[0])
        self._has_updated = True
        rates = [x.rule["learning_rate"] for x in weights if x.rule]
        if rates and self.ledger.step < _FIRST_STEPS:
            self._rates.setdefault(id(weights[0].tensor), []).append(max(rates))
            self.was_checked, self._site = True, self.audit.site()
        return lambda: None

    def finish(self, stopped: bool) -> None:
        """A short run may well end with its schedule."""
        goes_on = stopped or self.ledger.step >= 2 * _FIRST_STEPS
        for rates in (x for x in self._rates.values() if goes_on and len(x) > 2):
            if rates[-1] <= _DEAD * max(rates):
                listed = some((f"{x:.3g}" for x in rates), _FIRST_STEPS)
                text = f"the learning rate is {listed} in the first steps"
                self.suspicion(f"{text}. Step a schedule as often as it is made for", self._site)
