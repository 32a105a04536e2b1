"""A worker that stays, as its parent drives it."""

from __future__ import annotations

import tempfile
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, Literal

from conformance._core.arrays import Array, Arrays
from conformance._core.contract import Batch, Part
from conformance._engine.workers import process
from conformance._engine.workers.connection import Connection
from conformance._engine.workers.settings import Settings
from conformance._engine.workers.setups import platform_of, setup_for, training_job
from conformance._io.recipes import Recipe
from conformance._io.targets import KnownTarget
from conformance._worker.serve import Job
from conformance._worker.trainers.parallel import flatten


class Client:
    """Of an `Actor`, which starts at once. `introduce` comes first."""

    def __init__(
        self,
        target: KnownTarget,
        recipe: Recipe,
        dtype: str,
        settings: Settings,
        scratch: Path,
        more: Job | None = None,
    ) -> None:
        self.setup = setup_for(target, recipe, dtype, settings)
        self.is_sound = True
        """False once the worker has raised or died."""
        self._adapter, self._settings = target.adapter, settings
        self._folder = Path(tempfile.mkdtemp(prefix=f"{target.name}-", dir=scratch))
        job = training_job(target, recipe, self.setup) | (more or {})
        self.link = Connection(target.adapter, job, self._folder, settings)

    @property
    def stage(self) -> str:
        return process.stage(self._folder)

    def introduce(self) -> Job:
        """The run's `device`, `platform` and `versions`."""
        setup, found = self.setup, self._unwrap(self.link.ask(None, {})[0])
        found["platform"] |= platform_of(setup)
        return found | {"device": setup.device}

    def close(self) -> None:
        self.link.close()

    def ask(self, stage: str, action: str, arrays: Arrays, **more: Any) -> tuple[Job, Arrays]:
        outcome, results = self.link.ask({"stage": stage, "action": action, **more}, arrays)
        return self._unwrap(outcome), results

    def _unwrap(self, outcome: Job) -> Job:
        self.is_sound = self.is_sound and not {"raised", "died"} & set(outcome)
        return dict(process.unwrap(outcome, self._adapter, self._folder, self._settings))


class TrainingClient(Client):
    """Of a trainer. `load` comes second."""

    count = 0
    """The updates so far."""

    def load(self, count: int, state: Mapping[Part, Mapping[str, Array]]) -> None:
        self.ask("loading", "load", flatten(state), count=count)
        self.count = count

    def scaling(self) -> Job | None:
        """The state of its loss scaling, if it has one and can tell it."""
        return self.ask("reading its loss scale", "scaling", {})[0] or None

    def resume_scaling(self, state: Job) -> None:
        self.ask("loading", "resume_scaling", {}, state=state)

    def train(
        self,
        batch: Batch,
        replay: Literal["step", "update", ""] = "",
        sketch: bool = False,
        trace: bool = False,
    ) -> tuple[Job, Arrays]:
        """The loss as `value`, `seconds` perhaps `replay` and `traced`; and the sketches."""
        stage = f"step {self.count + 1}"
        reply = self.ask(stage, "train", batch._asdict(), replay=replay, sketch=sketch, trace=trace)
        self.count += 1
        return reply

    def evaluate(self, batch: Batch, replay: bool = False) -> tuple[Job, Array]:
        """The scores as `value`, `seconds` and perhaps `replay`; and the logits."""
        stage = f"eval after {self.count} steps"
        numbers, arrays = self.ask(stage, "evaluate", batch._asdict(), replay=replay)
        return numbers, arrays["logits"]

    def read(self, names: Iterable[str], part: Part = "value") -> Arrays:
        return self.ask("reading its tensors", "read", {}, names=list(names), part=part)[1]

    def sketch(self) -> Arrays:
        return self.ask("reading its tensors", "sketch", {})[1]

    def conclude(self) -> Job:
        """The run's `state_checksum` and `evidence`."""
        return self.ask("proving its mode", "conclude", {})[0]

    def check_graph(self, sizes: tuple[int, int], seed: int, update: bool) -> Job:
        """It overwrites the weights."""
        given = {"sizes": sizes, "seed": seed, "scratch": str(self._folder.parent)}
        count = self.count if update else None
        return self.ask("the graph check", "check_graph", {}, count=count, **given)[0]
