"""A worker that keeps a user's model, and runs it as it is told."""

import dataclasses
import os
import random
import sys
from collections.abc import Collection, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from itertools import count
from pathlib import Path
from typing import Any

import numpy as np

from conformance._core.contract import Array, Arrays, Refused
from conformance._core.user_model import IN_WORKER, UserModel
from conformance._port.worker.drops import DropMeter, with_open_gates
from conformance._port.worker.effects import SteeredPasses, WatchedPoint
from conformance._port.worker.factory import draw_inputs, find, open_model
from conformance._port.worker.groups import group, named
from conformance._port.worker.layouts import Layout, Relaid
from conformance._port.worker.modes import distances, whole_step, with_raised_norm_biases
from conformance._port.worker.optimizer import UserOptimizer
from conformance._port.worker.points import THE_LOSS
from conformance._port.worker.runner import Runner
from conformance._port.worker.survey import plain, survey
from conformance._port.worker.task import Task, is_continuous
from conformance._port.worker.training import perturbed, perturbed_batch, train
from conformance._port.worker.variances import Variances
from conformance._runtime.worker.service import Job, Service
from conformance._runtime.worker.users_code import blaming

_RAN_BEFORE = (
    "It ran eagerly and uncut. In a static mode it must compile as one graph; to leave a layer "
    "uncut, use --map LAYER=."
)
_OTHER_BATCH = 2.0**-6


class PortService(Service):
    def __init__(self, job: Job, folder: Path) -> None:
        super().__init__(job, folder)
        os.chdir(job["directory"])
        os.environ[IN_WORKER] = "1"
        sys.path[:0] = job["path"]
        self._kept: Arrays = {}

    def inputs(self, spec: str) -> list[Arrays]:
        self._seed()
        return draw_inputs(self._adapter, spec, self._setup, self._job["seed"])

    def open(self, batches: list[Arrays], replayed: int, dtype: str, convert: bool) -> Job:
        """`convert` says that a biased running variance is listed."""
        job, self._setup = self._job, dataclasses.replace(self._setup, dtype=dtype)
        self._batches, self._batch, spec = batches, batches[replayed], job["factory"]
        self._seed()
        self._model: Any = Relaid(open_model(self._adapter, spec, self._setup, job["seed"]))
        self._unsaved = _unsaved(self._model)
        loss = find(job["loss"]) if job["loss"] else None
        task = Task(self._model, spec, self._batch, job["pictures"], loss)
        self._runner = Runner(self._model, dtype, task)
        self._variances = Variances(self._model, convert)
        with self._running(task.demand(self._batch)):
            found = survey(self._runner, self._variances, self._batch, spec)
            self._variances.count(self._batch)
            buffers = self._buffers()
            for batch in batches[1:]:
                self._variances.count(batch, partial(self._runner.whole, batch, True, True))
            self._model.load(buffers)
        return found

    def arrange(self, layouts: list[Job], counted: list[int] | None, loss_apart: bool) -> None:
        self._model.layouts = [Layout(**x) for x in layouts]
        self._runner.task.counted, self._runner.loss_apart = counted, loss_apart

    def read(self, names: list[str]) -> Arrays:
        return {name: self._model.read(name) for name in names}

    def unsaved(self) -> Arrays:
        return self._unsaved

    def drawn(self) -> list[str]:
        job = self._job
        other = _unsaved(open_model(self._adapter, job["factory"], self._setup, job["seed"] + 1))
        own = self._unsaved.items()
        return [k for k, x in own if not np.array_equal(x, other.get(k, x), equal_nan=True)]

    def keep(self, given: Arrays) -> None:
        """Later passes start from the `weight` group. Cut ones take `value` and `gradient`."""
        kinds = tuple({key.partition(":")[0] + ":" for key in given})
        self._kept = {k: x for k, x in self._kept.items() if not k.startswith(kinds)} | given

    def tap(self, shapes: dict[str, list[int]]) -> Arrays:
        results = {}
        self._start(self._kept)
        with self._running():
            _loss, values, gradients = self._runner.tapped(self._batch, shapes)
        for name, shape in shapes.items():
            results[f"value:{name}"] = values[name].astype(np.float32)
            gradient = gradients.get(name, np.zeros(shape))
            if name in gradients and not (gradient.any() and np.isfinite(gradient).all()):
                # Any gradient serves. Zeros, as behind a closed gate, would hide every fault.
                gradient = np.random.RandomState(3).standard_normal(shape)
            results[f"gradient:{name}"] = np.asarray(gradient, np.float32)
        return results

    def cut(self, graph: str, stretches: dict[str, float], noise: float, seed: int) -> Arrays:
        """A training pass, then an eval on the `moved` buffers if there are any."""
        perturb = partial(perturbed, noise=noise, random=np.random.RandomState(seed))
        given = perturb(self._kept)
        batch, values = perturbed_batch(self._batch, perturb), group(given, "value")
        # A compiler takes no hooks inside a checkpointed region.
        eager = not self._job["static"] or getattr(self._model, "recomputes", False)
        training, evaluation = ("", "") if eager else (f"train-{graph}", f"eval-{graph}")
        self._start(given)
        with self._running():
            with self._variances.converted(batch):
                found = self._runner.cut(training, batch, values, group(given, "gradient"))
            results = named(forward=found.values, backward=found.gradients)
            results |= named(buffers=self._buffers())
            self._model.load(group(given, "moved"))
            values |= {name: factor * values[name] for name, factor in stretches.items()}
            values.pop(THE_LOSS, None)
            return results | named(eval=self._runner.cut(evaluation, batch, values, None).values)

    def forward(self) -> Arrays:
        """What reaches each point in an eager training pass."""
        self._start(self._kept)
        with self._running():
            found = self._runner.cut("", self._batch, group(self._kept, "value"), {})
        return named(forward=found.values)

    def feeding(self, points: list[str]) -> list[str]:
        """The points and weights that a gradient at these points reaches."""
        self._start(self._kept)
        values, random = group(self._kept, "value"), np.random.RandomState(0)
        given = {name: random.standard_normal(values[name].shape) for name in points}
        with self._running():
            found = self._runner.cut("", self._batch, values, given).gradients
        return [name for name, x in found.items() if x.any()]

    def drops(self, points: list[list[Any]], given: Arrays, probed: bool) -> Job | None:
        """None if the adapter cannot steer. `given` has the outputs of the layers with weights."""
        if not self._model.has("steered"):
            return None
        self._start(named(weight=with_open_gates(self._model, group(self._kept, "weight"))))
        buffers, numbers = named(weight=self._buffers()), count(1)

        def rewind() -> None:
            self.stage(f"measuring its dropout, pass {next(numbers)}")
            self._start(buffers)

        watched = [WatchedPoint(*x) for x in points]
        passes = SteeredPasses(self._runner, self._batch, watched, given, rewind)
        self._meter, self._rewind_meter = DropMeter(self._model, passes), rewind
        with self._steering():
            return self._meter.measure(probed)

    def follow_probe(self, **probe: Any) -> Job:
        """Straight after `drops`."""
        with self._steering():
            return self._meter.follow(**probe)

    def train(self, names: dict[str, list[str]], noise: float, seed: int) -> Arrays:
        self._start(self._kept)
        perturb = partial(perturbed, noise=noise, random=np.random.RandomState(seed))
        update = self._optimizer() if self._job["optimizer"] else self._setup
        with self._running():
            return train(
                self._runner, self._variances, update, self._batches, names, perturb, self.stage
            )

    def rates(self, names: list[str], steps: int) -> Array:
        return self._optimizer().rates(names, steps)

    def probe(self, shapes: dict[str, list[int]], step: int, noise: float) -> Job:
        """The optimizer's settings and moves, with the schedule held at that step."""
        optimizer = self._optimizer()
        for _ in range(step):
            optimizer.advance()
        settings = {name: plain(optimizer.settings(name)) for name in shapes}
        return {"settings": settings, "moves": optimizer.probe(shapes, noise)}

    def against_eager(self, seed: int, noise: float) -> Arrays:
        """How far the eager step lies from the real one, or with `noise` from a perturbed one.

        Seed 0 is the first step of training. Each other has a batch of its own, and calm weights.
        """
        weights, random = group(self._kept, "weight"), np.random.RandomState(seed)
        other = partial(perturbed, noise=_OTHER_BATCH * bool(seed), random=random)
        given = named(weight=with_raised_norm_biases(self._model, weights) if seed else weights)
        # Tokens cannot be moved a little.
        given = given if any(map(is_continuous, self._batch.values())) else other(given)
        given, batch = (
            given | named(weight=self._buffers(without=weights)),
            perturbed_batch(self._batch, other),
        )
        perturb, steps = partial(perturbed, noise=noise, random=random), []
        for own, inputs, eager in (
            (perturb(given), perturbed_batch(batch, perturb), bool(noise)),
            (given, batch, True),
        ):
            self._start(own)
            with self._running():
                steps.append(whole_step(self._runner, inputs, eager))
        return distances(*steps)

    def save(self, path: str) -> None:
        self._require("save", "--convert")
        self._start(self._kept)
        self._model.save(path)

    def evidence(self) -> str:
        return str(self._model.evidence())

    def _seed(self) -> None:
        random.seed(self._job["seed"])
        np.random.seed(self._job["seed"])

    def _optimizer(self) -> UserOptimizer:
        self._require("load_gradients", "--optimizer")
        return UserOptimizer(self._model, find(self._job["optimizer"]), self._job["optimizer"])

    def _require(self, member: str, feature: str) -> None:
        if not self._model.has(member):
            raise Refused(f"its adapter's models have no `{member}`, which {feature} needs.")

    def _start(self, arrays: Arrays) -> None:
        self._model.rewind()
        self._model.load(group(arrays, "weight"))

    def _buffers(self, without: Collection[str] = ()) -> Arrays:
        """Copies of them as they are now."""
        buffers = (name for name, x in self._model.treatments().items() if x == "buffer")
        return {name: self._model.read(name).copy() for name in buffers if name not in without}

    @contextmanager
    def _steering(self) -> Iterator[None]:
        fix = "It must run with its random modules training."
        try:
            with self._running(fix), self._meter.steering():
                yield
        finally:
            self._rewind_meter()

    def _running(self, fix: str = _RAN_BEFORE) -> AbstractContextManager[None]:
        mode = f"in {self._setup.dtype} and {self._setup.mode} mode"
        return blaming(f"your model {self._job['factory']}, {mode},", fix, sure=False)


def _unsaved(model: UserModel) -> Arrays:
    """Copies. An adapter need not tell."""
    found: Arrays = getattr(model, "unsaved", dict)()
    return {k: np.array(x) for k, x in found.items() if x.dtype.kind in "biuf"}
