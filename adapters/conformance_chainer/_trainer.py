"""Chainer's side of the adapter contract."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import chainer
import chainer.functions as F
import numpy as np
from numpy.typing import NDArray

from conformance import Batch, Environment, Evaluation, Part, Setup, Taps, Unavailable, begin_phase
from conformance_chainer._model import ResNet50
from conformance_chainer._optimizer import Optimizer
from conformance_chainer._profiler import profile
from conformance_chainer._static import StaticChain

__all__ = ["build", "environment", "profile"]


def environment(mode: str, device: str) -> Environment:
    if device != "cpu":
        raise Unavailable("the Chainer adapter runs only on the CPU. Use --device cpu.")
    return Environment(versions={"chainer": chainer.__version__})


def build(setup: Setup) -> "ChainerTrainer":
    return ChainerTrainer(setup)


class ChainerTrainer:
    def __init__(self, setup: Setup) -> None:
        self._setup, self._model, self._seen = setup, ResNet50(setup), Taps()
        self._tensors = self._model.tensors
        self._optimizer = Optimizer(setup, self._model)
        self._gradients: dict[str, NDArray[Any]] = {}
        self._static = []
        if setup.mode == "static":
            self._static = [StaticChain(self._model, seen) for seen in (None, self._seen)]

    def load(self, values: Mapping[str, NDArray[Any]], velocities: Mapping[str, Any]) -> None:
        for name, value in values.items():
            self.read(name)[...] = value
        for name, value in velocities.items():
            self._optimizer.load(self._tensors[name], "velocity", value)

    def resume(self, count: int, state: Mapping[Part, Mapping[str, NDArray[Any]]]) -> None:
        for part, arrays in state.items():
            for name, value in arrays.items():
                self._optimizer.load(self._tensors[name], part, value)
        self._optimizer.set_count(count)

    def read(self, name: str, part: Part = "value") -> NDArray[Any]:
        tensor = self._tensors[name]
        if part == "value":
            return np.asarray(chainer.as_array(tensor))
        if part == "gradient":
            return self._gradients[name] if self._gradients else np.zeros_like(tensor.array)
        return np.asarray(self._optimizer.read(tensor, part))

    def train_step(self, batch: Batch, taps: Taps | None = None) -> float:
        self._model.cleargrads()
        loss = F.softmax_cross_entropy(self._forward(batch, taps), batch.labels)
        loss.backward()
        self._finish(taps)
        # The optimizer's hooks work in place.
        parameters = ((k, x) for k, x in self._tensors.items() if isinstance(x, chainer.Parameter))
        self._gradients = {name: x.grad.copy() for name, x in parameters}
        if taps is None or not self._static:
            begin_phase("update")
            self._optimizer.step()
        return float(loss.array)

    def evaluate(self, batch: Batch, taps: Taps | None = None) -> Evaluation:
        with chainer.using_config("train", False), chainer.no_backprop_mode():
            logits = self._forward(batch, taps)
            loss = F.softmax_cross_entropy(logits, batch.labels)
        self._finish(taps)
        # Chainer has no top-k accuracy.
        top5 = (np.argsort(-logits.array)[:, :5] == batch.labels[:, None]).any(axis=1).mean()
        top1 = F.accuracy(logits, batch.labels).array
        return Evaluation(float(loss.array), logits.array, float(top1), float(top5))

    def evidence(self) -> str:
        schedules = [x for chain in self._static for x in chain.schedules.values()]
        sizes = ", ".join(str(len(x.schedule_info_list)) for x in schedules)
        return f"static schedules of {sizes} forward calls" if self._static else "define-by-run"

    def _forward(self, batch: Batch, taps: Taps | None) -> Any:
        # A schedule writes later batches into the array of its first.
        images = batch.images.copy()
        if self._static:
            return self._static[taps is not None](images)
        return self._model(images, None if taps is None else self._seen)

    def _finish(self, taps: Taps | None) -> None:
        if taps is not None:
            taps.outputs, taps.gradients = self._seen.outputs, self._seen.gradients
            self._seen.outputs, self._seen.gradients = {}, {}
        for chain in self._static if self._setup.graph_folder else ():
            chain.dump(Path(self._setup.graph_folder))
