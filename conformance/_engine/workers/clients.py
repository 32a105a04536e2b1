"""Connections to workers that have a target and a recipe."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import msgspec

from conformance._core.arrays import Array, Arrays
from conformance._core.contract import Batch, Part
from conformance._core.verdict import Finding
from conformance._engine.workers.connection import Connection, worker_folder
from conformance._engine.workers.settings import Settings
from conformance._engine.workers.setups import platform_of, setup_for, training_job
from conformance._io.recipes.schema import Recipe
from conformance._io.runs.checkpoint import State
from conformance._io.runs.run import ReplayReport, Scores
from conformance._io.targets import KnownTarget
from conformance._spec.models import find_model
from conformance._spec.optimizers.check import Update
from conformance._spec.optimizers.update import optimizer_at
from conformance._worker.service import Job, Service
from conformance._worker.training import TrainingService


class Client(Connection):
    def __init__(
        self,
        service: type[Service],
        target: KnownTarget,
        recipe: Recipe,
        dtype: str,
        settings: Settings,
        scratch: Path,
        **more: Any,
    ) -> None:
        self.setup = setup_for(target, recipe, dtype, settings)
        job = training_job(target, recipe, self.setup) | more
        super().__init__(
            target.adapter, service, job, worker_folder(scratch, target.name), settings
        )

    def introduce(self) -> Job:
        """The run's `device`, `platform` and `versions`."""
        found: Job = super().introduce()
        found["platform"] |= platform_of(self.setup)
        return found | {"device": self.setup.device}


class TrainingClient(Client):
    """Of a `TrainingService`. `load` comes second."""

    count = 0
    """The updates so far."""

    def __init__(self, *arguments: Any, **more: Any) -> None:
        super().__init__(TrainingService, *arguments, **more)

    def load(self, count: int, state: State | Path) -> None:
        given = str(state) if isinstance(state, Path) else state
        self.call("loading", "load", count=count, state=given)
        self.count = count

    def train(
        self, batch: Batch, replay: str = "", sketch: bool = False, trace: bool = False
    ) -> Job:
        given = {"batch": batch, "replay": replay, "sketch": sketch, "trace": trace}
        numbers: Job = self.call(f"step {self.count + 1}", "train", **given)
        self.count += 1
        return numbers | {"breaches": msgspec.convert(numbers["breaches"], list[Finding])}

    def evaluate(self, batch: Batch, replay: bool = False) -> tuple[Scores, Array, float]:
        """With its logits and its seconds."""
        found = self.call(f"eval after {self.count} steps", "evaluate", batch=batch, replay=replay)
        return msgspec.convert(found["scores"], Scores), found["logits"], found["seconds"]

    def take_replay(self, cases: bool = False) -> ReplayReport:
        return msgspec.convert(self.call("", "take_replay", cases=cases), ReplayReport)

    def read(self, names: Sequence[str], part: Part = "value") -> Arrays:
        return dict(self.call("reading its tensors", "read", names=names, part=part))

    def read_state(self) -> State:
        """All that a checkpoint holds."""
        setup, model = self.setup, find_model(self.setup.model)
        parts = Update(optimizer_at(setup, 0)).kept if self.count else ()
        state: State = {"value": self.read(model.tensors)}
        return state | {part: self.read(model.parameters, part) for part in parts}

    def check_graph(self, sizes: tuple[int, int], seed: int, update: bool) -> ReplayReport:
        """It overwrites the weights."""
        given = {"sizes": sizes, "seed": seed, "scratch": str(self.folder.parent)}
        count = self.count if update else None
        found = self.call("the graph check", "check_graph", count=count, **given)
        return msgspec.convert(found, ReplayReport)
