"""Sliding windows over [N, C, H, W], and the adjoint that adds them back."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from conformance._core.arrays import Array


def unfold(x: Array, kernel: int, stride: int, padding: int, fill: float = 0.0) -> Array:
    """Return [C, kernel * kernel, N, H', W'], so that a convolution is one matrix product."""
    x = x.swapaxes(0, 1)
    if kernel == 1 and not padding:
        return x[:, None, :, ::stride, ::stride]
    channels, count, height, width = x.shape
    padded = np.full((channels, count, height + 2 * padding, width + 2 * padding), fill, x.dtype)
    padded[:, :, padding : padding + height, padding : padding + width] = x
    return np.stack(list(_offsets(padded, kernel, stride)), axis=1)


def fold(windows: Array, shape: tuple[int, ...], kernel: int, stride: int, padding: int) -> Array:
    """Sum each window's elements into the places of an [N, C, H, W] array that they came from."""
    if kernel == stride == 1 and not padding:
        return windows[:, 0].swapaxes(0, 1)
    count, channels, height, width = shape
    padded = np.zeros((channels, count, height + 2 * padding, width + 2 * padding), windows.dtype)
    for offset, view in enumerate(_offsets(padded, kernel, stride)):
        view += windows[:, offset]
    return padded[:, :, padding : padding + height, padding : padding + width].swapaxes(0, 1)


def _offsets(padded: Array, kernel: int, stride: int) -> Iterator[Array]:
    rows, columns = (size - kernel + 1 for size in padded.shape[2:])
    for top in range(kernel):
        for left in range(kernel):
            yield padded[:, :, top : top + rows : stride, left : left + columns : stride]
