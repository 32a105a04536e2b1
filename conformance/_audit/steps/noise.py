"""How far a run of the trusted command with noise lies from the one without."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from conformance._audit.steps.assembly import renamed_table
from conformance._audit.steps.gaps import Moves, before_clipping
from conformance._audit.worker.recording.moments import COUNT, distance
from conformance._audit.worker.recording.record import Arrays, Step
from conformance._judge.steps import norm

_Table = dict[str, float]


@dataclass
class Noise:
    """In one step."""

    applied: _Table = field(default_factory=dict)
    unclipped: _Table = field(default_factory=dict)
    """By parameter, the norm of its gradient's change."""
    new: _Table = field(default_factory=dict)
    settled: _Table = field(default_factory=dict)
    """The root mean square of its update's."""
    values: _Table = field(default_factory=dict)
    slopes: _Table = field(default_factory=dict)
    """By a module's input or output, the relative change."""
    reseeded: bool = False

    def renamed(self, names: Mapping[str, str]) -> "Noise":
        tables = ("applied", "unclipped", "new", "settled")
        return replace(self, **{k: renamed_table(getattr(self, k), names) for k in tables})  # type: ignore[arg-type]


def measure_noise(probe: Sequence[Step], trusted: Sequence[Step], dtype: str) -> list[Noise]:
    count = min(len(probe), len(trusted))
    with np.errstate(all="ignore"):
        return [_in_last(probe[: i + 1], trusted[: i + 1], dtype) for i in range(count)]


def _in_last(probe: Sequence[Step], trusted: Sequence[Step], dtype: str) -> Noise:
    moved, step = probe[-1], trusted[-1]
    noise = Noise(reseeded=moved.reseeded)
    noise.applied = _changes(moved.applied, step.applied)
    noise.unclipped = _changes(before_clipping(moved).applied, before_clipping(step).applied)
    for key, name in ((key, name) for key in ("new", "settled") for name in step.old):
        moves = Moves(name, key, probe, trusted, dtype)
        # Where few gradients agree, those that do are no fair sample.
        kept = moves.kept if 4 * moves.kept.sum() > moves.kept.size else np.ones_like(moves.kept)
        getattr(noise, key)[name] = moves.beyond_rounding(kept) / math.sqrt(kept.sum())
    noise.values = _distances(moved.values, step.values)
    noise.slopes = _distances(moved.slopes, step.slopes)
    return noise


def _changes(moved: Arrays, given: Arrays) -> _Table:
    return {k: norm(moved.get(k, 0) - given.get(k, 0)) for k in given | moved}


def _distances(moved: Arrays, given: Arrays) -> _Table:
    """A router's flipped choice gives an expert other tokens."""
    both = {k: x for k, x in given.items() if k in moved}
    return {
        k: distance(moved[k], x) if moved[k][COUNT] == x[COUNT] else math.inf
        for k, x in both.items()
    }
