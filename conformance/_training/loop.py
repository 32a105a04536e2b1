"""The one training loop. The suite gives it one run, and `conformance run` several."""

from collections.abc import Callable, Collection, Mapping
from contextlib import closing
from operator import methodcaller
from pathlib import Path
from typing import Any, Generic, TypeVar

import numpy as np
from msgspec.structs import replace

from conformance._core.contract import AnyBatch, Array
from conformance._io.inputs.feed import Batches, Feed
from conformance._io.runs.checkpoint import State
from conformance._io.runs.run import Run, Scores
from conformance._io.runs.state import RunState
from conformance._runtime.worker.service import Job
from conformance._training.clients import TrainingClient
from conformance._training.worker.inputs import StoredBatches


class Recording:
    """The sketches and scores that a golden judges. A run from another's checkpoint has none."""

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


class TargetRun:
    """One target on its way through a recipe. Its first `golden_steps` are recorded."""

    client: TrainingClient

    def __init__(self, golden_steps: int, state: RunState, replayed: Collection[int] = ()) -> None:
        self.state, self.recording = state, Recording(golden_steps, state)
        self.losses: list[float] = []
        self._replayed = replayed

    def begin(self, client: TrainingClient, tensors: State | Path) -> None:
        self.client = client
        client.load(self.state.step, tensors)
        if not self.state.step:
            self.recording.add_sketches(client.call("reading its tensors", "sketch"))

    def train(self, batch: AnyBatch) -> None:
        self.losses.append(self._step(batch, self.state.step in self._replayed)["value"])
        self.state.step += 1

    def evaluate_held_out(self, batch: AnyBatch) -> None:
        # Before training, the running statistics are 0 and 1, and would hide most faults.
        replay = bool(self._replayed and self.state.step)
        self.recording.add_held_out(*self.client.evaluate(batch, replay)[:2])

    def _step(self, batch: AnyBatch, replay: bool, trace: bool = False) -> Job:
        numbers = self.client.train(batch, "step" * replay, self.recording.wants_sketches, trace)
        self.recording.add_sketches(numbers["sketches"])
        self.state.breaches = self.state.breaches or numbers["breaches"]
        return numbers


R = TypeVar("R", bound=TargetRun)


class TrainingLoop(Generic[R]):
    """Every run gets each batch before any gets the next. One that resumes later waits."""

    def __init__(self, runs: list[R], feed: Feed | StoredBatches, steps: int) -> None:
        self._runs, self._feed, self._steps = runs, feed, steps
        self._done = min((x.state.step for x in runs), default=0)

    def run(self) -> None:
        with closing(self._feed.training(self._done, self._steps)) as batches:
            self._between_steps()
            while self._done < self._steps and self._runs:
                self._each(self._due(), methodcaller("train", self._next(batches)))
                self._done += 1
                self._between_steps()

    def _due(self) -> list[R]:
        return [x for x in self._runs if x.state.step == self._done]

    def _between_steps(self) -> None:
        if lacking := [x for x in self._due() if x.recording.wants_held_out]:
            self._each(lacking, methodcaller("evaluate_held_out", self._feed.held_out()))

    def _next(self, batches: Batches) -> AnyBatch:
        return next(batches)

    def _each(self, runs: list[R], action: Callable[[R], Any]) -> object:
        return list(map(action, runs))
