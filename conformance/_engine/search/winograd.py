"""Room for Winograd's algorithm in the operator test of convolutions, on a device."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np

from conformance._core.arrays import Array
from conformance._spec.reference.operators import Conv
from conformance._spec.search_space import Case
from conformance._spec.winograd import may_use_winograd
from conformance._worker.replay.bounds import Bounds
from conformance._worker.replay.mixed_bounds import AutocastBounds
from conformance._worker.replay.winograd import winograd_allowance


def winograd_allowances(case: Case, inputs: Mapping[str, Array], device: str) -> dict[str, Array]:
    """What to add to each result's bound. An input that is not finite spoils its whole tile.

    These tensors are too small for their errors to tell which algorithm ran.
    """
    padding = (1, 1) if case.padding == "same" else case.padding
    conv, shape = Conv(max(case.stride), max(padding)), inputs["weight"].shape
    if not may_use_winograd(device, conv, shape) or max(case.dilation) > 1 or conv.padding > 2:
        return {}
    bounds = AutocastBounds(case.dtype, 1.0) if case.dtype.endswith("16") else Bounds(case.dtype)
    x, dy = (np.split(inputs[name], case.groups, axis=1) for name in ("x", "dy"))
    weight = np.split(inputs["weight"], case.groups)
    operands = {"y": (x, weight), "dx": (dy, weight), "dweight": (dy, x)}
    allowances = {}
    for name, pair in operands.items():
        groups = [
            winograd_allowance(bounds, name, *own, padding) for own in zip(*pair, strict=True)
        ]
        whole = np.concatenate(groups, axis=0 if name == "dweight" else 1)
        allowances[name] = np.where(np.isnan(whole), np.inf, whole)
    return allowances
