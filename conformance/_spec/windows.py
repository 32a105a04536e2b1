"""Windows over [N, C, H, W], and the adjoint that adds them back."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from conformance._core.contract import Array

OUTSIDE = -1
Pair = int | tuple[int, ...]
"""One number stands for both height and width."""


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

    @property
    def padded(self) -> int:
        """Its length with as much padding as the windows reach."""
        span = (self.count - 1) * self.stride + self.dilation * (self.kernel - 1) + 1
        return max(span, self.before + self.length)

    def offsets(self) -> list[slice]:
        """For each place in a window, its elements of the padded axis."""
        starts = (self.dilation * offset for offset in range(self.kernel))
        return [slice(x, x + self.stride * (self.count - 1) + 1, self.stride) for x in starts]


def pair(value: Pair) -> tuple[int, ...]:
    return (value, value) if isinstance(value, int) else value


class Windows:
    """They slide over a plane. Unfolded, a convolution is one matrix product."""

    def __init__(self, rows: Axis, columns: Axis) -> None:
        self.axes = rows, columns
        self.plane, self.shape = (rows.length, columns.length), (rows.count, columns.count)
        self.area = rows.kernel * columns.kernel

    @property
    def inside(self) -> Any:
        return self.unfold(np.ones((1, 1, *self.plane))) > 0

    def unfold(self, x: Array, fill: float = 0.0) -> Any:
        """[N, C, H, W] to [C, area, N, H', W']."""
        x, (rows, columns) = x.swapaxes(0, 1), self.axes
        if self.area == 1 and (rows.padded, columns.padded) == self.plane:
            return next(self._views(x))[:, None]
        padded = np.full((*x.shape[:2], rows.padded, columns.padded), fill, x.dtype)
        self._interior(padded)[...] = x
        return np.stack(list(self._views(padded)), axis=1)

    def fold(self, windows: Array) -> Any:
        """Sum each window's elements into the places that they came from."""
        rows, columns = self.axes
        if self.area == 1 and (rows.padded, columns.padded) == self.plane == self.shape:
            return windows[:, 0].swapaxes(0, 1)
        lead = len(windows), windows.shape[2]
        padded = np.zeros((*lead, rows.padded, columns.padded), windows.dtype)
        for offset, view in enumerate(self._views(padded)):
            view += windows[:, offset]
        return self._interior(padded).swapaxes(0, 1)

    def _interior(self, padded: Array) -> Array:
        rows, columns = (slice(x.before, x.before + x.length) for x in self.axes)
        return padded[..., rows, columns]

    def _views(self, padded: Array) -> Iterator[Array]:
        rows, columns = (axis.offsets() for axis in self.axes)
        return (padded[..., row, column] for row in rows for column in columns)


class AdaptiveWindows(Windows):
    """Window i spans floor(i length / count) to ceil((i + 1) length / count)."""

    def __init__(self, plane: tuple[int, ...], output: tuple[int, ...]) -> None:
        self.plane, self.shape = (plane[0], plane[1]), (output[0], output[1])
        rows, columns = map(self._table, plane, output)
        self.area = rows.shape[1] * columns.shape[1]
        places = np.broadcast_arrays(rows.T[:, None, :, None], columns.T[None, :, None, :])
        self._index: Any = (..., *(x.reshape(self.area, *output) for x in places))

    def unfold(self, x: Array, fill: float = 0.0) -> Any:
        padded = np.pad(x, [(0, 0), (0, 0), (0, 1), (0, 1)], constant_values=fill)
        return padded[self._index].transpose(1, 2, 0, 3, 4)

    def fold(self, windows: Array) -> Any:
        lead = windows.shape[2], len(windows)
        padded = np.zeros((*lead, *(length + 1 for length in self.plane)), windows.dtype)
        np.add.at(padded, self._index, windows.transpose(2, 0, 1, 3, 4))
        return padded[..., :-1, :-1]

    @staticmethod
    def _table(length: int, count: int) -> Array:
        edges = np.arange(count + 1) * length
        starts, ends = edges[:-1, None] // count, -(-edges[1:, None] // count)
        at = starts + np.arange((ends - starts).max())
        return np.where(at < ends, at, OUTSIDE)
