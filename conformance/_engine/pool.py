"""One invocation's runs: each is made once, several at a time, and none outlives it."""

import dataclasses
import hashlib
import threading
from collections.abc import Callable, Hashable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import msgspec
import numpy as np

from conformance._core.contract import Adapter
from conformance._core.errors import CannotJudge
from conformance._engine.progress import Progress
from conformance._engine.workers.clients import TrainingClient
from conformance._engine.workers.process import run_worker
from conformance._engine.workers.settings import Settings
from conformance._engine.workers.setups import platform_of, processes, setup_for, training_job
from conformance._engine.workers.slots import occupy
from conformance._io.files import locked
from conformance._io.inputs import make_inputs
from conformance._io.leftovers import scratch_folder
from conformance._io.recipes import Recipe
from conformance._io.runs.run import Run, RunInfo
from conformance._io.targets import REFERENCE, KnownTarget
from conformance._spec.conventions import Conventions
from conformance._worker.serve import OUTCOME, Job

T = TypeVar("T")


@dataclass(frozen=True)
class Variation:
    """How a reference run departs from the plain one."""

    conventions: Conventions = ()
    noise: float = 0.0
    seed: int = 0


@dataclass(frozen=True)
class RunRequest:
    target: KnownTarget
    recipe: Recipe
    dtype: str
    variation: Variation = dataclasses.field(default_factory=Variation)
    replay: tuple[int, ...] = ()
    """The steps to replay."""
    attempt: int = 0
    """Another number asks for the same run again, in a fresh process."""
    graph: bool = False
    """Whether it ends with a step from the stable state."""

    def __str__(self) -> str:
        return f"{self.target.name} / {self.recipe.name} / {self.dtype}"


class Pool:
    """Processes that are given the same `scratch` folder share their runs and the cores."""

    def __init__(self, settings: Settings, progress: Progress, scratch: Path | None = None) -> None:
        self.settings = settings
        self._owned = ExitStack()
        self.scratch = scratch or self._owned.enter_context(scratch_folder())
        self.progress = progress
        self._threads = ThreadPoolExecutor(settings.workers)
        self._training_slots = settings.training_slots
        self._tasks: dict[Hashable, Future[Any]] = {}
        self._remotes: dict[TrainingClient, str] = {}
        self._stages: dict[str, str] = {}
        self._stop = threading.Event()

    def __enter__(self) -> "Pool":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._stop.set()
        for remote in self._remotes.copy():
            remote.link.kill()
        self._threads.shutdown(cancel_futures=True)
        self._owned.close()

    def start(self, *requests: RunRequest) -> None:
        for request in requests:
            self.begin(request, partial(self._train, request))

    def run(self, request: RunRequest) -> Run:
        return self.result(self.begin(request, partial(self._train, request)))

    def begin(self, key: Hashable, work: Callable[[], T]) -> Future[T]:
        """Queue the work, once for each key. It must not wait for other work of this pool's."""
        if key not in self._tasks:
            self._tasks[key] = self._threads.submit(work)
        return self._tasks[key]

    def result(self, task: Future[T]) -> T:
        try:
            while wait([task], timeout=0.25).not_done:
                stages = self._stages | {name: x.stage for x, name in self._remotes.copy().items()}
                self.progress.show("; ".join(f"{name}: {x}" for name, x in stages.items()))
        finally:
            self.progress.clear()
        return task.result()

    def wait(self) -> None:
        """Until no work is left."""
        wait(self._tasks.values())

    @contextmanager
    def remote(self, request: RunRequest) -> Iterator[TrainingClient]:
        """A worker to drive step by step, once the machine has room for it."""
        target, recipe = request.target, request.recipe
        with (
            self.occupy(processes(target, recipe)),
            closing(
                TrainingClient(target, recipe, request.dtype, self.settings, self.scratch)
            ) as remote,
        ):
            self._remotes[remote] = f"{request} / resume"
            try:
                if self._stop.is_set():
                    raise CannotJudge("interrupted.")
                remote.introduce()
                yield remote
            finally:
                del self._remotes[remote]

    def inputs_digest(self, recipe: Recipe) -> str:
        return (self.inputs_folder(recipe) / "digest").read_text()

    def inputs_folder(self, recipe: Recipe) -> Path:
        """It holds the recipe's inputs, which are made once."""
        sources = repr((recipe.digest, recipe.data.path, recipe.init.weights))
        folder = self.scratch / hashlib.sha256(sources.encode()).hexdigest()[:16]
        with locked(folder):
            if not (folder / "digest").exists():
                inputs = make_inputs(recipe)
                try:
                    inputs.save(folder)
                except OSError as error:
                    raise CannotJudge(
                        f"cannot write to {folder}: {error.strerror}. Set TMPDIR to another place."
                    ) from None
                (folder / "digest").write_text(inputs.digest())
        return folder

    def occupy(self, workers: int, training: bool = True) -> AbstractContextManager[None]:
        """Wait until the machine has room for so many more. Nothing inside may ask for more."""
        among = self._training_slots if training else self.settings.slots
        return occupy(self.scratch / "slots", workers, among, self._stop)

    def perform(self, adapter: Adapter, job: Job, folder: Path, label: str) -> Any:
        """Do the job in a worker, unless some process has already done it in that folder."""

        def report(stage: str) -> None:
            self._stages[label] = stage

        with locked(folder), ExitStack() as stack:
            if not (folder / OUTCOME).exists():
                stack.enter_context(self.occupy(job.get("ranks", 1)))
            try:
                return run_worker(adapter, job, folder, self.settings, self._stop, report)
            finally:
                self._stages.pop(label, None)

    def _train(self, request: RunRequest) -> Run:
        target, recipe, settings = request.target, request.recipe, self.settings
        python = settings.interpreter(target.adapter)
        setup = setup_for(target, recipe, request.dtype, settings)
        identity = {
            "target": target.name,
            "recipe": recipe.name,
            "recipe_digest": recipe.digest,
            "inputs_digest": self.inputs_digest(recipe),
            "dtype": request.dtype,
            "device": setup.device,
        }
        job = training_job(target, recipe, setup) | {
            "inputs": str(self.inputs_folder(recipe)),
            "replay": request.replay,
            "graph": request.graph and {"seed": recipe.seed, "scratch": str(self.scratch)},
            "options": dataclasses.asdict(request.variation) if target is REFERENCE else {},
        }
        key = hashlib.sha256(repr((python, identity, job, request.attempt)).encode()).hexdigest()[
            :16
        ]
        folder = self.scratch / f"{target.name}-{key}"
        label = f"{request}{' / perturbed' if request.variation.noise else ''}"
        result = self.perform(target.adapter, job, folder, label)
        result["platform"] |= platform_of(setup)
        with np.load(folder / "tensors.npz") as tensors:
            return Run(msgspec.convert(identity | result, RunInfo), dict(tensors))
