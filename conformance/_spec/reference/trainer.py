"""The reference's side of the adapter contract."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import partial

import numpy as np

from conformance._core.arrays import Array
from conformance._core.contract import Batch, Environment, Evaluation, Part, Setup, Taps
from conformance._core.layers import IMAGES, LOGITS
from conformance._core.phases import begin_phase
from conformance._spec.conventions import FLOORED_LOGITS
from conformance._spec.models import passes
from conformance._spec.models.network import PARAMETERS, Node, resnet50
from conformance._spec.optimizers.update import (
    optimizer_at,
    state_parts,
    update_in_place,
)
from conformance._spec.reference import operators
from conformance._spec.reference.noise import Noise


def environment(mode: str, device: str) -> Environment:
    return Environment(versions={"reference": "1"})


def build(
    setup: Setup, conventions: Sequence[str] = (), noise: float = 0.0, seed: int = 0
) -> ReferenceTrainer:
    return ReferenceTrainer(setup, tuple(conventions), Noise(noise, seed) if noise else None)


class ReferenceTrainer:
    def __init__(self, setup: Setup, conventions: tuple[str, ...], noise: Noise | None) -> None:
        self._setup, self._conventions = setup, conventions
        self._noise = noise
        self._training = resnet50(setup, training=True, conventions=conventions)
        self._inference = resnet50(setup, training=False, conventions=conventions)
        self._loss = operators.CrossEntropy(FLOORED_LOGITS in conventions)
        self._count = 0
        self._values: dict[str, Array] = {}
        self._gradients: dict[str, Array] = {}
        self._state: dict[Part, dict[str, Array]] = {
            part: {} for part in state_parts(optimizer_at(setup, 0))
        }

    def load(self, values: Mapping[str, Array], velocities: Mapping[str, Array]) -> None:
        dtype = self._setup.dtype
        self._values |= {name: np.array(x, dtype, order="C") for name, x in values.items()}
        for name, velocity in velocities.items():
            self._state["velocity"][name] = np.array(velocity, dtype, order="C")
        for state in self._state.values():
            state |= {x: np.zeros_like(self._values[x]) for x in PARAMETERS if x not in state}

    def resume(self, count: int, state: Mapping[Part, Mapping[str, Array]]) -> None:
        self._count = count
        for part, arrays in state.items():
            for name, array in arrays.items():
                self._state[part][name][...] = array

    def read(self, name: str, part: Part = "value") -> Array:
        return {"value": self._values, "gradient": self._gradients, **self._state}[part][name]

    def train_step(self, batch: Batch, taps: Taps | None = None) -> float:
        tensors = self._forward(self._training, batch, taps)
        loss = self._loss.forward(tensors[LOGITS], batch.labels)
        self._backward(tensors, batch, taps)
        self._update()
        return float(loss)

    def evaluate(self, batch: Batch, taps: Taps | None = None) -> Evaluation:
        logits = self._forward(self._inference, batch, taps)[LOGITS]
        loss = float(self._loss.forward(logits, batch.labels))
        top1, top5 = (operators.accuracy_range(logits, batch.labels, k)[0] for k in (1, 5))
        return Evaluation(loss, logits, top1, top5)

    def evidence(self) -> str:
        return "NumPy"

    def _forward(self, layers: list[Node], batch: Batch, taps: Taps | None) -> dict[str, Array]:
        tensors = {IMAGES: batch.images, **self._values}
        hook = partial(self._hook, None if taps is None else taps.outputs)
        self._values |= passes.forward(layers, tensors, hook)
        return tensors

    def _backward(self, tensors: dict[str, Array], batch: Batch, taps: Taps | None) -> None:
        (dlogits,) = self._loss.backward(1.0, tensors[LOGITS], batch.labels)
        hook = partial(self._hook, None if taps is None else taps.gradients)
        self._gradients.update(passes.backward(self._training, tensors, dlogits, hook))

    def _update(self) -> None:
        begin_phase("update")
        tables = (self._values, *self._state.values())
        kept = {name: [table[name] for table in tables] for name in PARAMETERS}
        update_in_place(self._setup, self._count, self._gradients, kept, self._conventions)
        if self._noise:
            for name in PARAMETERS:
                self._noise.on_weight(self._values[name])
        self._count += 1

    def _hook(self, taps: dict[str, Array] | None, layer: Node, x: Array) -> Array:
        x = self._noise.on_result(x) if self._noise and layer.parameters else x
        if taps is not None:
            taps[layer.name] = x
        return x
