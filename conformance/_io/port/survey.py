"""What a worker found in a model."""

import math
from collections import Counter
from functools import cached_property

import msgspec

from conformance._worker.port.points import MODEL, point

Shape = list[int]


def squeezed(shape: Shape) -> tuple[int, ...]:
    return tuple(size for size in shape if size != 1)


class ModuleInfo(msgspec.Struct, frozen=True):
    kind: str
    settings: dict[str, str | float | list[float]]


class TensorInfo(msgspec.Struct, frozen=True):
    shape: Shape
    treatment: str
    used: bool
    """A gradient reaches it."""


class LayerCall(msgspec.Struct):
    """Of a layer, which is a module that calls no other."""

    layer: str
    inputs: list[Shape]
    outputs: list[Shape]
    number: int = 0
    """How many calls of that layer come before it."""

    @property
    def points(self) -> dict[str, Shape]:
        sides = {"input": self.inputs, "output": self.outputs}
        return {
            point(self.layer, self.number, side, index): shape
            for side, shapes in sides.items()
            for index, shape in enumerate(shapes)
        }


class Survey(msgspec.Struct, dict=True):
    calls: list[LayerCall]
    outputs: list[Shape]
    modules: dict[str, ModuleInfo]
    tensors: dict[str, TensorInfo]
    random: list[str]
    biased: list[str]
    """The running variances that are."""

    def __post_init__(self) -> None:
        counts: Counter[str] = Counter()
        for call in self.calls:
            call.number = counts[call.layer]
            counts[call.layer] += 1

    @property
    def whole(self) -> LayerCall:
        return LayerCall(MODEL, [], self.outputs)

    @cached_property
    def points(self) -> dict[str, Shape]:
        return {name: x for call in (*self.calls, self.whole) for name, x in call.points.items()}

    @cached_property
    def layers(self) -> dict[str, dict[str, str]]:
        """In call order, each with its tensors' full names by their short ones."""
        found: dict[str, dict[str, str]] = {call.layer: {} for call in self.calls}
        for name in self.tensors:
            parts = name.split(".")
            for length in range(len(parts)):
                if (layer := ".".join(parts[:length])) in found:
                    found[layer].setdefault(".".join(parts[length:]), name)
        return found

    @property
    def loose(self) -> list[str]:
        """The tensors of no layer."""
        owned = {name for own in self.layers.values() for name in own.values()}
        return [name for name in self.tensors if name not in owned]

    @property
    def size(self) -> int:
        """The numbers in one replay's results."""
        points = sum(map(math.prod, self.points.values()))
        return 3 * points + sum(math.prod(tensor.shape) for tensor in self.tensors.values())
