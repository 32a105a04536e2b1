"""Numbers that carry a bound on their rounding error, so that an equation gives its own tolerance.

Each operation adds its own rounding to what it inherits. Inputs start with one rounding, which lets
a kernel rearrange the equation as far as the problem's conditioning permits, and no further. An
infinite error means that any answer is right, as after a division by what may be zero.

The functions at the end take plain arrays too. An equation that is written with them, with
arithmetic, and with NumPy's `exp`, `log` and `maximum` serves for both.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from conformance._core.contract import Array
from conformance._spec.precision import PRECISIONS, Precision

Tensor = Any
"""An array, or a `Rounded`."""
_EXACT = Precision("exact", 0, 0, 0, math.inf)


def _size(x: Any) -> Any:
    return np.where(np.isfinite(x), np.abs(x), 0)


class Rounded:
    def __init__(self, value: Any, error: Any, precision: Precision) -> None:
        self.value: Array = np.asarray(value, np.float64)
        self.error: Array = np.broadcast_to(error, self.value.shape)
        self.precision = precision

    @classmethod
    def of(cls, value: Any, dtype: str) -> Rounded:
        return _result(value, 0.0, PRECISIONS[dtype])

    @property
    def shape(self) -> tuple[int, ...]:
        return self.value.shape

    @property
    def ndim(self) -> int:
        return self.value.ndim

    def reshape(self, *shape: Any) -> Rounded:
        return self.move(lambda x: x.reshape(*shape))

    def move(self, rearrange: Callable[[Array], Any]) -> Rounded:
        """Apply a function that only selects or repeats elements."""
        return Rounded(rearrange(self.value), rearrange(self.error), self.precision)

    def __getitem__(self, index: Any) -> Rounded:
        return self.move(lambda x: x[index])

    def widened(self, by: Any) -> Rounded:
        return Rounded(self.value, self.error + by, self.precision)

    def undefined(self, where: Any) -> Rounded:
        return self.widened(np.where(where, np.inf, 0))

    def __neg__(self) -> Rounded:
        return Rounded(-self.value, self.error, self.precision)

    def __add__(self, other: Any) -> Rounded:
        b, precision = self._meet(other)
        return _result(self.value + b.value, self.error + b.error, precision)

    def __mul__(self, other: Any) -> Rounded:
        b, precision = self._meet(other)
        error = self.error * (_size(b.value) + b.error) + _size(self.value) * b.error
        return _result(self.value * b.value, error, precision)

    def __truediv__(self, other: Any) -> Rounded:
        b, precision = self._meet(other)
        value, room = self.value / b.value, np.abs(b.value) - b.error
        error = (self.error + _size(value) * b.error) / np.where(np.isnan(room), 1, room)
        return _result(value, np.where(room <= 0, np.inf, error), precision)

    def __sub__(self, other: Any) -> Rounded:
        return self + -self._meet(other)[0]

    def __rsub__(self, other: Any) -> Rounded:
        return self._meet(other)[0] - self

    def __rtruediv__(self, other: Any) -> Rounded:
        return self._meet(other)[0] / self

    __radd__ = __add__
    __rmul__ = __mul__

    def __pow__(self, power: float) -> Rounded:
        """A square root, or a whole power."""
        if power != 0.5:
            return self if power == 1 else self * self ** (power - 1)
        size = _size(self.value)
        slope = 1 / (np.sqrt(size) + np.sqrt(np.maximum(size - self.error, 0)))
        error = np.fmin(self.error * slope, np.sqrt(self.error))
        return _result(np.sqrt(self.value), error, self.precision)

    def exp(self) -> Rounded:
        value = np.exp(self.value)
        inherited = np.exp(self.value + self.error) * -np.expm1(-self.error)
        return _result(value, _size(inherited), self.precision).undefined(np.isinf(self.error))

    def log(self) -> Rounded:
        share = np.where(np.isfinite(self.value), self.error / self.value, 0)
        return _result(np.log(self.value), -np.log1p(-share), self.precision)

    def sum(self, axis: int | tuple[int, ...] | None = None, keepdims: bool = False) -> Rounded:
        def add(x: Array) -> Any:
            return x.sum(axis, keepdims=keepdims)

        return self.summed(add, self.value.size // add(self.value).size)

    def mean(self, axis: int | tuple[int, ...], keepdims: bool = False) -> Rounded:
        count = self.value.size // self.value.sum(axis).size
        return self.summed(lambda x: x.mean(axis, keepdims=keepdims), count)

    def summed(self, add: Callable[[Array], Any], terms: int) -> Rounded:
        """Apply a linear map without negative coefficients that adds up to `terms` elements."""
        value = add(self.value)
        error = add(self.error + self.precision.of_sum(terms) * _size(self.value))
        # Equal terms round alike, so a plain running sum of them drifts.
        drift = self.precision.drift(terms) * _size(value)
        return _result(value, error + drift, self.precision)

    def __array_ufunc__(self, ufunc: Any, method: str, *operands: Any) -> Rounded:
        if ufunc in (np.exp, np.log):
            return self.exp() if ufunc is np.exp else self.log()
        a, b = (self._meet(x)[0] for x in operands)
        if ufunc is np.maximum:
            return Rounded(ufunc(a.value, b.value), ufunc(a.error, b.error), self.precision)
        name = {"add": "add", "subtract": "sub", "multiply": "mul", "divide": "truediv"}
        result: Rounded = getattr(a, f"__{name[ufunc.__name__]}__")(b)
        return result

    def _meet(self, other: Any) -> tuple[Rounded, Precision]:
        rounded = other if isinstance(other, Rounded) else Rounded(other, 0.0, _EXACT)
        return rounded, max(self.precision, rounded.precision, key=lambda x: x.operation)


def _result(value: Any, inherited: Any, precision: Precision) -> Rounded:
    size = _size(value)
    error = inherited + precision.operation * size + precision.underflow
    return Rounded(value, np.where(size + error < precision.largest, error, np.inf), precision)


def value_of(x: Tensor) -> Any:
    return x.value if isinstance(x, Rounded) else x


def constant(value: Any, like: Tensor) -> Tensor:
    if isinstance(like, Rounded):
        return Rounded(value, 0, like.precision)
    return np.asarray(value, like.dtype)


def moved(x: Tensor, rearrange: Callable[[Array], Any]) -> Tensor:
    return x.move(rearrange) if isinstance(x, Rounded) else rearrange(x)


def only(x: Tensor, kept: Any) -> Tensor:
    """Zero elsewhere, even in place of NaN."""
    return moved(x, lambda own: np.where(kept, own, 0))


def widened(x: Tensor, by: Any) -> Tensor:
    return x.widened(by) if isinstance(x, Rounded) else x


def undefined(x: Tensor, where: Any) -> Tensor:
    return x.undefined(where) if isinstance(x, Rounded) else x


def summed(x: Tensor, add: Callable[[Array], Any], terms: int) -> Tensor:
    return x.summed(add, terms) if isinstance(x, Rounded) else add(x)


def smooth(x: Tensor, function: Callable[[Array], Any]) -> Tensor:
    """Apply an elementwise function that rises throughout and stays within 1, such as tanh.

    Vectorised kernels use a polynomial, whose error does not shrink with the value.
    """
    if not isinstance(x, Rounded):
        return np.asarray(function(x), x.dtype)
    low, value, high = map(function, (x.value - x.error, x.value, x.value + x.error))
    return _result(value, np.maximum(high - value, value - low) + x.precision.few, x.precision)


def with_bias(y: Tensor, bias: Tensor | None, terms: int) -> Tensor:
    """A kernel may start its running sum from the bias, so each term rounds it again."""
    if isinstance(bias, Rounded):
        bias = bias.widened(y.precision.of_sum(terms) * np.abs(bias.value))
    return y if bias is None else y + bias


def products(f: Callable[[Array, Array], Any], a: Tensor, b: Tensor, terms: int) -> Tensor:
    """Apply `f`, each of whose results is a sum of up to `terms` products of `a` and `b`."""
    if not isinstance(a, Rounded):
        return f(a, b)
    precision, size_a, size_b = a._meet(b)[1], _size(a.value), _size(b.value)
    sizes = f(size_a, size_b)
    inherited = f(a.error, size_b + b.error) + f(size_a, b.error)
    if precision.name == "tf32":
        inherited += 4 * precision.short * sizes
    return _result(f(a.value, b.value), inherited + precision.of_products(sizes, terms), precision)


def matmul(a: Tensor, b: Tensor) -> Tensor:
    return products(np.matmul, a, b, a.shape[-1])


def transposed(x: Tensor) -> Tensor:
    return moved(x, lambda own: own.swapaxes(-1, -2))


def summed_to(x: Tensor, shape: tuple[int, ...]) -> Tensor:
    """The gradient of an argument of that shape which was broadcast to this one's."""
    padded = (1,) * (x.ndim - len(shape)) + shape
    axes = tuple(np.flatnonzero(np.less(padded, x.shape)))
    return (x.sum(axes, keepdims=True) if axes else x).reshape(shape)
