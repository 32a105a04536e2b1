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

from conformance._core import errors
from conformance._core.contract import Arrays
from conformance._core.errors import CannotJudge
from conformance._io.files import locked
from conformance._io.inputs import make_inputs
from conformance._io.leftovers import scratch_folder
from conformance._io.recipes import Recipe
from conformance._io.runs.run import Run, RunInfo
from conformance._io.runs.state import RunState
from conformance._io.targets import REFERENCE, KnownTarget
from conformance._runtime.connection import Connection
from conformance._runtime.progress import Progress
from conformance._runtime.settings import Settings
from conformance._runtime.slots import occupy
from conformance._runtime.spares import Spares
from conformance._runtime.worker.channel import load_message, save_message
from conformance._runtime.worker.service import Job
from conformance._spec.conventions import Conventions
from conformance._training.clients import TrainingClient, processes, setup_for
from conformance._training.loop import TargetRun, TrainingLoop
from conformance._training.worker.inputs import StoredBatches

T = TypeVar("T")
C = TypeVar("C", bound=Connection)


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
        self._spares = self._owned.enter_context(closing(Spares(settings.workers)))
        self._training_slots = settings.training_slots
        self._tasks: dict[Hashable, Future[Any]] = {}
        self._connections: dict[Connection, str] = {}
        self._stop = threading.Event()

    def __enter__(self) -> "Pool":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._stop.set()
        for connection in self._connections.copy():
            connection.kill()
        self._threads.shutdown(cancel_futures=True)
        self._owned.close()

    def start(self, *requests: RunRequest) -> None:
        for request in requests:
            self.begin(request, partial(self._run, request))

    def run(self, request: RunRequest) -> Run:
        return self.result(self.begin(request, partial(self._run, request)))

    def begin(self, key: Hashable, work: Callable[[], T]) -> Future[T]:
        """Queue the work, once for each key. It must not wait for other work of this pool's."""
        if key not in self._tasks:
            self._tasks[key] = self._threads.submit(work)
        return self._tasks[key]

    def result(self, task: Future[T]) -> T:
        self.progress.wait(
            [task], lambda: {k: x.stage for x, k in self._connections.copy().items()}
        )
        return task.result()

    def wait(self) -> None:
        """Until no work is left."""
        wait(self._tasks.values())

    @contextmanager
    def watching(self, connection: C, label: str) -> Iterator[C]:
        """Show its progress, end it if the pool is closed, and close it afterwards."""
        with closing(connection):
            self._connections[connection] = label
            try:
                if self._stop.is_set():
                    raise CannotJudge("interrupted.")
                yield connection
            finally:
                del self._connections[connection]

    @contextmanager
    def client(self, request: RunRequest, label: str) -> Iterator[TrainingClient]:
        """A worker to drive step by step, once the machine has room for it."""
        target, recipe = request.target, request.recipe
        options = dataclasses.asdict(request.variation) if target is REFERENCE else {}
        # Forked workers share a hash seed and addresses, which could make a run seem repeatable.
        spares = None if request.attempt else self._spares
        given = target, recipe, request.dtype, self.settings, self.scratch, spares
        with (
            self.occupy(processes(target, recipe)),
            self.watching(TrainingClient(*given, options=options), label) as client,
        ):
            yield client

    def inputs_digest(self, recipe: Recipe) -> str:
        return (self.inputs_folder(recipe) / "digest").read_text()

    def inputs_folder(self, recipe: Recipe) -> Path:
        """It holds the recipe's inputs, which are made once."""
        folder = self.scratch / _key(*_sources(recipe))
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

    def once(self, name: str, work: Callable[[], Any]) -> Any:
        """Its result or its error, which all processes that share the scratch folder get."""
        path = self.scratch / name / "outcome"
        with locked(path.parent):
            if not path.exists():
                try:
                    save_message(path, {"result": work()})
                except CannotJudge as error:
                    if self._stop.is_set():
                        raise CannotJudge("interrupted.") from None
                    save_message(path, {"error": type(error).__name__, "text": str(error)})
        if "error" in (outcome := load_message(path)):
            raise getattr(errors, outcome["error"], CannotJudge)(outcome["text"])
        return outcome["result"]

    def _run(self, request: RunRequest) -> Run:
        target, recipe = request.target, request.recipe
        python = self.settings.interpreter(target.adapter)
        identity = {
            "target": target.name,
            "recipe": recipe.name,
            "recipe_digest": recipe.digest,
            "dtype": request.dtype,
            "model": recipe.model.name,
            "config": recipe.config,
        }
        setup = setup_for(target, recipe, request.dtype, self.settings)
        asked = request.variation, request.replay, request.attempt, request.graph
        key = _key(python, identity, _sources(recipe), setup, asked)
        found, tensors = self.once(f"run-{target.name}-{key}", partial(self._train, request))
        identity["inputs_digest"] = self.inputs_digest(recipe)
        return Run(msgspec.convert(identity | found, RunInfo), tensors)

    def _train(self, request: RunRequest) -> tuple[Job, Arrays]:
        recipe = request.recipe
        label = f"{request}{' / perturbed' if request.variation.noise else ''}"
        with self.client(request, label) as client:
            # They are made while the worker imports its framework.
            folder = self.inputs_folder(recipe)
            found, feed = client.introduce(), StoredBatches(folder)
            run = TargetRun(recipe.steps, RunState(), request.replay)
            run.begin(client, folder)
            TrainingLoop([run], feed, recipe.steps).run()
            found |= client.call("proving its mode", "conclude") | {"losses": run.losses}
            found |= {"evaluations": run.state.held_out, "breaches": run.state.breaches}
            found["replay"] = replay = client.take_replay(cases=True) if request.replay else None
            # With every layer tapped, a fault that replay has placed needs no other check.
            if request.graph and not (replay and replay.findings and not replay.derived):
                sizes = len(next(feed.training())[0]), len(feed.held_out()[0])
                found["graph"] = client.check_graph(sizes, recipe.seed, update=not replay)
        return msgspec.to_builtins(found, builtin_types=[np.ndarray]), run.recording.tensors()


def _sources(recipe: Recipe) -> tuple[object, ...]:
    return recipe.digest, recipe.data.path, recipe.data.tokenizer, recipe.init.weights


def _key(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:16]
