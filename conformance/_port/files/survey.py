"""What a worker found in a model."""

import math
from collections import Counter
from functools import cached_property
from typing import Any

import msgspec

from conformance._port.worker.points import LOSS, MODEL, point
from conformance._port.worker.task import LossKind

Shape = list[int]
Settings = dict[str, str | float | list[float]]


def squeezed(shape: Shape) -> tuple[int, ...]:
    return tuple(size for size in shape if size != 1)


class ModuleInfo(msgspec.Struct, frozen=True):
    kind: str
    settings: Settings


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
    """The running variances that are biased estimates."""
    output_names: list[str] = []
    loss: LossKind = ""
    tied: dict[str, str] | None = None
    """The first name of a parameter, by each other one. None in a golden that does not tell."""
    recomputes: bool = False
    """It has activation checkpointing."""

    def __post_init__(self) -> None:
        counts: Counter[str] = Counter()
        for call in self.calls:
            call.number = counts[call.layer]
            counts[call.layer] += 1

    @property
    def whole(self) -> LayerCall:
        return LayerCall(MODEL, [], self.outputs)

    @property
    def of_loss(self) -> LayerCall:
        return LayerCall(LOSS, [], [[1]] if self.loss else [])

    @cached_property
    def points(self) -> dict[str, Shape]:
        calls = (*self.calls, self.whole, self.of_loss)
        return {name: x for call in calls for name, x in call.points.items()}

    def but(self, **changes: Any) -> "Survey":
        """A copy without what this one has cached."""
        return Survey(**msgspec.structs.asdict(self) | changes)

    def layer_of(self, tensor: str) -> str | None:
        return self._owners.get(tensor)

    def position(self, name: str) -> int:
        """Of the first call in that module, or in the nearest one around that module or tensor."""
        while name and name not in self._positions:
            name = name.rpartition(".")[0]
        return self._positions.get(name, 0)

    @cached_property
    def _owners(self) -> dict[str, str]:
        return {name: layer for layer, own in self.layers.items() for name in own.values()}

    @cached_property
    def _positions(self) -> dict[str, int]:
        found: dict[str, int] = {}
        for index, parts in enumerate(call.layer.split(".") for call in self.calls):
            for length in range(len(parts)):
                found.setdefault(".".join(parts[: length + 1]), index)
        return found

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
        return [name for name in self.tensors if name not in self._owners]

    @property
    def size(self) -> int:
        """The numbers in one replay's results."""
        points = sum(map(math.prod, self.points.values()))
        return 3 * points + sum(math.prod(tensor.shape) for tensor in self.tensors.values())
