"""How far one trajectory lies from another."""

from __future__ import annotations

from typing import Any

import numpy as np

from conformance._core.arrays import Array
from conformance._io.runs.run import Trajectory

# An update is measured against at least this share of its weight, since it may be exactly zero.
_SMALLEST_UPDATE = 2.0**-20


def relative_errors(found: Trajectory, expected: Trajectory) -> dict[str, Array]:
    """For each quantity, [step or evaluation, tensor]. What is not finite is infinitely far."""
    with np.errstate(all="ignore"):
        floor = _SMALLEST_UPDATE * _length(expected.parameters[1:])
        updates = (np.diff(x.parameters, axis=0) for x in (found, expected))
        return {
            "loss": _relative(found.losses[:, None, None], expected.losses[:, None, None]),
            "buffers": _relative(found.buffers, expected.buffers),
            "gradients": _relative(found.gradients, expected.gradients),
            "updates": _relative(next(updates), next(updates), floor),
            "eval_loss": _relative(
                found.eval_losses[:, None, None], expected.eval_losses[:, None, None]
            ),
            "eval_logits": _relative(found.logits[:, None], expected.logits[:, None]),
        }


def _relative(found: Array, expected: Array, floor: Any = 0.0) -> Array:
    distance = _length(found - expected)
    error = np.where(distance == 0, 0.0, distance / (_length(expected) + floor))
    return np.where(np.isfinite(error), error, np.where(np.isfinite(distance), 1e30, np.inf))


def _length(sketches: Array) -> Any:
    return np.linalg.norm(sketches, axis=-1)
