"""Windows of any shape over [..., H, W], and the adjoint that adds them back."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

from conformance._core.arrays import Array

OUTSIDE = -1


@dataclass(frozen=True)
class Axis:
    """Windows that slide along one axis."""

    length: int
    kernel: int
    stride: int
    before: int
    after: int
    dilation: int = 1
    ceil_mode: bool = False

    @property
    def room(self) -> int:
        return self.length + self.before + self.after - self.dilation * (self.kernel - 1) - 1

    @property
    def starts_outside(self) -> bool:
        """Rounding up would add a window that starts past the input, and that one is dropped."""
        last = -(-self.room // self.stride)
        return self.ceil_mode and last * self.stride >= self.length + self.before

    @property
    def overhangs(self) -> bool:
        """Rounding up adds a window that reaches past the padding."""
        return self.count > self.room // self.stride + 1

    @property
    def count(self) -> int:
        if not self.ceil_mode:
            return self.room // self.stride + 1
        return -(-self.room // self.stride) + 1 - self.starts_outside

    @property
    def positions(self) -> Array:
        """[window, offset], counted from the first element of the input."""
        starts = self.stride * np.arange(self.count) - self.before
        return starts[:, None] + self.dilation * np.arange(self.kernel)

    @property
    def table(self) -> Array:
        at = self.positions
        return np.where((at >= 0) & (at < self.length), at, OUTSIDE)


def adaptive_table(length: int, count: int) -> Array:
    """Window i spans floor(i length / count) to ceil((i + 1) length / count)."""
    edges = np.arange(count + 1) * length
    starts, ends = edges[:-1, None] // count, -(-edges[1:, None] // count)
    at = starts + np.arange((ends - starts).max())
    return np.where(at < ends, at, OUTSIDE)


@dataclass(frozen=True)
class Windows:
    rows: Array
    columns: Array
    plane: tuple[int, ...]

    @classmethod
    def sliding(cls, rows: Axis, columns: Axis) -> Windows:
        return cls(rows.table, columns.table, (rows.length, columns.length))

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.rows), len(self.columns)

    @property
    def area(self) -> int:
        return int(self.rows.shape[1] * self.columns.shape[1])

    @property
    def inside(self) -> Any:
        return self.unfold(np.ones(self.plane)) > 0

    def unfold(self, x: Array, fill: float = 0.0) -> Any:
        """[..., H, W] to [..., H', W', area]."""
        padded = np.full((*x.shape[:-2], *(length + 1 for length in self.plane)), fill)
        padded[..., :-1, :-1] = x
        windows = padded[..., self.rows[:, None, :, None], self.columns[None, :, None, :]]
        return windows.reshape(*windows.shape[:-2], -1)

    def fold(self, windows: Array) -> Any:
        """Sum each window's elements, which are finite, into the places that they came from."""
        lead, (rows, columns) = windows.shape[:-3], (self.rows, self.columns)
        split = windows.reshape(*lead, *self.shape, rows.shape[1], columns.shape[1])
        grid = split.swapaxes(-2, -3).reshape(*lead, rows.size, columns.size)
        left, right = (
            (table.reshape(-1, 1) == np.arange(length)).astype(float)
            for table, length in zip((rows, columns), self.plane, strict=True)
        )
        return left.T @ grid @ right
