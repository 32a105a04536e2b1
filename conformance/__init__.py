"""Tells whether frameworks train ResNet-50 the same way.

The public API is the adapter contract, and `assert_conforms` for models. Everything else is
reached through pytest and the ``conformance`` command.
"""

from conformance._api import assert_conforms
from conformance._core.contract import (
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
from conformance._core.errors import CannotJudge
from conformance._core.layers import Layer, resnet50_layers
from conformance._core.phases import begin_phase

__all__ = [
    "Adapter",
    "Batch",
    "CannotJudge",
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
    "assert_conforms",
    "begin_phase",
    "resnet50_layers",
]
