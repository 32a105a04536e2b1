"""Training passes with chosen random numbers, and what each changes at the model's points."""

from collections.abc import Callable, Collection, Mapping
from typing import Any, NamedTuple

import numpy as np

from conformance._core.contract import Array, Arrays
from conformance._port.worker.draws import Draw, DrawKey, Levels, SteeredDraws
from conformance._port.worker.masks import find_cutoff
from conformance._port.worker.runner import Runner
from conformance._port.worker.training import condense
from conformance._spec.sketch import WIDTH

FAINT = 2.0**-17
"""Of a point's largest value. A smaller change may be rounding: it is 128 roundoffs of float32."""


class WatchedPoint(NamedTuple):
    name: str
    shape: list[int]
    axes: list[int]
    trusted_shape: list[int]
    """With `axes`, if there are any, it lays a value out as the trusted model does."""


class Outcome(NamedTuple):
    values: Arrays
    draws: dict[DrawKey, Draw]
    alive: tuple[int, int]
    """How many elements of the gradients, and of the values, are neither zero nor NaN."""

    def equals(self, other: "Outcome") -> bool:
        return self.values.keys() == other.values.keys() and all(
            np.array_equal(x, other.values[name], equal_nan=True) for name, x in self.values.items()
        )


class SteeredPasses:
    """Each layer with weights hands on its `given` value, so a mask's effect stays near it."""

    def __init__(
        self,
        runner: Runner,
        batch: Arrays,
        points: list[WatchedPoint],
        given: Arrays,
        rewind: Callable[[], None],
    ) -> None:
        self._runner, self._batch, self._given, self._rewind = runner, batch, given, rewind
        self.points, self.draws = points, SteeredDraws(runner.model)
        self.dropping = set(runner.kept_in_eval)
        """The random modules that train in these passes."""
        self._watched = {x.name: x.shape for x in points if x.name not in given}
        self._cutoffs: dict[str, float] = {}
        self._scales: dict[str, float] = {}

    def idle(self) -> Outcome:
        """With the random modules in eval, as in a replay. It comes first, and sets the scales."""
        found = self._run({}, (), {}, False)
        for name, x in found.values.items():
            self._cutoffs[name] = find_cutoff(x) or np.inf
            self._scales[name] = float(np.abs(self._ordinary(name, x)).max(initial=0)) or 1.0
        return found

    def run(self, levels: Levels, gradients: bool = False, watch_state: bool = False) -> Outcome:
        return self._run(levels, self.dropping, self._gradients() if gradients else {}, watch_state)

    def change(self, index: int, found: Outcome, base: Outcome | None) -> Array:
        """At one point, in the trusted layout and in units of its largest value."""
        point = self.points[index]
        change = self._scaled(point, found) - (self._scaled(point, base) if base else 0)
        change = change.transpose(point.axes) if point.axes else change
        return np.where(np.abs(change) > FAINT, change, 0).reshape(point.trusted_shape)

    def effect(self, found: Outcome, base: Outcome | None = None) -> Array:
        """A row for each point: the sketch of its change, and how many elements have changed."""
        rows = np.zeros((len(self.points), WIDTH + 1))
        for index, point in enumerate(self.points):
            value = found.values.get(point.name, 0)
            if base is None or not np.array_equal(value, base.values.get(point.name, 0)):
                change = self.change(index, found, base)
                rows[index] = *(condense(change) / WIDTH**0.5), np.count_nonzero(change)
        return rows

    def _run(
        self, levels: Levels, dropping: Collection[str], gradients: Arrays, watch_state: bool
    ) -> Outcome:
        self._rewind()
        self.draws.start(levels, watch_state)
        found = self._runner.spliced(self._batch, self._given, self._watched, gradients, dropping)
        alive = (_alive(found.gradients), _alive(found.values)) if gradients else (0, 0)
        return Outcome(found.values, self.draws.made, alive)

    def _gradients(self) -> Arrays:
        """Only where a draw can show first, which spares the backward pass of most layers."""
        entered = {name.rsplit("/", 3)[0] for name in self._watched} - self.dropping
        points = (x for x in self.points if x.name.rsplit("/", 3)[0] not in entered)
        shapes = self._watched | {x.name: x.shape for x in points}
        random = np.random.default_rng(0)
        return {name: random.random(shape, np.float32) for name, shape in shapes.items()}

    def _scaled(self, point: WatchedPoint, outcome: Outcome) -> Any:
        """Zeros if the pass did not reach it, as in a layer that is skipped."""
        x = outcome.values.get(point.name)
        if x is None or list(x.shape) != point.shape:
            return np.zeros(point.shape)
        return self._ordinary(point.name, x) / self._scales.get(point.name, 1.0)

    def _ordinary(self, name: str, x: Array) -> Array:
        """With zeros for NaN, and for the elements of an attention mask."""
        return np.where(np.abs(x) < self._cutoffs.get(name, np.inf), x, 0).astype(np.float64)


def _alive(arrays: Mapping[str, Array]) -> int:
    return sum(int(np.count_nonzero(np.abs(x) > 0)) for x in arrays.values())
