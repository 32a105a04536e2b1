"""Tells whether frameworks train the same way.

The public API is the adapter contract, `assert_conforms` for models, `audit` for training loops
and `assert_kernel` for kernels. Everything else is reached through pytest and the ``conformance``
command.
"""

import importlib
from typing import TYPE_CHECKING, Any

from conformance._api import assert_conforms, assert_kernel, audit
from conformance._core.audit import Auditor, Loss, Observed, Rerun, Weight
from conformance._core.contract import (
    Adapter,
    Batch,
    Environment,
    Evaluation,
    Layer,
    Part,
    Refused,
    Resumable,
    Setup,
    Taps,
    Target,
    TokenBatch,
    Trainer,
    Unavailable,
)
from conformance._core.controls import Collective
from conformance._core.errors import CannotJudge
from conformance._core.kernel import Kernel
from conformance._core.phases import begin_phase
from conformance._core.resident import Resident
from conformance._core.user_model import UserModel

if TYPE_CHECKING:
    from conformance._spec.models import model_layers
    from conformance._spec.models.resnet50 import resnet50_layers
    from conformance._spec.tf32 import confirm_tf32

_WITH_NUMPY = {
    "confirm_tf32": "tf32",
    "model_layers": "models",
    "resnet50_layers": "models.resnet50",
}

__all__ = [
    "Adapter",
    "Auditor",
    "Batch",
    "CannotJudge",
    "Collective",
    "Environment",
    "Evaluation",
    "Kernel",
    "Layer",
    "Loss",
    "Observed",
    "Part",
    "Refused",
    "Rerun",
    "Resident",
    "Resumable",
    "Setup",
    "Taps",
    "Target",
    "TokenBatch",
    "Trainer",
    "Unavailable",
    "UserModel",
    "Weight",
    "assert_conforms",
    "assert_kernel",
    "audit",
    "begin_phase",
    "confirm_tf32",
    "model_layers",
    "resnet50_layers",
]


def __getattr__(name: str) -> Any:
    """These are imported on first use, so that ``--help`` does not wait for NumPy."""
    if name not in _WITH_NUMPY:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}._spec.{_WITH_NUMPY[name]}"), name)
