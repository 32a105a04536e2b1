"""The ports at which both models are cut, and how a tensor crosses from one to the other."""

from __future__ import annotations

from dataclasses import dataclass, replace

from conformance._core.arrays import Array
from conformance._io.port.survey import Shape, squeezed
from conformance._judge.port.pairing import Pair, Pairing

_AXES: dict[tuple[int, ...], tuple[int, ...]] = {
    (0, 2, 3, 1): (0, 3, 1, 2),
    (0, 3, 1, 2): (0, 2, 3, 1),
}
"""To and from channels-last, each with its inverse."""


@dataclass(frozen=True)
class Cut:
    pair: Pair
    side: str
    mine: str
    theirs: str
    shapes: tuple[Shape, Shape]
    """Mine, then theirs."""
    axes: tuple[int, ...] = ()

    def to_mine(self, x: Array) -> Array:
        return x.transpose(self.axes) if self.axes else x.reshape(self.shapes[0])

    def to_theirs(self, x: Array) -> Array:
        """One of another shape than was surveyed is left to be found wrong."""
        if list(x.shape) != self.shapes[0]:
            return x
        return x.transpose(_AXES[self.axes]) if self.axes else x.reshape(self.shapes[1])

    @property
    def fits(self) -> bool:
        return bool(self.axes) or squeezed(self.shapes[0]) == squeezed(self.shapes[1])


def facing_points(pairing: Pairing) -> list[Cut]:
    """In the port's order. Only those that fit can be cut. Two empty ones have nothing to say."""
    found = []
    for pair in (*pairing.calls, Pair(pairing.mine.whole, pairing.theirs.whole, "name")):
        others = {name.split("/", name.count("/") - 1)[-1]: name for name in pair.theirs.points}
        # A layer may have an activation built in, which the other model applies after it.
        sides = ((pairing.mine, pair.mine), (pairing.theirs, pair.theirs))
        modules = (survey.modules.get(call.layer) for survey, call in sides)
        ends_alike = len({x and x.settings.get("act") for x in modules}) == 1
        for name, shape in pair.mine.points.items():
            *_, side, index = name.split("/")
            if (other := others.get(f"{side}/{index}")) and (side == "input" or ends_alike):
                found.append(Cut(pair, side, name, other, (shape, pair.theirs.points[other])))
    found = [cut for cut in found if not all(0 in shape for shape in cut.shapes)]
    for axes in _AXES:
        if any(_turns(cut, axes) and not cut.fits for cut in found):
            return [replace(cut, axes=axes) if _turns(cut, axes) else cut for cut in found]
    return found


def _turns(cut: Cut, axes: tuple[int, ...]) -> bool:
    mine, theirs = cut.shapes
    return len(theirs) == len(axes) and mine == [theirs[axis] for axis in axes]
