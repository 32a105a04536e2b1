"""Setting a mask's elements apart, so that their size does not become the others' tolerance."""

import numpy as np

from conformance._core.contract import Array

HUGE, INFINITE = "#huge", "#infinite"
"""The suffixes of those parts' names."""
_LEAST = 32
_GAP = 8
_OVERFLOW = 2.0**127
"""From here on a number counts as infinite: each type has its own lowest, and masks use it."""


def find_cutoff(x: Array) -> float | None:
    """A size in the gap below a mask's elements. None if there are no such elements."""
    sizes = np.abs(x)
    if not sizes.max(initial=0) >= _LEAST:
        return None
    ordinary = sizes[sizes < _LEAST]
    large = np.unique(np.minimum(sizes[sizes >= _LEAST], _OVERFLOW)).astype(np.float64)
    below = np.append(ordinary.max() if ordinary.size else large[0], large[:-1])
    above = large[(large > _GAP * below) | (large == _OVERFLOW)]
    return float(above[0]) / 2 if above.size else None


def split(x: Array, cutoff: float | None) -> dict[str, Array]:
    """By suffix: the infinities' signs, the huge elements and the rest. Each has zeros elsewhere.

    NaN stays with the rest.
    """
    if cutoff is None:
        return {"": x}
    masked, infinite = np.abs(x) >= cutoff, np.abs(x) >= _OVERFLOW
    return {
        INFINITE: np.where(infinite, np.sign(x), 0),
        HUGE: np.where(masked & ~infinite, x, 0),
        "": np.where(masked, 0, x),
    }


def unmasked(x: Array) -> Array:
    """The ordinary elements, or one zero if there are none."""
    cutoff = find_cutoff(x)
    rest = x if cutoff is None else x[np.abs(x) < cutoff]
    return rest if rest.size else np.zeros(1)
