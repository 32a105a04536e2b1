"""A 3x3 convolution as cuDNN may compute it: Winograd's F(4x4, 3x3), on the points 0, +-1, +-2.

Each 4x4 tile of the output is ``A' [(G w G') * (B' x B)] A``, summed over channels, where x is the
6x6 window under the tile. The input's gradient is such a convolution of the output's, and the
weight's is ``G' [(A dy A') * (B' x B)] G``, summed over tiles. The 36 products are much larger than
the results that they cancel to, so their rounding is magnified, and spread over the whole tile.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from conformance._core.arrays import Array
from conformance._spec.windows import Pair

Padding = Pair | Array

TILE = 4
_A = np.array([*(np.power(x, range(TILE)) for x in (0, 1, -1, 2, -2)), (0, 0, 0, 1)], float)
_G = np.array([[6, 0, 0], [-4, -4, -4], [-4, 4, -4], [1, 2, 4], [1, -2, 4], [0, 0, 24]]) / 24
_B = np.array(
    [
        [4, 0, -5, 0, 1, 0],
        [0, -4, -4, 1, 1, 0],
        [0, 4, -4, -1, 1, 0],
        [0, -2, -1, 2, 1, 0],
        [0, 2, -1, -2, 1, 0],
        [0, 4, 0, -5, 0, 1],
    ],
    float,
)


@dataclass(frozen=True)
class Products:
    """The 36 matrix products of one result, before the transforms are applied."""

    left: tuple[Array, Array]
    right: tuple[Array, Array]
    """Each is a transform, and the [k, k, rows, columns] blocks that it applies to."""
    back: Array
    arrange: Callable[[Array], Any]
    """From the blocks that `back` gives to the result's own layout."""

    @property
    def mirrored(self) -> Products:
        """The same result, from the reciprocals of the points."""
        left, right = ((matrix[:, ::-1], blocks) for matrix, blocks in (self.left, self.right))
        return replace(self, left=left, right=right, back=self.back[::-1])

    def __call__(self, rounded: Callable[[Array], Array]) -> Any:
        left, right = (rounded(transform(*side)) for side in (self.left, self.right))
        return self.arrange(transform(self.back, left @ right))


def transform(matrix: Array, blocks: Array) -> Any:
    """``matrix block matrix'`` over the first two axes."""
    matrix, size = matrix.astype(blocks.dtype), len(blocks)
    half = (matrix @ blocks.reshape(size, -1)).reshape(len(matrix), size, -1)
    return (matrix @ half).reshape(len(matrix), len(matrix), *blocks.shape[2:])


def of_output(x: Array, weight: Array, padding: Padding) -> Products:
    height, width = x.shape[2:] + 2 * np.asarray(padding) - 2

    def arrange(y: Array) -> Any:
        y = y.reshape(TILE, TILE, len(weight), len(x), -(-height // TILE), -1)
        y = y.transpose(3, 2, 4, 0, 5, 1)
        return y.reshape(*y.shape[:2], y.shape[2] * TILE, -1)[..., :height, :width]

    filters = weight.transpose(2, 3, 0, 1)
    return Products((_G, filters), (_B, _tiles(x, padding, TILE + 2)), _A.T, arrange)


def of_input_gradient(dy: Array, weight: Array, padding: Padding) -> Products:
    return of_output(dy, weight[..., ::-1, ::-1].swapaxes(0, 1), np.subtract(2, padding))


def of_weight_gradient(dy: Array, x: Array, padding: Padding) -> Products:
    windows = _tiles(x, padding, TILE + 2).swapaxes(2, 3)
    return Products(
        (_A, _tiles(dy, 0, TILE)), (_B, windows), _G.T, lambda dw: dw.transpose(2, 3, 0, 1)
    )


def _tiles(x: Array, padding: Padding, size: int) -> Any:
    """[size, size, C, tiles]: windows that start `TILE` apart, with zeros beyond the edges."""
    sides = zip(x.shape[2:], np.broadcast_to(padding, 2), strict=True)
    edges = [(pad, pad + (size - length - 2 * pad) % TILE) for length, pad in sides]
    windows = sliding_window_view(np.pad(x, [(0, 0), (0, 0), *edges]), (size, size), (2, 3))
    tiles = windows[:, :, ::TILE, ::TILE].transpose(4, 5, 1, 0, 2, 3)
    return tiles.reshape(size, size, x.shape[1], -1)
