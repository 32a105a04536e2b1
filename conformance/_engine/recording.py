"""Sketches of a run's first steps, in the form that a golden judges."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np
from msgspec.structs import replace

from conformance._core.arrays import Array
from conformance._io.runs.run import Run, Scores
from conformance._io.runs.state import RunState


class Recording:
    """A run that began from another's checkpoint has none."""

    def __init__(self, steps: int, state: RunState) -> None:
        self._steps, self._state = steps, state
        self._rows: dict[str, list[Array]] = {"gradients": [], "logits": []}

    @property
    def wants_sketches(self) -> bool:
        """Of the step that comes next."""
        return len(self._rows["gradients"]) == self._state.step < self._steps

    @property
    def wants_held_out(self) -> bool:
        state = self._state
        due = state.step in (0, self._steps) and not state.first_step
        return due and all(scores.step != state.step for scores in state.held_out)

    def add_sketches(self, sketches: Mapping[str, Array]) -> None:
        for name, row in sketches.items():
            self._rows.setdefault(name, []).append(row)

    def add_held_out(self, scores: Scores, logits: Array) -> None:
        """If the run has been made longer, this replaces its earlier end."""
        self._state.held_out[1:] = [scores]
        self._rows["logits"][1:] = [logits]

    def tensors(self) -> dict[str, Array]:
        return {name: np.array(rows) for name, rows in self._rows.items() if rows}

    def restore(self, tensors: Mapping[str, Array]) -> None:
        if not self._state.first_step:
            self._rows |= {name: list(rows) for name, rows in tensors.items()}

    def part_of(self, run: Run) -> Run | None:
        """If the run has made all of it."""
        steps, held_out = self._steps, self._state.held_out
        if [scores.step for scores in held_out] != [0, steps]:
            return None
        kept = {"parameters": steps + 1, "gradients": steps, "buffers": steps, "logits": 2}
        if any(len(run.tensors[name]) < count for name, count in kept.items()):
            return None
        info = replace(run.info, losses=run.info.losses[:steps], evaluations=held_out)
        return Run(info, {name: run.tensors[name][:count] for name, count in kept.items()})
