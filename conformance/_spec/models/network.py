"""A model's layers, each with its operator, and the passes through them."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

from conformance._core.contract import AnyBatch, Array, Arrays, Setup, Shapes, owner
from conformance._spec.conventions import Conventions
from conformance._spec.models import model_layers, model_of
from conformance._spec.models.model import Model
from conformance._spec.operators import equations_of
from conformance._spec.operators.conv2d import Conv


@dataclass(frozen=True)
class Node:
    name: str
    operator: Any
    inputs: tuple[str, ...]
    parameters: Shapes
    buffers: Shapes
    arguments: tuple[str, ...]
    """The tensors that the operator takes, in order. In eval its buffers are among them."""

    @property
    def owned(self) -> list[str]:
        """Its parameters but those that it shares with an earlier layer."""
        return [name for name in self.parameters if owner(name) == self.name]


Hook = Callable[[Node, Array], Array]
"""Gets a layer's output, or the gradient of it, and returns what to go on with."""


def unchanged(_: Node, x: Array) -> Array:
    return x


@dataclass(frozen=True)
class Network:
    model: Model
    nodes: list[Node]
    loss: Any
    training: bool

    @classmethod
    def of(cls, setup: Setup, *, training: bool, conventions: Conventions = ()) -> Network:
        nodes, model = [], model_of(setup)
        for x in model_layers(setup):
            own = equations_of(x.kind).for_layer(x, setup, training)
            arguments = (*x.inputs, *x.parameters, *(() if training else x.buffers))
            operator = replace(own, conventions=conventions)
            nodes.append(Node(x.name, operator, x.inputs, x.parameters, x.buffers, arguments))
        return cls(model, nodes, equations_of(model.loss)(conventions=conventions), training)

    def with_operators(self, choose: Callable[[Node], Any]) -> Network:
        return replace(self, nodes=[replace(x, operator=choose(x)) for x in self.nodes])

    def forward(self, tensors: Arrays, hook: Hook = unchanged) -> Arrays:
        """Add each layer's output to `tensors`, and return the new buffers."""
        for node in self.nodes:
            y = node.operator.forward(*(tensors[name] for name in node.arguments))
            tensors[node.name] = hook(node, y)
        return self.track(tensors)

    def track(self, tensors: Arrays) -> Arrays:
        tracked: Arrays = {}
        for node in (x for x in self.nodes if x.buffers and self.training):
            new = node.operator.track(*(tensors[name] for name in (*node.inputs, *node.buffers)))
            tracked.update(zip(node.buffers, new, strict=True))
        return tracked

    def loss_of(self, output: Array, batch: AnyBatch) -> Any:
        return self.loss.forward(output, batch.labels)

    def backward(
        self, tensors: Arrays, batch: AnyBatch, hook: Hook = unchanged, dloss: float = 1.0
    ) -> Iterator[tuple[str, Array]]:
        """Each parameter's gradient, the last layer's first. It takes the outputs out."""
        output = self.model.output
        pending = {output: self.loss.backward(dloss, tensors[output], batch.labels)[0]}
        for node in reversed(self.nodes):
            dy = hook(node, pending.pop(node.name))
            del tensors[node.name]
            gradients = node.operator.backward(dy, *(tensors[name] for name in node.arguments))
            for name, gradient in zip(node.arguments, gradients, strict=True):
                if gradient is not None:
                    pending[name] = pending[name] + gradient if name in pending else gradient
            yield from ((name, pending.pop(name)) for name in node.owned)


def may_use_winograd(node: Node, device: str) -> bool:
    conv, shapes = node.operator, list(node.parameters.values())
    return isinstance(conv, Conv) and conv.may_use_winograd(device, shapes[0])


def winograd_layers(setup: Setup) -> list[str]:
    """Those for which the stable state has room. In bfloat16 no state would be stable."""
    nodes = Network.of(setup, training=True).nodes if setup.precision != "bfloat16" else []
    return [node.name for node in nodes if may_use_winograd(node, setup.device)]
