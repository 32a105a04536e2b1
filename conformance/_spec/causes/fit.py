"""Testing hypotheses. One is accepted only if it explains every element."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from enum import Enum
from typing import Any, NamedTuple

import numpy as np

from conformance._spec.call import TensorCheck

_ITERATIONS = 8


class Kind(Enum):
    UNKNOWN = "no hypothesis fits"
    FAULT = "no right implementation does this"
    VARIANT = "some implementations do this on purpose"
    NOT_FINITE = "it holds NaN or infinity"


class Cause(NamedTuple):
    kind: Kind
    text: str


@dataclass(frozen=True)
class Guess:
    """A cause, and the tensor that it would produce."""

    text: str
    predict: Callable[[], Any]
    kind: Kind = Kind.FAULT

    def confirm(self, check: TensorCheck) -> str | None:
        return self.text if _fits(check, self.predict()) else None


@dataclass(frozen=True)
class Fit:
    """A cause with one unknown number, which stands for ``{}`` in the text."""

    text: str
    predict: Callable[[float], Any]
    start: float
    kind: Kind = Kind.FAULT

    def confirm(self, check: TensorCheck) -> str | None:
        """Gauss-Newton, weighted by the bounds; then the shortest decimal that still fits."""
        value = self.start
        for _ in range(_ITERATIONS):
            now = np.asarray(self.predict(value))
            if now.shape != check.found.shape:
                return None
            step = 1e-4 * (abs(value) or 1e-2)
            slope = (self.predict(value + step) - now) / (step * check.allowed)
            move = float(np.sum(slope * (check.found - now) / check.allowed) / np.sum(slope**2))
            if not np.isfinite(move):
                return None
            value += move
            if abs(move) <= 1e-6 * abs(value):
                break
        if not _fits(check, best := self.predict(value)):
            return None
        # Rounded too far, it would be the right value, as in "scaled by 1".
        enough = max(1.0, min(2 * check.excess(best), 0.9 * check.excess()))
        shortest = (0.0, *(float(f"{value:.{digits}g}") for digits in range(1, 10)))
        value = next((x for x in shortest if check.excess(self.predict(x)) <= enough), value)
        return self.text.format(number(value, 9))


@dataclass(frozen=True)
class Factor:
    """A cause that scales the tensor, and its rounding error with it."""

    text: str
    factor: float
    kind: Kind = Kind.FAULT

    def confirm(self, check: TensorCheck) -> str | None:
        return self.text if replace(check, found=check.found / self.factor).excess() <= 1 else None


Hypothesis = Guess | Fit | Factor


def number(value: float, digits: int = 6) -> str:
    """0.9, 1.001, 1e-3, 2.5e-4."""
    if value == 0 or abs(value) > 0.0099:
        return f"{value:.{digits}g}"
    mantissa, exponent = f"{value:.{digits - 1}e}".split("e")
    return f"{mantissa.rstrip('0').rstrip('.')}e{int(exponent)}"


def _fits(check: TensorCheck, predicted: Any) -> bool:
    """The bounds were made for the right computation, and the guessed one rounds differently.

    So a guess also fits if it comes close to them and leaves under a thousandth of the gap.
    """
    if np.shape(predicted) != check.found.shape:
        return False
    left = np.abs(check.found - predicted).max()
    widest = max(np.max(check.allowed), np.spacing(np.abs(check.found).max()))
    if check.found.shape != check.expected.shape:
        return bool(left <= widest)
    gap = np.abs(check.found - check.expected).max()
    return check.excess(predicted) <= 1 or bool(left <= min(gap / 1000, 100 * widest))
