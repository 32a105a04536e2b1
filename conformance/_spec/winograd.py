"""Winograd's F(4x4, 3x3) on the points 0, +-1, +-2, as cuDNN may compute it, and its tolerance.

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

from conformance._core.contract import Array
from conformance._spec.precision import Precision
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


_SPREAD = 4
"""Six standard deviations of a term with three roundings: two operands, and their sum."""
_DIRECT_MOST, _DIRECT_USUAL, _DIRECT_USUAL_SHORT = 0.5, 0.03, 0.25
"""Shares of its bound that a direct convolution uses: at most, and in 99% of its elements."""


def shows_winograd(precision: Precision, found: Array, expected: Array, allowed: Array) -> bool:
    """Whether the errors are more than a direct convolution's, and lie all over the tensor.

    A wrong scale is taken out first, and a few wrong elements do not count. So neither of these
    faults gets a direct convolution the wider bound.
    """
    if found.shape != expected.shape or not (energy := np.square(expected).sum()):
        return False
    shares = np.abs(found - expected * ((found * expected).sum() / energy)) / allowed
    usual = _DIRECT_USUAL_SHORT if precision.short else _DIRECT_USUAL
    return bool(shares.max() > _DIRECT_MOST and (shares > usual).mean() > 0.01)


def winograd_allowance(
    precision: Precision, result: str, first: Array, second: Array, padding: Padding
) -> Any:
    """What to add to the direct bound of "y" (x, weight), "dx" (dy, weight) or "dweight" (dy, x).

    Kernels may differ in which corner of a tile is the noisy one. So each element is allowed its
    tile's largest error, under the usual points and under their mirror image, 0, +-1, +-1/2.
    """
    value, gradient = precision.least, precision.least_gradient
    prepare, steps = {
        "y": (of_output, (value, value)),
        "dx": (of_input_gradient, (value, gradient)),
        "dweight": (of_weight_gradient, (gradient, value)),
    }[result]
    products = prepare(first, second, padding)
    floors = [step / precision.short if step else 0.0 for step in steps]
    spread = np.maximum(*(_spread(x, floors) for x in (products, products.mirrored)))
    terms = products.left[1].shape[-1]
    return (precision.of_sum(terms) + _SPREAD * precision.short) * spread


def _spread(products: Products, floors: list[float]) -> Any:
    """The root of the squares of all that is rounded. Below its floor an operand underflows."""
    values, squares = [], []
    for (matrix, blocks), floor in zip((products.left, products.right), floors, strict=True):
        values.append(own := transform(matrix, blocks))
        # A transform's own terms may cancel.
        square = np.maximum(np.square(own), transform(np.square(matrix), np.square(blocks)))
        squares.append(np.maximum(square, floor**2, out=square))
    sums = squares[0] @ squares[1] + np.square(values[0] @ values[1]) + min(floors) ** 2
    tiles = transform(np.square(products.back), sums)
    return products.arrange(np.broadcast_to(np.sqrt(tiles.max(axis=(0, 1))), tiles.shape))
