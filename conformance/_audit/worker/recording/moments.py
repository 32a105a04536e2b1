"""Sums over an activation's rows, which add up however the rows are split among passes and ranks.

They are one array: the elements, the rows, the sum and the sum of squares, and then sketches of
those two sums for each column.
"""

import math
from typing import Any

import numpy as np

from conformance._audit.worker.recording.record import NARROW, sketch
from conformance._core.contract import Array
from conformance._core.resident import device_of
from conformance._judge.steps import norm, share

COUNT, ROWS, SUM, SQUARES = range(4)
_SUMS, _SQUARES = slice(4, 4 + NARROW), slice(4 + NARROW, None)
_PIECE = 2**18


def moments_of(values: Any) -> Array:
    """Of an array or a `Resident` one, whose last axis has the columns."""
    width, device = values.shape[-1] if values.ndim > 1 else 1, device_of(values)
    rows, sums, squares = values.reshape(-1, width), 0, 0
    count = max((device.piece if device else _PIECE) // width, 1)
    for start in range(0, rows.shape[0], count):
        piece = rows[start : start + count]
        piece = (device.wide(piece) if device else piece.astype(np.float64)) * 1.0
        sums, squares = sums + piece.sum(0), squares + (piece * piece).sum(0)
    found = np.zeros(4 + 2 * NARROW)
    found[[COUNT, ROWS]] = values.size, rows.shape[0]
    for total, place, columns in ((SUM, _SUMS, sums), (SQUARES, _SQUARES, squares)):
        on_host = np.array(columns.tolist())  # type: ignore[attr-defined]
        found[total], found[place][:width] = on_host.sum(), sketch(on_host, NARROW)
    return found


def scaled(moments: Array, factor: float) -> Array:
    """Those of the values times `factor`."""
    found = moments.copy()
    found[SUM] *= factor
    found[_SUMS] *= factor
    found[SQUARES] *= factor**2
    found[_SQUARES] *= factor**2
    return found


def ratio(found: Array, expected: Array) -> float:
    """Of the values' sizes."""
    return math.sqrt(share(found[SQUARES], expected[SQUARES]))


def distance_of_sums(found: Array, expected: Array, by_column: bool) -> float:
    """Relative to the sums or, where they cancel, to the values."""
    part = _SUMS if by_column else SUM
    size = max(norm(expected[part]), math.sqrt(expected[SQUARES]))
    return share(norm(found[part] - expected[part]), size)


def distance(found: Array, expected: Array) -> float:
    """About the relative error of as many values. Columns count only if the widths are equal."""
    by_column = bool(found[ROWS] == expected[ROWS])
    part = _SQUARES if by_column else SQUARES
    of_squares = share(norm(found[part] - expected[part]), 2 * norm(expected[part]))
    return max(distance_of_sums(found, expected, by_column), of_squares)
