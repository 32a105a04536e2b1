"""Which steps are audited, and where a step ends if a script has several optimizers.

A step is a round of the optimizers. One that misses a round is *delayed*, and no step waits for it.
The audit adds steps to its plan until each optimizer has had an update audited.
"""

import weakref
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

PATIENCE = 16
"""The most steps that are added for an optimizer whose next turn is not known, or does not come."""


@dataclass(frozen=True)
class Plan:
    steps: int | None = None
    """After so many from `start`, the script is ended."""
    every: int = 1
    start: int = 0
    accept: Sequence[str] = ()
    references: Mapping[str, Any] = field(default_factory=dict)
    """By a custom kernel's name, a function or where to find it."""

    @property
    def end(self) -> int | None:
        return self.steps and self.start + self.steps

    def has(self, step: int) -> bool:
        is_inside = step >= self.start and (self.end is None or step < self.end)
        return is_inside and (step - self.start) % self.every == 0


@dataclass(eq=False)
class Turns:
    """One optimizer's updates. A new optimizer in the place of an earlier one goes on counting."""

    name: str
    owner: Callable[[], Any]
    parameters: Sequence[Any]
    ids: frozenset[int] = frozenset()
    taken: int = 0
    audited: int = 0
    last: int = 0
    period: int = 0
    """The steps between its last two updates."""
    last_audited: int = -1

    def is_retired(self, step: int) -> bool:
        """By this step, its next update is long overdue."""
        return step > self.last + self.period + PATIENCE

    def is_near(self, step: int) -> bool:
        """Its next update may use a forward pass of this step."""
        return self.last + self.period - 1 <= step and not self.is_retired(step)


@dataclass
class Schedule:
    plan: Plan
    optimized: Callable[[], list[Any]]
    """The parameters of all optimizers that there are."""
    in_rounds: bool = True
    """If not, each update ends a step, and no step is added."""
    done: int = 0
    turns: list[Turns] = field(default_factory=list)
    _round: list[Turns] = field(default_factory=list)
    _delayed: set[int] = field(default_factory=set)
    _added: set[int] = field(default_factory=set)

    def is_audited(self, step: int) -> bool:
        return self.plan.has(step) or step in self._added

    @property
    def is_over(self) -> bool:
        """The script is to be ended when its next step begins."""
        if self.plan.end is None or self.done < self.plan.end:
            return False
        owed = (x for x in self.turns if not x.audited and not x.is_retired(self.done))
        waits = self.in_rounds and any(owed)
        return not waits and self.done not in self._added

    def updated(
        self, optimizer: Any, parameters: Sequence[Any], step: int, audited: bool, is_open: bool
    ) -> bool:
        """Count an update in `step`. Returns whether it completes a round that `is_open`."""
        turns = self._turns_of(optimizer, parameters)
        is_repeat = is_open and turns in self._round
        if is_repeat:
            # The round had ended with its last update, without those that it was waiting for.
            self._delayed = set(map(id, self.optimized())) - self._covered()
            self._round, self.done = [], self.done + 1
            step = self.done
        turns.period = step - turns.last if turns.taken else 0
        turns.taken, turns.last = turns.taken + 1, step
        if audited:
            turns.audited, turns.last_audited = turns.audited + 1, step
        if not is_open:
            return False
        self._round.append(turns)
        awaited = set(map(id, self.optimized())) - self._delayed
        is_regular = not turns.ids <= self._delayed
        return not self.in_rounds or (is_regular and awaited <= self._covered())

    def _covered(self) -> set[int]:
        return {x for turns in self._round for x in turns.ids}

    def _turns_of(self, optimizer: Any, parameters: Sequence[Any]) -> Turns:
        ids, name = frozenset(map(id, parameters)), type(optimizer).__name__
        turns = next((x for x in self.turns if x.owner() is optimizer), None)
        if not turns:
            alike = (x for x in self.turns if x.name == name and len(x.ids) == len(ids))
            turns = next((x for x in alike if x.ids == ids or x.owner() is None), None)
        if not turns:
            self.turns.append(turns := Turns(name, weakref.ref(optimizer), parameters))
        turns.owner, turns.parameters, turns.ids = weakref.ref(optimizer), parameters, ids
        return turns

    def end_round(self) -> None:
        self._round, self.done = [], self.done + 1
        if self.in_rounds and self.done > self.plan.start and not self.plan.has(self.done):
            owed = (x for x in self.turns if x.last_audited < self._owed_since())
            is_early = self.done <= self.plan.start + PATIENCE
            if any(x.is_near(self.done) for x in owed) or (is_early and self.idle()):
                self._added.add(self.done)

    def _owed_since(self) -> int:
        """An optimizer is owed an audit if it has had none since this step."""
        plan = self.plan
        return plan.start if plan.steps else self.done - (self.done - plan.start) % plan.every

    def idle(self) -> list[Any]:
        """The parameters whose optimizers have never stepped."""
        stepped = {x for turns in self.turns for x in turns.ids}
        return [x for x in self.optimized() if id(x) not in stepped] if stepped else []
