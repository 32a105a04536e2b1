"""The clauses that a worker tries on one small trainer.

Each returns what it saw. It raises `Broken` for a fault, and `Unavailable` for a lack.
"""

import dataclasses
import importlib
import sys
import traceback
from collections.abc import Iterable
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from conformance._core.contract import (
    AnyBatch,
    Array,
    Batch,
    Environment,
    Evaluation,
    Part,
    Refused,
    Setup,
    Taps,
    Unavailable,
)
from conformance._core.text import some
from conformance._runtime.worker.service import Job, Service
from conformance._spec.models import model_of
from conformance._spec.reference import trainer as reference
from conformance._training.worker.inputs import StoredBatches, stored_weights

_METHODS = ("load", "read", "train_step", "evaluate", "evidence")


class Broken(Exception):
    pass


def require(holds: object, message: str) -> None:
    if not holds:
        raise Broken(message)


class Clauses:
    def __init__(self, job: Job, setup: Setup) -> None:
        self._job, self._setup = job, setup
        self._model, self._weights = model_of(setup), stored_weights(job["inputs"])
        self._batch = next(StoredBatches(job["inputs"]).training())
        self.trainer: Any = None

    def imports(self) -> str:
        package, framework = self._job["entry"], self._job["requires"]
        present = framework in sys.modules
        importlib.import_module(package)
        require(
            present or framework not in sys.modules,
            f"importing {package} imports {framework}. Import that only in the adapter's `module`.",
        )
        for name in ("environment", "build"):
            require(hasattr(self._module, name), f"{self._job['module']} has no `{name}`.")
        return "the declaration imports no framework"

    def environment(self) -> str:
        found, name = (
            self._module.environment(self._setup.mode, self._setup.device),
            self._job["name"],
        )
        require(isinstance(found, Environment), "environment() must return an `Environment`.")
        require(name in found.versions, f"`versions` must hold the framework's under {name!r}.")
        for key, value in (found.versions | found.platform).items():
            require(isinstance(value, str), f"{key!r} is a {type(value).__name__}: make it a str.")
        return f"{name} {found.versions[name]}"

    def device(self) -> str:
        try:
            self._module.environment(self._setup.mode, "cuda:99")
        except (Refused, Unavailable):
            return "a device that is not there is turned down"
        raise Broken("environment() accepts the device cuda:99. Raise `Refused` or `Unavailable`.")

    def build(self) -> str:
        trainer = self._module.build(self._setup)
        for name in _METHODS:
            require(hasattr(trainer, name), f"the trainer that build() returns has no `{name}`.")
        trainer.load(self._copy_of_weights(), {})
        self.trainer = trainer
        return "builds and loads"

    def tensors(self) -> str:
        given = self._copy_of_weights()
        self.trainer.load(given, {})
        self._require_equal(self._weights, "value", "is not what load() was given")
        for array in given.values():
            array += 1
        self._require_equal(self._weights, "value", "shares memory with load()'s argument. Copy it")
        last = self._model.parameters[-1]
        self.trainer.load({last: given[last]}, {})
        partly = self._weights | {last: given[last]}
        self._require_equal(partly, "value", f"is wrong after a load() of {last} alone")
        self.trainer.load(self._copy_of_weights(), {})
        return f"{len(given)} tensors read back as they were loaded"

    def velocities(self) -> str:
        given = {name: self._weights[name] for name in self._model.parameters}
        zeros = {name: np.zeros_like(x) for name, x in given.items()}
        self._require_equal(zeros, "velocity", "must be zeros before the first step")
        self.trainer.load({}, {name: x.copy() for name, x in given.items()})
        self._require_equal(given, "velocity", "is not what load() was given")
        self.trainer.load({}, zeros)
        return "they start at zero, and can be loaded"

    def train_step(self) -> str:
        before, batch = self._state(self._model.tensors), Batch(*(x.copy() for x in self._batch))
        loss = self.trainer.train_step(batch)
        require(type(loss) is float, f"train_step() returns a {type(loss).__name__}, not a float.")
        same = all(map(np.array_equal, batch, self._batch))
        require(same, "train_step() changes the batch that it is given. Copy it.")
        self._state(self._model.parameters, "gradient")
        if still := set(before) - set(self._changed(before)):
            raise Broken(f"train_step() leaves {some(x for x in before if x in still)} unchanged.")
        return "it moves every tensor, and leaves gradients"

    def evaluate(self) -> str:
        before = self._state(self._model.tensors)
        self._require_evaluation(self._batch)
        if changed := self._changed(before):
            raise Broken(f"evaluate() changes {some(changed)}. Use the running statistics.")
        return "it changes nothing"

    def batch_size(self) -> str:
        shorter = Batch(*(x[1:] for x in self._batch))
        self.trainer.train_step(shorter)
        self._require_evaluation(shorter)
        return "a shorter batch works"

    def taps(self) -> str:
        theirs, right = reference.build(self._setup), Taps()
        theirs.load(self._weights, {})
        theirs.train_step(self._batch, right)
        before, trained, evaluated = self._state(self._model.parameters), Taps(), Taps()
        velocities = self._state(self._model.parameters, "velocity")
        self.trainer.train_step(self._batch, trained)
        moved = self._changed(before) or self._changed(velocities, "velocity")
        if self._job["static"]:
            require(not moved, "a static mode's tapped step is a rehearsal: skip the update.")
        else:
            require(moved, "an eager mode's tapped step must make the update too.")
        self.trainer.evaluate(self._batch, evaluated)
        lacks = []
        for what, found in (
            ("outputs", trained.outputs),
            ("gradients", trained.gradients),
            ("outputs in eval", evaluated.outputs),
        ):
            for name, array in found.items():
                require(
                    name in right.outputs, f"the taps' {what} hold {name!r}, which is no layer."
                )
                self._require_like(array, right.outputs[name], f"{name} in the taps' {what}")
            if hidden := [name for name in right.outputs if name not in found]:
                lacks.append(f"the {what} of {some(hidden)}")
        if lacks:
            raise Unavailable(f"its taps lack {'; '.join(lacks)}. Replay is blunter there.")
        return f"outputs and gradients of all {len(right.outputs)} layers"

    def evidence(self) -> str:
        found = self.trainer.evidence()
        require(isinstance(found, str) and found, "evidence() must return a sentence.")
        return str(found)

    def graphs(self) -> str:
        if not self._job["static"]:
            return "an eager mode has none"
        if not (written := sorted(x.name for x in Path(self._setup.graph_folder).iterdir())):
            raise Unavailable("it writes nothing to `setup.graph_folder`, for --dump-graph.")
        return some(written)

    def resume(self) -> str:
        if not hasattr(self.trainer, "resume"):
            raise Unavailable("its trainer has no `resume`, so it cannot go on from a checkpoint.")
        return "its trainer has it"

    def float64(self) -> str:
        trainer = self._module.build(dataclasses.replace(self._setup, dtype="float64"))
        trainer.load(self._copy_of_weights(), {})
        for name in self._model.tensors:
            found = trainer.read(name).dtype
            require(found == "float64", f"{name} is {found} in float64. Cast it in load().")
        return "float32 weights load as float64"

    @cached_property
    def _module(self) -> Any:
        return importlib.import_module(self._job["module"])

    def _copy_of_weights(self) -> dict[str, Array]:
        return {name: x.copy() for name, x in self._weights.items()}

    def _state(self, names: Iterable[str], part: Part = "value") -> dict[str, Array]:
        state = {}
        for name in names:
            array = self.trainer.read(name, part)
            self._require_like(array, self._weights[name], f"read({name!r}, {part!r})")
            state[name] = array.copy()
        return state

    def _changed(self, before: dict[str, Array], part: Part = "value") -> list[str]:
        now = self._state(before, part)
        return [name for name in before if not np.array_equal(before[name], now[name])]

    def _require_equal(self, wanted: dict[str, Array], part: Part, fault: str) -> None:
        for name in self._changed(wanted, part):
            raise Broken(f"read({name!r}, {part!r}) {fault}.")

    def _require_like(self, found: Any, right: Array, what: str) -> None:
        require(isinstance(found, np.ndarray), f"{what} is a {type(found).__name__}, not an array.")
        require(
            found.shape == right.shape,
            f"{what} is {list(found.shape)}, but should be {list(right.shape)}, as in torchvision.",
        )
        require(found.dtype == "float32", f"{what} is {found.dtype}, but should be float32.")

    def _require_evaluation(self, batch: AnyBatch) -> None:
        found = self.trainer.evaluate(batch)
        require(isinstance(found, Evaluation), "evaluate() must return an `Evaluation`.")
        shaped = np.empty((len(batch.labels), self._setup.classes))
        self._require_like(found.logits, shaped, "evaluate()'s `logits`")
        for name in ("loss", "top1", "top5"):
            value = getattr(found, name)
            require(isinstance(value, float | int), f"evaluate()'s `{name}` must be a float.")
            require(name == "loss" or 0 <= value <= 1, f"`{name}` is {value}, not from 0 to 1.")


BEFORE_BUILDING = ("imports", "environment", "device", "build")
CLAUSES = (
    *BEFORE_BUILDING,
    *("tensors", "velocities", "train_step", "evaluate", "batch_size", "taps", "evidence"),
    *("graphs", "resume", "float64"),
)


class ClauseService(Service):
    def introduce(self) -> Job:
        """Importing the adapter is a clause itself."""
        return {}

    def try_all(self) -> dict[str, tuple[str, str]]:
        """For each clause, "kept", "lacking" or "broken"; and what to say."""
        clauses, results = Clauses(self._job, self._setup), {}
        for name in CLAUSES:
            self.stage(f"the clause `{name}`")
            try:
                if name not in BEFORE_BUILDING and clauses.trainer is None:
                    raise Unavailable("it needs the clause `build` to hold.")
                results[name] = "kept", getattr(clauses, name)()
            except Unavailable as lack:
                results[name] = "lacking", str(lack)
            except (Broken, Refused) as fault:
                results[name] = "broken", str(fault)
            except Exception:
                results[name] = "broken", f"it raised:\n{traceback.format_exc(-3).rstrip()}"
        return results
