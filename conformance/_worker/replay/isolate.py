"""Cuts a wrong tensor's operator call out of the network, as plain data."""

from __future__ import annotations

from dataclasses import asdict
from typing import TYPE_CHECKING, Any

import numpy as np

from conformance._core.arrays import Array

if TYPE_CHECKING:
    from conformance._spec.call import TensorCheck


def case_key(phase: str, where: str) -> str:
    return f"{phase}:{where}"


def isolate(claims: list[TensorCheck], dtype: str) -> tuple[dict[str, Any], dict[str, Array]]:
    """Return each claim's description, and its tensors under ``<key>/<name>``."""
    cases, tensors = {}, {}
    for claim in claims:
        if (call := claim.call) is None:
            continue
        key = case_key(claim.phase, claim.where)
        cases[key] = {
            "operator": type(call.operator).__name__,
            "settings": asdict(getattr(call.operator, "optimizer", call.operator)),
            "count": getattr(call.operator, "count", 0),
            "method": call.method,
            "index": call.index,
            "arguments": list(call.arguments),
        }
        for name, value in call.arguments.items():
            tensors[f"{key}/{name}"] = np.asarray(value, "int64" if name == "labels" else dtype)
        tensors[f"{key}/expected"] = claim.expected
        tensors[f"{key}/allowed"] = np.asarray(claim.allowed, dtype)
    return cases, tensors
