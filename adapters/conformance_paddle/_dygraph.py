"""Training a dygraph model: eagerly, or with its forward and backward under `to_static`."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import paddle
from numpy.typing import NDArray

from conformance import Batch, Evaluation, Part, Setup, Taps
from conformance_paddle._model import loss_and_accuracy, make_model, named_tensors, relayout
from conformance_paddle._optimizer import Optimizer
from conformance_paddle._taps import Tapper, Tensors
from conformance_paddle._to_static import StaticLayer


class _Pass(paddle.nn.Layer):
    """The model with its loss and accuracies: the unit that `to_static` converts."""

    def __init__(self, model: Any, tapper: Tapper) -> None:
        super().__init__()
        self.model = model
        self.run_tapped = paddle.jit.not_to_static(lambda *arguments: tapper.run(*arguments))

    def forward(self, images: Any, labels: Any, probes: Tensors | None) -> Any:
        if probes is None:
            logits = self.model(images)
            seen = {}
        else:
            logits, seen = self.run_tapped(images, probes)
        loss, top = loss_and_accuracy(logits, labels, self.training)
        return paddle.in_dynamic_mode(), (loss, logits, top, seen)


class DygraphTrainer:
    def __init__(self, setup: Setup) -> None:
        self._dtype = setup.dtype
        self._model = make_model(setup)
        self._tensors = named_tensors(self._model)
        self._optimizer = Optimizer(setup, self._model)
        self._clips_in_place = setup.clip_norm is not None
        self._unclipped: Tensors = {}
        self._tapper = Tapper(self._model)
        self._pass = _Pass(self._model, self._tapper)
        self._static = None
        if setup.mode != "dynamic":
            self._static = StaticLayer(self._pass, setup.mode, setup.graph_folder)
        self._forward = self._static or self._pass

    def load(self, values: Mapping[str, NDArray[Any]], velocities: Mapping[str, Any]) -> None:
        for name, value in values.items():
            self._set(name, "value", value)
        for name, value in velocities.items():
            self._set(name, "velocity", value)

    def resume(self, count: int, state: Mapping[Part, Mapping[str, NDArray[Any]]]) -> None:
        for name, part, value in self._optimizer.resume(count, state):
            self._set(name, part, value)

    def read(self, name: str, part: Part = "value") -> NDArray[Any]:
        found = self._find(name, part)
        found = paddle.zeros_like(self._tensors[name]) if found is None else found
        return relayout(name, found.numpy())

    def train_step(self, batch: Batch, taps: Taps | None = None) -> float:
        images, labels = (paddle.to_tensor(x) for x in batch)
        probes = None if taps is None else self._probes(images)
        self._pass.train()
        self._unclipped = {}
        self._optimizer.own.clear_grad(set_to_zero=False)
        _, (loss, _, _, seen) = self._forward(images, labels, probes)
        loss.backward()
        if taps is not None and probes is not None:
            taps.outputs = _views(seen)
            taps.gradients = _views({name: x.grad for name, x in probes.items()})
        if taps is None or not self._static:
            self._update()
        return float(loss)

    def evaluate(self, batch: Batch, taps: Taps | None = None) -> Evaluation:
        images, labels = (paddle.to_tensor(x) for x in batch)
        self._pass.eval()
        with paddle.no_grad():
            probes: Tensors | None = None if taps is None else {}
            _, (loss, logits, top, seen) = self._forward(images, labels, probes)
        if taps is not None:
            taps.outputs = _views(seen)
        return Evaluation(float(loss), logits.numpy(), float(top[0]), float(top[1]))

    def evidence(self) -> str:
        return self._static.evidence() if self._static else "eager"

    def _update(self) -> None:
        if self._clips_in_place:
            tensors = self._tensors.items()
            self._unclipped = {k: x.grad.detach().clone() for k, x in tensors if x.grad is not None}
        self._optimizer.own.step()
        self._optimizer.count_step()

    def _find(self, name: str, part: str) -> Any:
        tensor = self._tensors[name]
        if part == "gradient":
            return self._unclipped.get(name, tensor.grad)
        return tensor if part == "value" else self._optimizer.state(tensor, part)

    def _set(self, name: str, part: str, value: NDArray[Any]) -> None:
        self._find(name, part).set_value(np.ascontiguousarray(relayout(name, value), self._dtype))

    def _probes(self, images: Any) -> Tensors:
        self._pass.eval()
        with paddle.no_grad():
            probes = {k: paddle.zeros_like(x) for k, x in self._tapper.run(images, {})[1].items()}
        for probe in probes.values():
            probe.stop_gradient = False
        return probes


def _views(tensors: Tensors) -> dict[str, NDArray[Any]]:
    """Unlike `numpy()`, this makes no copy on a CPU, and the taps are most of the memory."""
    return {name: np.asarray(x.get_tensor()) for name, x in tensors.items() if x is not None}
