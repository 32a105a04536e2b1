"""A model as a value, which the reference, replay, goldens and reports walk."""

import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np

from conformance._core.contract import IMAGES, Array, Arrays, Batch, Layer, Setup, Shapes, owner

Rename = Callable[[re.Match[str]], str]


@dataclass(frozen=True, kw_only=True, eq=False)
class Model:
    name: str
    title: str
    layers: Callable[[int, int], list[Layer]]
    """From the classes and the image size, which change shapes and no names."""
    inputs: tuple[str, ...] = (IMAGES,)
    targets: tuple[str, ...] = ("labels",)
    """Fields of a `Batch`. The layers take the inputs; the loss takes the output and these."""
    loss: str = "cross_entropy"
    draw_weights: Callable[[Shapes, np.random.RandomState, Mapping[str, Any]], Arrays]
    """Takes the recipe's `[init]` too. The result must be the same bytes on every machine."""
    stable_state: Callable[[Setup, int, int], tuple[Arrays, Batch]]
    """From a batch size and a seed: tensors and a batch far from any non-differentiable point."""
    recipe_keys: tuple[str, ...] = ()
    """Those that no other model needs to take."""
    shard_problem: Callable[[int, int], str] = lambda *_: ""
    """Why it cannot train on so many images of that size, if it cannot."""
    conventions: Callable[[Setup], Iterable[str]] = lambda _: ()
    """Those of its operators that change any of its numbers."""
    other_names: Mapping[str, Rename] = field(default_factory=dict)
    """Patterns in other libraries' checkpoints, with what stands for them here."""

    def shapes(self, classes: int, image_size: int) -> Shapes:
        """Of every parameter and buffer, in forward order."""
        layers = self.layers(classes, image_size)
        return {k: x for layer in layers for k, x in (layer.parameters | layer.buffers).items()}

    @cached_property
    def _named(self) -> list[Layer]:
        return self.layers(1, 1)

    @cached_property
    def parameters(self) -> tuple[str, ...]:
        return tuple(name for layer in self._named for name in layer.parameters)

    @cached_property
    def buffers(self) -> tuple[str, ...]:
        return tuple(name for layer in self._named for name in layer.buffers)

    @property
    def tensors(self) -> tuple[str, ...]:
        return self.parameters + self.buffers

    @property
    def places(self) -> tuple[str, ...]:
        """Where a forward pass can go wrong, in order."""
        return (*(layer.name for layer in self._named), "loss")

    @property
    def output(self) -> str:
        """The last layer, which `--new-head` draws anew."""
        return self._named[-1].name

    def layer_of(self, name: str) -> str:
        return self.output if name == "logits" else owner(name)

    def inputs_of(self, batch: Batch) -> Arrays:
        return {name: getattr(batch, name) for name in self.inputs}

    def targets_of(self, batch: Batch) -> Arrays:
        return {name: getattr(batch, name) for name in self.targets}


def uniform(random: np.random.RandomState, limit: float, shape: tuple[int, ...]) -> Array:
    """From integers, whose stream NumPy has frozen."""
    steps = random.randint(-(2**23), 2**23, shape, dtype=np.int32)
    return steps.astype(np.float32) * np.float32(limit / 2**23)
