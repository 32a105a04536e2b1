"""A model as a value, which the reference, replay, goldens and reports walk."""

import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np

from conformance._core.contract import (
    IMAGES,
    AnyBatch,
    Array,
    Arrays,
    Batch,
    Layer,
    Setup,
    Shapes,
    owner,
)

Rename = Callable[[re.Match[str]], str]

IMAGE_KEYS = (
    *("model.classes", "init.new_head", "data.image_size", "data.augment", "data.centre_share"),
    *("data.mean", "data.std"),
)
_MOST_PIXELS = 32 * 224**2
"""In a batch of the graph check. The reference keeps every layer's output: about 8 GiB."""


def _too_many_pixels(setup: Setup, size: int) -> str:
    limit = "the graph check takes a batch of at most 32 images of 224 px, or as many pixels"
    return limit * (size * setup.image_size**2 > _MOST_PIXELS)


@dataclass(frozen=True, kw_only=True, eq=False)
class Model:
    name: str
    title: str
    layers: Callable[[int, int], list[Layer]]
    """From the classes and the image size, which change shapes and no names."""
    batch: type[AnyBatch] = Batch
    inputs_of: Callable[[Any], Arrays] = lambda batch: {IMAGES: batch.images}
    """What the layers take of a batch. The loss takes the output and the labels."""
    loss: str = "cross_entropy"
    draw_weights: Callable[[Shapes, np.random.RandomState, Mapping[str, Any]], Arrays]
    """Takes the recipe's `[init]` too. The result must be the same bytes on every machine."""
    stable_state: Callable[[Setup, int, int], tuple[Arrays, AnyBatch]]
    """From a batch size and a seed: tensors and a batch far from any non-differentiable point."""
    recipe_keys: tuple[str, ...] = IMAGE_KEYS
    """Those that not every model takes."""
    graph_problem: Callable[[Setup, int], str] = _too_many_pixels
    """Why a batch of so many is too large for the graph check, if it is."""
    shard_problem: Callable[[int, int], str] = lambda *_: ""
    """Why it cannot train on so many images of that size, if it cannot."""
    conventions: Callable[[Setup], Iterable[str]] = lambda _: ()
    """Those of its operators that change any of its numbers."""
    other_names: Mapping[str, Rename] = field(default_factory=dict)
    """Patterns in other libraries' checkpoints, with what stands for them here."""
    unused: str = r".*num_batches_tracked"
    """The pattern of what a checkpoint may hold besides."""
    inert: Mapping[str, slice] = field(default_factory=dict)
    """Parts of parameters whose true gradient is zero. Adam turns their rounding noise into
    whole steps, so goldens leave them out. Replay and the graph check judge them."""

    def configured(self, config: Mapping[str, Any]) -> "Model":
        """With other sizes, where they change its layers."""
        return self

    def shapes(self, classes: int, image_size: int) -> Shapes:
        """Of every parameter and buffer, in forward order."""
        layers = self.layers(classes, image_size)
        return {k: x for layer in layers for k, x in (layer.parameters | layer.buffers).items()}

    @cached_property
    def _named(self) -> list[Layer]:
        return self.layers(1, 1)

    @cached_property
    def parameters(self) -> tuple[str, ...]:
        return tuple({name: None for layer in self._named for name in layer.parameters})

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

    def without_inert(self, name: str, array: Array) -> Array:
        return np.delete(array, self.inert[name]) if name in self.inert else array

    def layer_of(self, name: str) -> str:
        return self.output if name == "logits" else owner(name)


def uniform(random: np.random.RandomState, limit: float, shape: tuple[int, ...]) -> Array:
    """From integers, whose stream NumPy has frozen."""
    steps = random.randint(-(2**23), 2**23, shape, dtype=np.int32)
    return steps.astype(np.float32) * np.float32(limit / 2**23)
