"""Rounding to the formats that have fewer digits than float32."""

from __future__ import annotations

from typing import Any

import numpy as np

from conformance._core.arrays import Array

DROPPED_BITS = {"tf32": 13, "float16": 13, "bfloat16": 16}


def shorten(x: Array, dropped: int, nearest: bool) -> Any:
    """Drop mantissa bits of float32, towards zero or to the nearest, ties to even."""
    bits = np.array(x, np.float32).view(np.uint32)
    if nearest:
        bits = bits + (np.uint32(2 ** (dropped - 1) - 1) + ((bits >> dropped) & np.uint32(1)))
    return (bits >> dropped << dropped).astype(np.uint32).view(np.float32).astype(np.float64)
