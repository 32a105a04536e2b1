"""A layer as data, for the reference and for adapters whose framework lacks the model."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

IMAGES = "images"

Shapes = dict[str, tuple[int, ...]]


@dataclass(frozen=True)
class Layer:
    """One layer, with torchvision's names and layouts. Its name is also its tap's."""

    name: str
    kind: str
    """ResNet-50 has "conv", "batch_norm", "relu", "add", "max_pool", "average_pool" and "linear".
    The average pool is global and gives [N, C, 1, 1]. A linear layer flattens its input."""
    inputs: tuple[str, ...]
    """Earlier layers, or "images"."""
    parameters: Shapes = field(default_factory=dict)
    """The weight, then any bias."""
    buffers: Shapes = field(default_factory=dict)
    """The running mean, then the running variance."""
    kernel: int = 1
    stride: int = 1
    padding: int = 0
    options: Mapping[str, Any] = field(default_factory=dict)
    """Any others, by their names in the operator search."""


def owner(name: str) -> str:
    """The layer that a parameter or a buffer belongs to. Any other name stays as it is."""
    layer, _, last = name.rpartition(".")
    return layer if last in ("weight", "bias", "running_mean", "running_var") else name
