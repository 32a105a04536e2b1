"""Whether a gradient is the derivative of the forward: by finite differences, with no formula.

Along a direction t, <dx, t> must equal <dy, dy/dt>. Differences over one and two steps give the
slope, and what is left in the third and fourth differences bounds its error. Those are large
exactly at a non-differentiable point, where any gradient between the two sides is then accepted.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from conformance._core.arrays import wide
from conformance._core.audit import Tensors
from conformance._core.contract import Array
from conformance._judge.rounding import unit_of

_STEPS = {"float64": 2.0**-17, "float32": 2.0**-8}
_COARSE_STEP = 2.0**-3
_ELEMENTS, _TRACE = 64, 1e-16
_WHOLE_UP_TO = 512


class Trial(NamedTuple):
    share: float
    """The worst gap, as a multiple of its tolerance."""
    resolution: float
    """The least relative scaling of the gradient that would fail."""

    @property
    def agrees(self) -> bool:
        return self.share <= 1


@dataclass(frozen=True)
class Differences:
    forward: Callable[[Tensors], Tensors]
    dtype: str
    inputs: Sequence[Array]
    gradients: Tensors
    target: int

    def along(self, direction: Array) -> tuple[float, float]:
        """The slope and its error. NaN if it leaves the function's domain, or is outside it."""
        step, x = _STEPS.get(self.dtype, _COARSE_STEP), self.inputs[self.target]
        a, b, middle, c, d = (self.at(x + k * step * direction) for k in range(-2, 3))
        slope = error = 0.0
        for i, dy in enumerate(self.gradients):
            if dy is not None:
                # A masked element may get a trace of a gradient, which counts for nothing.
                is_trace = np.abs(dy) <= _TRACE * np.abs(dy).max(initial=0)
                read = (dy != 0) & (np.isfinite(middle[i]) | ~is_trace)
                near, far, at = (c[i] - b[i])[read], (d[i] - a[i])[read], middle[i][read]
                fourth = (a[i] + d[i] - 4 * (b[i] + c[i]))[read] + 6 * at
                rough = np.abs(far - 2 * near) + np.abs(fourth) / 2
                rounding = 4 * unit_of(self.dtype) * np.linalg.norm(dy[read] * at)
                slope += float(dy[read] @ (8 * near - far)) / 12 / step
                error += float(np.abs(dy[read]) @ rough + rounding) / step
        return slope, error

    def _along_or_nan(self, direction: Array) -> tuple[float, float]:
        """A function may raise outside its domain."""
        try:
            return self.along(direction)
        except Exception:
            return np.nan, np.nan

    def at(self, x: Array) -> list[Any]:
        """The outputs, with `x` for the target input."""
        inputs = [np.asarray(x) if i == self.target else own for i, own in enumerate(self.inputs)]
        return [y if y is None else wide(y) for y in self.forward(inputs)]

    def sizes(self) -> Iterator[Any]:
        """How far each element may move: first with a floor, then so that none changes sign,
        and then so that none passes 1 either, where many domains end."""
        size = np.abs(self.inputs[self.target])
        size = np.where(size < 1e30, size, 0)
        yield np.maximum(size, np.median(size[size > 0]) if size.any() else 1.0)
        yield size
        yield np.minimum(size, np.abs(size - 1))

    def trial(self, found: Array, allowed: Any, directions: Sequence[Array]) -> Trial | None:
        """Along the gradient's own signs, and along `directions`. None if that cannot be done."""
        found, allowed = np.nan_to_num(found, posinf=0, neginf=0), np.nan_to_num(allowed, posinf=0)
        for size in self.sizes():
            shares, resolutions = [], []
            for direction in (np.sign(found), *directions):
                slope, error = self._along_or_nan(t := direction * size)
                own = float(np.sum(found * t))
                error += float(np.sum(allowed * np.abs(t))) + 1e-300
                shares.append(abs(own - slope) / error)
                resolutions.append((error + abs(own - slope)) / abs(own) if own else 0.0)
            if np.isfinite(shares).all():
                return Trial(max(shares), resolutions[0])
        return None

    def elements(self, found: Array, random: np.random.Generator) -> tuple[Array, Array]:
        """The derivative and its error at the largest and some other elements; elsewhere, any."""
        places = np.arange(found.size)
        if found.size > _WHOLE_UP_TO:
            largest = np.argsort(np.abs(found), axis=None)[-_ELEMENTS // 2 :]
            places = np.union1d(largest, random.choice(found.size, _ELEMENTS // 2))
        expected, allowed = np.full(found.size, np.nan), np.full(found.size, np.inf)
        size = np.ravel(next(self.sizes()))
        for place in places:
            direction = np.where(np.arange(found.size) == place, size, 0).reshape(found.shape)
            expected[place], allowed[place] = np.divide(self.along(direction), size[place])
        return expected.reshape(found.shape), allowed.reshape(found.shape)
