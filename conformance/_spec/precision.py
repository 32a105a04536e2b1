"""The model of rounding from which every tolerance follows.

A sum of n terms is off by at most ``(16 + 2 sqrt(n)) u sum|terms|``, where u is the accumulator's
unit roundoff. The 16 covers the roundings inside a term. The square root holds because the
roundings of a running sum do not all fall one way: for the worst order and signs, twice the root
is six standard deviations.
"""

import math
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from conformance._core.contract import Array, Setup

DROPPED_BITS = {"tf32": 13, "float16": 13, "bfloat16": 16}
_FLOAT8 = {
    "float8_e8m0fnu": (23, 2.0**-127, 2.0**127),
    "float8_e5m2": (21, 2.0**-16, 57344),
    "float8_e5m2fnuz": (21, 2.0**-17, 57344),
    "float8_e4m3fn": (20, 2.0**-9, 448),
    "float8_e4m3fnuz": (20, 2.0**-10, 240),
}
"""The bits that each drops, its smallest value and its largest."""
DROPPED_BITS |= {name: x[0] for name, x in _FLOAT8.items()}
COARSEST_FIRST = (*_FLOAT8, "bfloat16", "float16", "tf32", "float32", "float64")
SIGMAS = 3.5
"""A rounding's standard deviation is at most 1 / sqrt(3) of the unit, so this is six of those."""


@dataclass(frozen=True)
class Precision:
    name: str
    unit: float
    """The unit roundoff of an accumulator: float32's for the shorter formats."""
    operation: float
    """The relative error of one operation."""
    underflow: float
    """What one operation can lose near zero."""
    largest: float
    loss_scale: float = 1.0

    @property
    def short(self) -> float:
        """The unit roundoff of a product's operands, if they are shorter than float32."""
        return 2.0 ** (DROPPED_BITS[self.name] - 24) if self.name in DROPPED_BITS else 0.0

    @property
    def autocast(self) -> bool:
        """Whether activations and their gradients are stored short too."""
        return self.name.endswith("16")

    @property
    def is_float8(self) -> bool:
        return self.name in _FLOAT8

    @property
    def few(self) -> float:
        return 16 * self.unit

    @property
    def tiny(self) -> float:
        """Covers the terms that a kernel flushes to zero."""
        return 2.0 ** (-1022 if self.name == "float64" else -126) / self.unit

    @property
    def passed_on(self) -> float:
        """The relative error of a gradient that is only copied, scaled or added to a few others."""
        return 4 * self.short if self.autocast else self.few

    @property
    def least(self) -> float:
        """The step between the smallest values, where `tiny` does not cover it."""
        return self.underflow if self.name == "float16" or self.is_float8 else 0.0

    @property
    def least_gradient(self) -> float:
        return 4 * self.least / self.loss_scale

    def of_sum(self, terms: int) -> float:
        return self.few + 2 * math.sqrt(terms) * self.unit

    def drift(self, terms: Any) -> Any:
        """Equal terms round alike, so a plain running sum of them is off by this share."""
        return terms * self.unit / 2

    def of_statistic(self, terms: int) -> float:
        """A mean often has equal terms: a flat part of an image, or an average's gradient."""
        return float(self.of_sum(terms) + self.drift(terms))

    def of_products(self, sizes: Array, terms: int) -> Any:
        """From the sums of the products' sizes, which it overwrites.

        Their mean is added for algorithms such as Winograd's, whose errors are not local.
        """
        sizes += sizes.mean()
        sizes *= self.of_sum(terms)
        return sizes


# Four unit roundoffs leave room for vectorised exp, log and 1 / sqrt. The 16-bit types compute
# those in float32, and get two: one for the result and one for a rounded scalar.
PRECISIONS = {
    x.name: x
    for x in (
        Precision("float32", 2.0**-24, 4 * 2.0**-24, 2.0**-124, 3.4e38),
        Precision("float64", 2.0**-53, 4 * 2.0**-53, 2.0**-1020, 1.7e308),
        Precision("bfloat16", 2.0**-24, 2 * 2.0**-8, 2.0**-124, 3.3e38),
        Precision("float16", 2.0**-24, 2 * 2.0**-11, 2.0**-24, 65504),
        Precision("tf32", 2.0**-24, 4 * 2.0**-24, 2.0**-124, 3.4e38),
        *(Precision(k, 2.0**-24, 2.0 ** (x[0] - 23), *x[1:]) for k, x in _FLOAT8.items()),
    )
}


def coarsest(dtypes: Iterable[str]) -> str:
    """Empty if none of them is a floating-point format."""
    given = set(dtypes)
    return next((x for x in COARSEST_FIRST if x in given), "")


def precision_of(setup: Setup, loss_scale: float = 1.0) -> Precision:
    return replace(PRECISIONS[setup.precision or setup.dtype], loss_scale=loss_scale)


def in_short_format(x: Array, precision: str) -> Array:
    """Rounded so that casting it to that mixed precision, if it is one, changes nothing."""
    bits = DROPPED_BITS.get(precision)
    return shorten(x, bits, nearest=True).astype(np.float32) if bits else x


def shorten(x: Array, dropped: int, nearest: bool) -> Any:
    """Drop mantissa bits of float32, towards zero or to the nearest, ties to even."""
    bits = np.array(x, np.float32).view(np.uint32)
    if nearest:
        bits = bits + (np.uint32(2 ** (dropped - 1) - 1) + ((bits >> dropped) & np.uint32(1)))
    return (bits >> dropped << dropped).astype(np.uint32).view(np.float32).astype(np.float64)
