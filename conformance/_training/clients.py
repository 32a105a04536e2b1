"""Workers that have a target and a recipe: what they are told to build, and what they are asked."""

import dataclasses
import hashlib
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import msgspec

from conformance._core.axes import as_platform, axes_of
from conformance._core.contract import AnyBatch, Array, Arrays, Part, Setup
from conformance._core.errors import Skipped
from conformance._core.masking import mask_secrets
from conformance._core.verdict import Finding
from conformance._io.cache import stable_states
from conformance._io.files import write_failure
from conformance._io.inputs import make_setup
from conformance._io.recipes import Recipe
from conformance._io.runs.checkpoint import State
from conformance._io.runs.run import ReplayReport, Scores
from conformance._io.targets import REFERENCE, KnownTarget
from conformance._runtime.connection import Connection, worker_folder
from conformance._runtime.settings import Settings
from conformance._runtime.spares import Spares
from conformance._runtime.worker.machine import describe_platform
from conformance._runtime.worker.service import Job, Service
from conformance._spec.models import model_of
from conformance._spec.optimizers.check import Update
from conformance._spec.optimizers.update import optimizer_at
from conformance._training.worker.service import TrainingService


class TargetClient(Connection):
    def __init__(
        self,
        service: type[Service],
        target: KnownTarget,
        recipe: Recipe,
        dtype: str,
        settings: Settings,
        scratch: Path,
        spares: Spares | None = None,
        **more: Any,
    ) -> None:
        self.setup = setup_for(target, recipe, dtype, settings)
        job = training_job(target, recipe, self.setup) | more
        # Ranks find each other through their own variables, and a driver may not survive a fork.
        plain = job["ranks"] == 1 and self.setup.device == "cpu" and sys.platform == "linux"
        folder = worker_folder(scratch, target.name)
        super().__init__(target.adapter, service, job, folder, settings, spares if plain else None)

    def introduce(self) -> Job:
        """The run's `device`, `platform` and `versions`."""
        found: Job = super().introduce()
        found["platform"] |= platform_of(self.setup)
        return found | {"device": self.setup.device}


class TrainingClient(TargetClient):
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
        self, batch: AnyBatch, replay: str = "", sketch: bool = False, trace: bool = False
    ) -> Job:
        given = {"batch": batch, "replay": replay, "sketch": sketch, "trace": trace}
        numbers: Job = self.call(f"step {self.count + 1}", "train", **given)
        self.count += 1
        return numbers | {"breaches": msgspec.convert(numbers["breaches"], list[Finding])}

    def evaluate(self, batch: AnyBatch, replay: bool = False) -> tuple[Scores, Array, float]:
        """With its logits and its seconds."""
        found = self.call(f"eval after {self.count} steps", "evaluate", batch=batch, replay=replay)
        return msgspec.convert(found["scores"], Scores), found["logits"], found["seconds"]

    def take_replay(self, cases: bool = False) -> ReplayReport:
        return msgspec.convert(self.call("", "take_replay", cases=cases), ReplayReport)

    def read(self, names: Sequence[str], part: Part = "value") -> Arrays:
        return dict(self.call("reading its tensors", "read", names=names, part=part))

    def read_state(self) -> State:
        """All that a checkpoint holds."""
        setup, model = self.setup, model_of(self.setup)
        parts = Update(optimizer_at(setup, 0)).kept if self.count else ()
        state: State = {"value": self.read(model.tensors)}
        return state | {part: self.read(model.parameters, part) for part in parts}

    def check_graph(self, sizes: tuple[int, int], seed: int, update: bool) -> ReplayReport:
        """It overwrites the weights."""
        given = {"sizes": sizes, "seed": seed, "states": str(stable_states(self.folder.parent))}
        count = self.count if update else None
        found = self.call("the graph check", "check_graph", count=count, **given)
        return msgspec.convert(found, ReplayReport)


_BLOCK_BYTES = 2**20


def setup_for(target: KnownTarget, recipe: Recipe, dtype: str, settings: Settings) -> Setup:
    device = "cpu" if target is REFERENCE else settings.device
    threads = settings.threads_for(processes(target, recipe))
    setup = make_setup(recipe, mode=target.spec.mode, dtype=dtype, device=device, threads=threads)
    channels_last = settings.channels_last and target is not REFERENCE
    repeatable = settings.repeatable or device == "cpu"
    setup = dataclasses.replace(setup, channels_last=channels_last, repeatable=repeatable)
    if setup.model not in target.adapter.models:
        raise Skipped(f"the {target.adapter.name} adapter lacks the model `{setup.model}`.")
    if channels_last and recipe.config:
        raise Skipped("a language model has no channels.")
    for axis in (x for x in axes_of(setup) if x not in target.adapter.axes):
        raise Skipped(f"the {target.adapter.name} adapter lacks the axis `{axis}`.")
    graphs = ""
    if settings.graphs and target.spec.static:
        folder = settings.graphs / target.name / f"{recipe.name}-{dtype}"
        try:
            folder.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise write_failure(folder, error) from None
        graphs = str(folder)
    options = dict(settings.options.get(target.adapter.name, {}))
    return dataclasses.replace(setup, options=options, graph_folder=graphs)


def processes(target: KnownTarget, recipe: Recipe) -> int:
    """The reference works out all ranks' shards in one."""
    return 1 if target is REFERENCE else recipe.parallel.ranks


def training_job(target: KnownTarget, recipe: Recipe, setup: Setup) -> Job:
    return {
        "target": target.name,
        "mode": setup.mode,
        "device": setup.device,
        "setup": dataclasses.asdict(setup),
        "static": target.spec.static,
        "ranks": processes(target, recipe),
    }


def platform_of(setup: Setup) -> dict[str, str]:
    """An option may change the kernels, so each has a pin of its own. A file counts by content."""
    options = {
        f"option {name}": mask_secrets([f"--{name}", _identity(value)])[1]
        for name, value in setup.options.items()
    }
    machine = describe_platform(setup.device, setup.threads, setup.precision or setup.dtype)
    machine |= {} if setup.repeatable else {"deterministic": "no"}
    return machine | as_platform(setup.ranks, setup.accumulation, setup.channels_last) | options


def _identity(value: str) -> str:
    path, digest = Path(value), hashlib.sha256()
    if not path.is_absolute():
        return value
    for file in filter(Path.is_file, [path, *sorted(path.glob("*"))]):
        with file.open("rb") as content:
            while block := content.read(_BLOCK_BYTES):
                digest.update(block)
    return digest.hexdigest()[:16]
