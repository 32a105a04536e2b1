"""Measuring where and how much a model drops, by choosing the random numbers that it draws.

A draw is a mask if all its levels give one of two results. The one that lets fewer gradients
through is the drop, and the share of levels that give it is the rate. Nothing is sampled.
"""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import cycle
from typing import Any

import numpy as np

from conformance._core.contract import Array, Arrays
from conformance._core.user_model import UserModel
from conformance._port.worker.draws import HIGH, LOW, MIDDLE, DrawKey
from conformance._port.worker.effects import Outcome, SteeredPasses
from conformance._port.worker.survey import plain

RATE_RESOLUTION = 2.0**-16
_MOST_SWEEPS = 6
"""A sweep is repeated only if a mask was found to drop at rest, which may have hidden others."""
_NUDGE = 2.0**-8
"""Of a level: noise follows so small a step, and a mask hardly ever does."""
_TINY = 0.01
_UNSTEERED = "it draws random numbers of a kind that cannot be chosen, such as integers"
_UNEVEN = "it does not drop all elements at one rate"
_UNSETTLED = "no choice of its random numbers was found with which nothing is dropped"
_UNREPEATABLE = "it gives other results when it gets the same random numbers again"
_ONLY_IN_TRAINING = "it has weights, and runs only when the random module around it trains"


def with_open_gates(model: UserModel, weights: Arrays) -> Arrays:
    """Tiny vectors become ones. A gate of 0, or a layer scale of 1e-6, would hide its branch."""
    treatments, found = model.treatments(), dict(weights)
    for name, x in weights.items():
        if treatments[name] != "buffer" and np.squeeze(x).ndim < 2 and np.all(np.abs(x) < _TINY):
            found[name] = np.ones_like(x)
    return found


class DropMeter:
    def __init__(self, model: UserModel, passes: SteeredPasses) -> None:
        self._model, self._passes = model, passes
        self._rest: dict[DrawKey, float] = {}
        """The level at which each draw keeps everything, where that is not its default."""
        self._unread: dict[str, str] = {}
        self._thresholds: list[float] = []
        self._keys: list[DrawKey] = []
        """Of the draws that `measure` returned."""
        self._idle = self._base = Outcome({}, {}, (0, 0))
        """The passes with the random modules in eval, and with all draws at rest."""

    @contextmanager
    def steering(self) -> Iterator[None]:
        with self._passes.draws.answering(), self._passes.draws.following():
            yield

    def measure(self, probed: bool) -> dict[str, Any]:
        """As `conformance._port.files.drops.Drops` has it."""
        passes, drops = self._passes, []
        self._idle, called = passes.idle(), passes.draws.called
        for _ in range(_MOST_SWEEPS):
            if not self._start_sweep():
                break
            if (effects := self._sweep()) is not None:
                drops = [x for key, effect in effects.items() if (x := self._describe(key, effect))]
                break
        else:
            self._unread[""] = _UNSETTLED
        for key, drop in zip(self._keys, drops, strict=True):
            if probed and drop["rate"] is not None:
                drop["probes"] = list(filter(None, (self._probe(key, x) for x in (False, True))))
        passes.run(self._rest)
        owners = {name.rpartition(".")[0] for name in self._model.treatments()}
        for name in (x for x in passes.draws.called if x in owners and x not in called):
            self._unread[name] = _ONLY_IN_TRAINING
        if not passes.idle().equals(self._idle):
            drops, self._unread[""] = [], _UNREPEATABLE
        ends = {"idle": passes.effect(self._idle), "kept": passes.effect(self._base)}
        return {"drops": drops, "unread": self._unread, **ends}

    def follow(
        self, index: int, backwards: bool, point: int, place: int, element: int | None
    ) -> dict[str, Any]:
        """Drop only that `element` of a mask, or else the first that moves that place."""

        def moves(outcome: Outcome) -> bool:
            return bool(self._passes.change(point, outcome, self._base).flat[place])

        key = self._keys[index]
        if element is None:
            element, outcome = self._first(key, backwards, moves)
        else:
            outcome = self._dropping(key, backwards, element, element + 1)
        return self._as_probe(outcome, backwards, element, point)

    def _probe(self, key: DrawKey, backwards: bool) -> dict[str, Any] | None:
        """Drop only the first element of a mask that has an effect, or the last."""
        element, outcome = self._first(key, backwards, lambda x: bool(self._effect(x).any()))
        reached = np.flatnonzero(self._effect(outcome)[:, -1]).tolist()
        return self._as_probe(outcome, backwards, element, reached[0]) if reached else None

    def _as_probe(
        self, outcome: Outcome, backwards: bool, element: int, point: int
    ) -> dict[str, Any]:
        change = np.atleast_1d(self._passes.change(point, outcome, self._base))
        return {
            "backwards": backwards,
            "element": element,
            "point": point,
            "place": int(np.abs(change).argmax()),
            "extent": [np.unique(indices).size for indices in np.nonzero(change)],
            "effect": self._effect(outcome),
        }

    def _start_sweep(self) -> bool:
        """Run the pass that keeps everything. False if that cannot be repeated."""
        passes = self._passes
        while True:
            self._base = passes.run(self._rest, gradients=True, watch_state=True)
            self._unread |= dict.fromkeys(passes.draws.unsteered, _UNSTEERED)
            if passes.dropping.isdisjoint(passes.draws.unsteered):
                break
            passes.dropping -= passes.draws.unsteered.keys()
        if not (repeats := passes.run(self._rest).equals(self._base)):
            self._unread[""] = _UNREPEATABLE
        return repeats

    def _sweep(self) -> dict[DrawKey, Array | None] | None:
        """Each mask's effect if it drops all, or None for noise. None if a rest level has moved."""
        effects: dict[DrawKey, Array | None] = {}
        silent, moved = [], False
        for key in list(self._base.draws):
            if key not in self._base.draws:
                continue
            rest = self._rest.get(key, LOW if self._base.draws[key].chances else MIDDLE)
            ends = {x: self._at(key, x, gradients=True) for x in (LOW, HIGH) if x != rest}
            changed = [x for x, outcome in ends.items() if not outcome.equals(self._base)]
            if not changed:
                silent.append(key)
            elif len(changed) == 2:
                effects[key] = None
            elif self._keeps_more(ends[changed[0]]):
                self._rest[key], self._base, moved = changed[0], ends[changed[0]], True
            else:
                self._rest[key] = LOW + HIGH - changed[0]
                effects[key] = self._effect(ends[changed[0]])
        if moved or self._reveal(silent):
            return None
        # A softmax or a sort takes no notice of noise that is the same for all elements.
        if silent and not self._scattered(silent).equals(self._base):
            effects |= {x: None for x in silent if not self._scattered([x]).equals(self._base)}
        return {key: effects[key] for key in self._base.draws if key in effects}

    def _keeps_more(self, outcome: Outcome) -> bool:
        """Than the pass at rest. Of two that let as much through, the one nearer to eval does."""
        if outcome.alive != self._base.alive:
            return outcome.alive > self._base.alive
        new, old = (self._passes.effect(x, self._idle)[:, :-1] for x in (outcome, self._base))
        return bool(np.linalg.norm(new) < np.linalg.norm(old))

    def _reveal(self, silent: list[DrawKey]) -> bool:
        """Two masks in a row that both drop at rest hide each other. True if some were found."""
        for pattern in ((LOW,), (HIGH,), (LOW, HIGH), (HIGH, LOW)) if len(silent) > 1 else ():
            levels = self._rest | dict(zip(silent, cycle(pattern)))
            if self._passes.run(levels, gradients=True).alive > self._base.alive:
                self._rest = levels
                return True
        return False

    def _describe(self, key: DrawKey, effect: Array | None) -> dict[str, Any] | None:
        draw, rate = self._base.draws[key], None
        if effect is not None:
            rate = self._rate(key)
        elif not self._is_stepwise(key):
            effect = self._effect(self._scattered([key]))
        if effect is None or (rate is not None and math.isnan(rate)):
            self._unread[key[0]] = _UNEVEN
            return None
        self._keys.append(key)
        place = {"module": key[0], "after": draw.after, "shape": draw.shape}
        return place | {"rate": rate, "effect": effect}

    def _is_stepwise(self, key: DrawKey) -> bool:
        """Whether a draw with over two results is masks of several rates, rather than noise."""
        nudged = (self._at(key, MIDDLE + step) for step in (-_NUDGE, _NUDGE))
        flat = any(x.equals(self._base) for x in nudged)
        return flat and not self._at(key, LOW).equals(self._base)

    def _rate(self, key: DrawKey) -> float:
        """NaN if the elements have different ones."""
        if chances := self._base.draws[key].chances:
            threshold = chances[0] if chances[1] - chances[0] <= RATE_RESOLUTION else math.nan
        else:
            threshold = self._threshold(key)
        return 1 - threshold if self._rest[key] == LOW else threshold

    def _threshold(self, key: DrawKey) -> float:
        """By bisection. Numbers that the module holds, and earlier thresholds, are tried first."""
        ends = [self._base, self._at(key, LOW + HIGH - self._rest[key])]
        below, above = ends if self._rest[key] == LOW else ends[::-1]
        module = self._model.modules.get(key[0])
        settings = {} if module is None else plain(self._model.settings(module))
        numbers = [x for x in settings.values() if isinstance(x, float)]
        guesses = [*numbers, *(1 - x for x in numbers), *self._thresholds[-1:]]
        trials = [x + side * RATE_RESOLUTION / 4 for x in guesses for side in (-1, 1)]
        low, high = LOW, HIGH
        while high - low > RATE_RESOLUTION:
            level = next((x for x in trials if low < x < high), (low + high) / 2)
            outcome = self._at(key, level)
            if not (outcome.equals(below) or outcome.equals(above)):
                # It may be the very threshold, which Paddle's `bernoulli_` leaves in its mask.
                outcome = self._at(key, level := level + RATE_RESOLUTION / 8)
            if outcome.equals(below):
                low = level
            elif outcome.equals(above):
                high = level
            else:
                return math.nan
        self._thresholds.append((low + high) / 2)
        return self._thresholds[-1]

    def _first(
        self, key: DrawKey, backwards: bool, shows: Callable[[Outcome], bool]
    ) -> tuple[int, Outcome]:
        """The first element whose drop shows, and the pass that drops it alone.

        The number of elements dropped is doubled, and then bisected.
        """
        count = math.prod(self._base.draws[key].shape)
        if shows(outcome := self._dropping(key, backwards, 0, 1)) or count == 1:
            return 0, outcome
        clean, end = 1, 2
        while end < count and not shows(self._dropping(key, backwards, 0, end)):
            clean, end = end, min(2 * end, count)
        while end - clean > 1:
            middle = (clean + end) // 2
            showing = shows(self._dropping(key, backwards, 0, middle))
            clean, end = (clean, middle) if showing else (middle, end)
        return clean, self._dropping(key, backwards, clean, end)

    def _dropping(self, key: DrawKey, backwards: bool, start: int, end: int) -> Outcome:
        levels = np.full(math.prod(self._base.draws[key].shape), self._rest[key])
        levels[start:end] = LOW + HIGH - self._rest[key]
        return self._at(key, levels[::-1] if backwards else levels)

    def _scattered(self, keys: list[DrawKey]) -> Outcome:
        """With levels that depend only on the number of elements, so both models get the same."""
        counts = {key: math.prod(self._base.draws[key].shape) for key in keys}
        levels = {k: np.random.RandomState(0).uniform(LOW, HIGH, x) for k, x in counts.items()}
        return self._passes.run({**self._rest, **levels})

    def _at(self, key: DrawKey, level: Any, gradients: bool = False) -> Outcome:
        return self._passes.run({**self._rest, key: level}, gradients)

    def _effect(self, outcome: Outcome) -> Array:
        return self._passes.effect(outcome, self._base)
