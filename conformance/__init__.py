"""Tells whether frameworks train ResNet-50 the same way.

The public API is the adapter contract below. Everything else is reached through pytest and the
``conformance`` command.
"""

from conformance._contract import (
    Adapter,
    Batch,
    Environment,
    Evaluation,
    Part,
    Refused,
    Resumable,
    Setup,
    Taps,
    Target,
    Trainer,
    Unavailable,
)
from conformance._layers import Layer, resnet50_layers

__all__ = [
    "Adapter",
    "Batch",
    "Environment",
    "Evaluation",
    "Layer",
    "Part",
    "Refused",
    "Resumable",
    "Setup",
    "Taps",
    "Target",
    "Trainer",
    "Unavailable",
    "resnet50_layers",
]
