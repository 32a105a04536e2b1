"""The tolerance of a convolution that ran as Winograd's F(4x4, 3x3), and how to tell."""

from __future__ import annotations

from typing import Any

import numpy as np

from conformance._core.arrays import Array
from conformance._spec import winograd
from conformance._spec.precision import Precision
from conformance._spec.winograd import Products, transform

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
    precision: Precision, result: str, first: Array, second: Array, padding: winograd.Padding
) -> Any:
    """What to add to the direct bound of "y" (x, weight), "dx" (dy, weight) or "dweight" (dy, x).

    Kernels may differ in which corner of a tile is the noisy one. So each element is allowed its
    tile's largest error, under the usual points and under their mirror image, 0, +-1, +-1/2.
    """
    value, gradient = precision.least, precision.least_gradient
    prepare, steps = {
        "y": (winograd.of_output, (value, value)),
        "dx": (winograd.of_input_gradient, (value, gradient)),
        "dweight": (winograd.of_weight_gradient, (gradient, value)),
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
