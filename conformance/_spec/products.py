"""The tolerances of an operator whose results are sums of products: convolution and linear.

Under TF32 and autocast, with h for the short format's unit roundoff, a worst case would be h times
the sum of the terms' sizes, which is often more than the result. So what rounding does to the
operands is computed, and what cannot be known is held to its spread: a multiple of h times the
root of the terms' squares.
"""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from conformance._core.contract import Array
from conformance._spec.operator import Operator
from conformance._spec.operator_spec import representable
from conformance._spec.precision import DROPPED_BITS, SIGMAS, Precision, shorten

_SPREAD = 6
"""Six standard deviations of terms with three roundings: two operands, and a partial sum."""


class SumOfProducts(Operator):
    arguments = ("x", "weight", "bias")
    output_axis = 1
    """That of the output's channels or features."""
    weight_axes = (0, 1)
    """Those of the weight's outputs and inputs."""

    def forward_bound(self, precision: Precision, *arguments: Any) -> Any:
        sizes = self.forward(*map(_size, arguments))
        allowed = precision.of_products(sizes, arguments[1].size // sizes.shape[self.output_axis])
        if precision.short:
            [more] = _of_short_operands(precision, lambda *x: [self.forward(*x)], (), arguments)
            allowed = allowed + more + precision.least
        return allowed

    def backward_bound(self, precision: Precision, *arguments: Any) -> tuple[Any, ...]:
        dy, x, weight = arguments[:3]
        dx, *dparameters = self.backward(*map(_size, arguments))
        outputs = dy.shape[self.output_axis]
        allowed = [precision.of_products(dx, outputs * math.prod(weight.shape[2:]))]
        for sizes in dparameters:
            drift = _drift(precision, dy, sizes)
            allowed.append(np.maximum(precision.of_products(sizes, dy.size // outputs), drift))
        extras: list[Iterable[Any]] = []
        if precision.short:
            extras.append(_of_short_operands(precision, self.backward, [dy], arguments[1:]))
        if precision.autocast:
            of_input = self._of_input_sum(precision, dy, x, weight)
            extras.append([of_input, *self._of_batch_sum(precision, *arguments)])
            extras.append([precision.least_gradient] * len(allowed))
        return tuple(sum(more, own) for own, *more in zip(allowed, *extras, strict=True))

    def _of_input_sum(self, precision: Precision, dy: Array, x: Array, weight: Array) -> Any:
        """What summing the input's gradient in the short format adds."""
        return 0.0

    def _of_batch_sum(self, precision: Precision, *arguments: Array) -> Iterator[Any]:
        """A kernel may add each sample's share to a parameter's gradient in the short format.

        The shares can be far larger than their sum, since batch norm makes them cancel.
        """
        dy, x, *parameters = (np.asarray(array, np.float32) for array in arguments)
        sums, squares = ([np.zeros_like(own) for own in parameters] for _ in range(2))
        for sample in zip(dy[:, None], x[:, None], strict=True):
            shares = self.backward(*sample, *parameters)[1:]
            for share, total, square in zip(shares, sums, squares, strict=True):
                total += share
                square += np.square(share, out=share)
                square += np.square(total)
        for square in squares:
            yield SIGMAS * precision.short * np.sqrt(square) + precision.least_gradient * len(x)


def _size(x: Array) -> Any:
    """A tolerance needs few digits, and float32 products take half the time."""
    return np.abs(x, dtype=np.float32)


def _drift(precision: Precision, dy: Array, sizes: Array) -> Any:
    """A flat background gives a filter's gradient equal terms.

    They are counted in each channel, as the output gradients that repeat their neighbour.
    """
    if dy.ndim != 4:
        return 0.0
    repeats = ((dy[..., 1:] == dy[..., :-1]) & (dy[..., 1:] != 0)).sum((0, 2, 3))
    shares = precision.drift(repeats).reshape(-1, *[1] * (sizes.ndim - 1))
    return sizes * shares if repeats.any() else 0.0


def _of_short_operands(
    precision: Precision,
    compute: Callable[..., Sequence[Any]],
    gradients: Sequence[Array],
    values: Sequence[Array],
) -> list[Any]:
    exact = compute(*gradients, *values)
    shifts: list[Any] = [0.0] * len(exact)
    for operands in _roundings(precision, gradients, values):
        rows = zip(shifts, compute(*operands), exact, strict=True)
        shifts = [np.maximum(most, np.abs(own - true)) for most, own, true in rows]
    squares = compute(*map(np.square, (*gradients, *values)))
    return [
        shift + precision.short * (_SPREAD * np.sqrt(square) + 2 * np.abs(true))
        for shift, square, true in zip(shifts, squares, exact, strict=True)
    ]


def _roundings(
    precision: Precision, gradients: Sequence[Array], values: Sequence[Array]
) -> Iterator[list[Array]]:
    """A TF32 kernel may round, or cut the digits off. Autocast's gradients are short already."""
    if precision.autocast:
        yield [*gradients, *(representable(x, precision.name) for x in values)]
    else:
        for nearest in (True, False):
            yield [shorten(x, DROPPED_BITS["tf32"], nearest) for x in (*gradients, *values)]
