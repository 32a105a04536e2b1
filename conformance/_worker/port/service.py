"""A worker that keeps a user's model, and runs it as it is told."""

import dataclasses
import os
import random
import sys
from contextlib import AbstractContextManager
from functools import partial
from pathlib import Path

import numpy as np

from conformance._core.contract import Array, Arrays, Batch
from conformance._core.user_model import IN_WORKER, UserModel
from conformance._worker.port.factory import blaming, open_model
from conformance._worker.port.groups import group, named
from conformance._worker.port.modes import calmed, distances, whole_step
from conformance._worker.port.runner import Runner
from conformance._worker.port.survey import survey
from conformance._worker.port.training import perturbed, train
from conformance._worker.port.variances import Variances
from conformance._worker.service import Job, Service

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
        self._kept: Arrays = {}

    def open(self, batches: list[list[Array]], dtype: str, convert: bool) -> Job:
        """`convert` says that a biased running variance is listed."""
        job, self._setup = self._job, dataclasses.replace(self._setup, dtype=dtype)
        self._batches = [Batch(*x) for x in batches]
        random.seed(job["seed"])
        np.random.seed(job["seed"])
        sys.path[:0] = job["path"]
        self._model = open_model(self._adapter, job["factory"], self._setup, job["seed"])
        self._unsaved = _unsaved(self._model)
        self._runner, self._variances = Runner(self._model, dtype), Variances(self._model, convert)
        shape = list(self._batches[1].images.shape)
        with self._running(f"It must take images of {shape}; --image-size changes their size."):
            return survey(self._runner, self._variances, self._batches[1], job["factory"])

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
            _loss, values, gradients = self._runner.tapped(self._batches[1], shapes)
        for name, shape in shapes.items():
            results[f"value:{name}"] = values[name].astype(np.float32)
            gradient = gradients.get(name, np.zeros(shape))
            if name in gradients and not (gradient.any() and np.isfinite(gradient).all()):
                # Any gradient serves. Zeros, as behind a closed gate, would hide every fault.
                gradient = np.random.RandomState(3).standard_normal(shape)
            results[f"gradient:{name}"] = gradient.astype(np.float32)
        return results

    def cut(self, graph: str, stretches: dict[str, float], noise: float, seed: int) -> Arrays:
        """A training pass, then an eval on the `moved` buffers if there are any."""
        images, labels = self._batches[1]
        given = perturbed(self._kept | {"": images}, noise, np.random.RandomState(seed))
        batch, values = Batch(given[""], labels), group(given, "value")
        self._start(given)
        with self._running():
            with self._variances.converted(len(labels)):
                found = self._runner.cut(f"train-{graph}", batch, values, group(given, "gradient"))
            results = named(forward=found.values) | named(backward=found.gradients)
            buffers = (name for name, x in self._model.treatments().items() if x == "buffer")
            results |= named(buffers={name: self._model.read(name).copy() for name in buffers})
            self._model.load(group(given, "moved"))
            values |= {name: factor * values[name] for name, factor in stretches.items()}
            results |= named(eval=self._runner.cut(f"eval-{graph}", batch, values, None).values)
        return results

    def train(self, names: dict[str, list[str]], noise: float, seed: int) -> Arrays:
        self._start(self._kept)
        shake = partial(perturbed, noise=noise, random=np.random.RandomState(seed))
        with self._running():
            return train(
                self._runner, self._variances, self._setup, self._batches, names, shake, self.stage
            )

    def against_eager(self, seed: int, noise: float) -> Arrays:
        """How far the eager step lies from the compiled one, or with `noise` from a perturbed one.

        Seed 0 is the first step of training. Each other has a batch of its own, and calm weights.
        """
        (images, labels), weights = self._batches[1], group(self._kept, "weight")
        random = np.random.RandomState(seed)
        given = named(weight=self._unpaired() | (calmed(self._model, weights) if seed else weights))
        given |= perturbed({"": images}, _OTHER_BATCH * bool(seed), random)
        steps = []
        for own, eager in ((perturbed(given, noise, random), bool(noise)), (given, True)):
            self._start(own)
            with self._running():
                steps.append(whole_step(self._runner, Batch(own[""], labels), eager))
        return distances(*steps)

    def evidence(self) -> str:
        return self._model.evidence()

    def _start(self, arrays: Arrays) -> None:
        self._model.rewind()
        self._model.load(group(arrays, "weight"))

    def _unpaired(self) -> Arrays:
        """The buffers that no `weight` puts back, as they are now."""
        buffers = (name for name, x in self._model.treatments().items() if x == "buffer")
        own = (name for name in buffers if f"weight:{name}" not in self._kept)
        return {name: self._model.read(name).copy() for name in own}

    def _running(self, fix: str = _RAN_BEFORE) -> AbstractContextManager[None]:
        mode = f"in {self._setup.dtype} and {self._setup.mode} mode"
        return blaming(f"your model {self._job['factory']}, {mode},", fix, sure=False)


def _unsaved(model: UserModel) -> Arrays:
    """Copies. An adapter need not tell."""
    found: Arrays = getattr(model, "unsaved", dict)()
    return {k: np.array(x) for k, x in found.items() if x.dtype.kind in "biuf"}
