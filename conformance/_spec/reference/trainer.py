"""The reference's side of the adapter contract."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import partial

import numpy as np

from conformance._core.contract import AnyBatch, Array, Environment, Evaluation, Part, Setup, Taps
from conformance._core.phases import begin_phase
from conformance._spec.models.network import Network, Node
from conformance._spec.operators.accuracy import accuracy_range
from conformance._spec.optimizers.update import optimizer_at, state_parts, update_in_place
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
        self._training = Network.of(setup, training=True, conventions=conventions)
        self._inference = Network.of(setup, training=False, conventions=conventions)
        self._model = self._training.model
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
            state |= {
                x: np.zeros_like(self._values[x]) for x in self._model.parameters if x not in state
            }

    def resume(self, count: int, state: Mapping[Part, Mapping[str, Array]]) -> None:
        self._count = count
        for part, arrays in state.items():
            for name, array in arrays.items():
                self._state[part][name][...] = array

    def read(self, name: str, part: Part = "value") -> Array:
        return {"value": self._values, "gradient": self._gradients, **self._state}[part][name]

    def train_step(self, batch: AnyBatch, taps: Taps | None = None) -> float:
        tensors = self._forward(self._training, batch, taps)
        loss = self._training.loss_of(tensors[self._model.output], batch)
        hook = partial(self._hook, None if taps is None else taps.gradients)
        self._gradients.update(self._training.backward(tensors, batch, hook))
        self._update()
        return float(loss)

    def evaluate(self, batch: AnyBatch, taps: Taps | None = None) -> Evaluation:
        logits = self._forward(self._inference, batch, taps)[self._model.output]
        loss = float(self._inference.loss_of(logits, batch))
        rows, labels = self._inference.loss.rows(logits, batch.labels)
        top1, top5 = (accuracy_range(rows, labels, k)[0] for k in (1, 5))
        return Evaluation(loss, logits, top1, top5)

    def evidence(self) -> str:
        return "NumPy"

    def _forward(self, network: Network, batch: AnyBatch, taps: Taps | None) -> dict[str, Array]:
        tensors = self._model.inputs_of(batch) | self._values
        hook = partial(self._hook, None if taps is None else taps.outputs)
        self._values |= network.forward(tensors, hook)
        return tensors

    def _update(self) -> None:
        begin_phase("update")
        tables = (self._values, *self._state.values())
        kept = {name: [table[name] for table in tables] for name in self._model.parameters}
        update_in_place(self._setup, self._count, self._gradients, kept, self._conventions)
        if self._noise:
            for name in self._model.parameters:
                self._noise.on_weight(self._values[name])
        self._count += 1

    def _hook(self, taps: dict[str, Array] | None, layer: Node, x: Array) -> Array:
        x = self._noise.on_result(x) if self._noise and layer.parameters else x
        if taps is not None:
            taps[layer.name] = x
        return x
