"""SGD with momentum and L2 decay, as torch defines it."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from conformance._contract import Array

_CACHED_ELEMENTS = 2**14


@dataclass(frozen=True)
class SGD:
    """velocity = momentum velocity + gradient + decay weight; weight -= rate velocity."""

    learning_rate: float
    momentum: float
    weight_decay: float

    def update(self, weight: Array, gradient: Array, velocity: Array) -> None:
        """Change `weight` and `velocity`, which are contiguous, in place."""
        for w, g, v in blocks(weight, gradient, velocity):
            v *= self.momentum
            v += g + self.weight_decay * w
            w -= self.learning_rate * v


def blocks(*arrays: Array) -> Iterator[list[Array]]:
    """Matching flat pieces that fit the cache: several times faster than whole-array passes."""
    flat = [array.reshape(-1) for array in arrays]
    for start in range(0, flat[0].size, _CACHED_ELEMENTS):
        yield [array[start : start + _CACHED_ELEMENTS] for array in flat]
