"""The forward and the backward pass through a list of layers."""

from __future__ import annotations

from collections.abc import Callable, Iterator

from conformance._core.arrays import Array
from conformance._core.layers import LOGITS
from conformance._spec.models.network import Node
from conformance._spec.reference.operators import BatchNorm

Hook = Callable[[Node, Array], Array]
"""Gets a layer's output, or the gradient of it, and returns what to go on with."""


def unchanged(_: Node, x: Array) -> Array:
    return x


def forward(layers: list[Node], tensors: dict[str, Array], hook: Hook) -> dict[str, Array]:
    """Add each layer's output to `tensors`, and return the new running statistics."""
    tracked: dict[str, Array] = {}
    for layer in layers:
        y = layer.operator.forward(*(tensors[name] for name in layer.arguments))
        tensors[layer.name] = hook(layer, y)
        tracked |= track(layer, tensors)
    return tracked


def track(layer: Node, tensors: dict[str, Array]) -> dict[str, Array]:
    if not isinstance(layer.operator, BatchNorm):
        return {}
    new = layer.operator.track(*(tensors[name] for name in (*layer.inputs, *layer.buffers)))
    return dict(zip(layer.buffers, new, strict=True))


def backward(
    layers: list[Node], tensors: dict[str, Array], dlogits: Array, hook: Hook
) -> Iterator[tuple[str, Array]]:
    """Each parameter's gradient, the last layer's first. It takes the outputs out of `tensors`."""
    pending = {LOGITS: dlogits}
    for layer in reversed(layers):
        dy = hook(layer, pending.pop(layer.name))
        del tensors[layer.name]
        gradients = layer.operator.backward(dy, *(tensors[name] for name in layer.arguments))
        for name, gradient in zip(layer.arguments, gradients, strict=True):
            if name in layer.parameters:
                yield name, gradient
            else:
                pending[name] = pending[name] + gradient if name in pending else gradient
