"""From the first wrong tensor of a whole step to the layer that made it wrong."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from conformance._core.arrays import best_factor
from conformance._core.contract import Array, Arrays, Setup, owner
from conformance._spec.call import TensorCheck
from conformance._spec.causes.explain import NO_CAUSE, find_cause
from conformance._spec.causes.fit import Cause, Kind, number
from conformance._spec.models.network import Network, Node
from conformance._spec.operator import Operator
from conformance._training.worker.graph.expected import StableStep, with_inputs

_MOST_LEFT = 0.75
"""The share of an error that a cause may leave to rounding, which is large in 16 bits."""


class Causes:
    """Stands in for `find_cause`. `found` and `checks` have every buffer and gradient, by name."""

    def __init__(
        self,
        setup: Setup,
        expected: StableStep,
        found: Mapping[str, Array],
        checks: Mapping[str, TensorCheck],
    ) -> None:
        self._network = Network.of(setup, training=True)
        self._layers = {x.name: x for x in self._network.nodes}
        self._expected, self._found, self._claims = expected, found, checks

    def __call__(self, rivals: list[TensorCheck]) -> tuple[TensorCheck, Cause]:
        check, name = rivals[0], rivals[0].where
        if name not in self._found or not np.isfinite(check.excess()):
            return find_cause(rivals)
        layer, true = self._layers[owner(name)], self._expected.results[name]
        others = (x for x in self._claims.values() if owner(x.where) != layer.name)
        spreads = any(
            x.phase == check.phase and x.excess() > 1 and not x.right_under for x in others
        )
        if check.phase == "buffers":
            earlier = f"the forward pass is wrong at or before {layer.inputs[0]}"
            if spreads:
                return check, Cause(Kind.UNKNOWN, earlier)
            if (cause := find_cause(rivals)[1]).kind is Kind.UNKNOWN:
                cause = Cause(Kind.UNKNOWN, f"the statistics are updated wrongly, or {earlier}")
            return check, cause
        if spreads:
            return check, self._upstream(name, layer)
        if check.found.ndim:
            return find_cause(rivals)
        factor, left = _fit(self._found[name] - true, true)
        if left < _MOST_LEFT:
            return check, Cause(Kind.FAULT, f"{check.what} scaled by {factor}")
        return check, Cause(Kind.UNKNOWN, NO_CAUSE)

    def _upstream(self, name: str, layer: Node) -> Cause:
        """The layers before this one are wrong too, so the gradient that reached it was."""
        tensors = with_inputs(
            self._network.model, self._expected.values, self._expected.batch, "float64"
        )
        self._network.forward(tensors)
        true = self._expected.results[name]
        fits = {
            suspect: _fit(self._found[name] - true, self._doubled(suspect, name, tensors) - true)
            for suspect in self._users(layer)
        }
        factor, left = min(fits.values(), key=lambda fit: fit[1])
        if left < _MOST_LEFT:
            alike = [x for x, fit in fits.items() if fit[1] < 1.01 * left + 1e-6]
            return Cause(
                Kind.FAULT, f"the input gradient of {_either(alike)} is scaled by {factor}"
            )
        return Cause(
            Kind.UNKNOWN, f"it follows from a wrong input gradient of {_either(list(fits))}"
        )

    def _doubled(self, suspect: str, name: str, tensors: Arrays) -> Array:
        """What a parameter's gradient would be if the suspect doubled its input's."""
        network = self._network.with_operators(
            lambda x: _Doubling(x.operator, len(x.inputs)) if x.name == suspect else x.operator
        )
        dloss = 2.0 if suspect == "loss" else 1.0
        gradients = network.backward(dict(tensors), self._expected.batch, dloss=dloss)
        return next(x for own, x in gradients if own == name)

    def _users(self, layer: Node) -> Iterator[str]:
        """Those that hand the layer its gradient, back to the last ones whose own were right."""
        if layer.name == self._network.model.output:
            yield "loss"
        for user in (x for x in self._layers.values() if layer.name in x.inputs):
            shortcut = user.operator.passes_on and not layer.parameters
            if not user.parameters and not shortcut:
                yield from self._users(user)
            yield user.name


@dataclass(frozen=True)
class _Doubling:
    operator: Operator
    inputs: int

    def backward(self, *arguments: Array) -> tuple[Any, ...]:
        gradients = self.operator.backward(*arguments)
        return *(2 * x for x in gradients[: self.inputs]), *gradients[self.inputs :]


def _fit(error: Array, direction: Array) -> tuple[str, float]:
    """The factor 1 + a for which `a * direction` is nearest to the error, and the share left."""
    error, direction = (np.asarray(x, np.float64).ravel() for x in (error, direction))
    more = best_factor(error, direction)
    if not more or not math.isfinite(more):
        return "1", 1.0
    left = float(np.linalg.norm(error - more * direction) / np.linalg.norm(error))
    return number(1 + float(f"{more:.2g}"), 9), left


def _either(names: list[str]) -> str:
    return " or ".join(filter(None, (", ".join(names[:-1]), names[-1])))
