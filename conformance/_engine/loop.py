"""The one training loop. The suite gives it one run, and `conformance run` several."""

from collections.abc import Callable, Collection
from contextlib import closing
from operator import methodcaller
from pathlib import Path
from typing import Any, Generic, TypeVar

from conformance._core.contract import Batch
from conformance._engine.recording import Recording
from conformance._engine.workers.clients import TrainingClient
from conformance._io.inputs.feed import Batches, Feed
from conformance._io.runs.checkpoint import State
from conformance._io.runs.state import RunState
from conformance._worker.inputs import StoredBatches
from conformance._worker.service import Job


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

    def train(self, batch: Batch) -> None:
        self.losses.append(self._step(batch, self.state.step in self._replayed)["value"])
        self.state.step += 1

    def evaluate_held_out(self, batch: Batch) -> None:
        # Before training, the running statistics are 0 and 1, and would hide most faults.
        replay = bool(self._replayed and self.state.step)
        self.recording.add_held_out(*self.client.evaluate(batch, replay)[:2])

    def _step(self, batch: Batch, replay: bool, trace: bool = False) -> Job:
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

    def _next(self, batches: Batches) -> Batch:
        return next(batches)

    def _each(self, runs: list[R], action: Callable[[R], Any]) -> object:
        return list(map(action, runs))
