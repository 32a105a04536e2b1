"""The points at which both models are cut, and the place that answers for each result."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

from conformance._core.contract import Array
from conformance._core.coverage import Phase
from conformance._core.text import some
from conformance._port.checks.pairing import CallPair, Pairing
from conformance._port.files.survey import LayerCall, Shape, squeezed
from conformance._port.worker.points import LOSS, MODEL

_AXES: dict[tuple[int, ...], tuple[int, ...]] = {
    (0, 2, 3, 1): (0, 3, 1, 2),
    (0, 3, 1, 2): (0, 2, 3, 1),
}
"""To and from channels-last, each with its inverse."""
THE_LOSS_IN_WORDS = "the loss"


@dataclass(frozen=True)
class Cut:
    pair: CallPair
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
        mine, theirs = map(squeezed, self.shapes)
        flattened = self.pair.mine.layer == MODEL and len(mine) != len(theirs)
        return bool(self.axes) or mine == theirs or (flattened and mine[-1:] == theirs[-1:])

    @property
    def is_rearranged(self) -> bool:
        """Whether its shapes may differ by broadcasting, packing or the order of axes alone."""
        short, long = sorted(map(squeezed, self.shapes), key=len)
        fewer_axes = len(short) < len(long) and short[-1:] in (long[-1:], ())
        return math.prod(short) == math.prod(long) or fewer_axes


def facing_points(pairing: Pairing) -> list[Cut]:
    """In the port's order. Only those that fit can be cut. Two empty ones have nothing to say."""
    found = []
    whole = CallPair(pairing.mine.whole, pairing.theirs.whole, "name")
    loss = CallPair(pairing.mine.of_loss, pairing.theirs.of_loss, "name")
    for pair in (*pairing.calls, whole, loss):
        others = {name.split("/", name.count("/") - 1)[-1]: name for name in pair.theirs.points}
        if pair is whole:
            others = {f"output/{k}": others[f"output/{x}"] for k, x in pairing.outputs.items()}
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


@dataclass(frozen=True)
class Item:
    phase: Phase
    where: str
    what: str
    mine: str
    theirs: str
    pair: CallPair | None
    """None for the code between layers."""
    cut: Cut | None = None
    uncut: str = ""
    """The layers that run in that code."""


def items(pairing: Pairing, cuts: list[Cut]) -> Iterator[Item]:
    """In each phase, in the order in which they are computed."""
    mine, tensors = pairing.mine, pairing.tensors
    pairs = {pair.mine.layer: pair for pair in pairing.calls}
    owners = {name: pairs.get(layer) for layer, own in mine.layers.items() for name in own.values()}
    gaps = _gaps(mine.calls, [cut.pair.mine for cut in cuts])

    def at(phase: Phase, cut: Cut, what: str, inside: bool) -> Item:
        call = cut.pair.mine
        if call.layer == LOSS or (call.layer == MODEL and phase == "backward"):
            return Item(phase, THE_LOSS_IN_WORDS, what, cut.mine, cut.theirs, None, cut)
        if inside and call.layer != MODEL:
            return Item(phase, call.layer, what, cut.mine, cut.theirs, cut.pair, cut)
        where, uncut = gaps[call.layer, call.number, phase == "backward"]
        what = "gradient" if phase == "backward" else "value"
        return Item(phase, where, what, cut.mine, cut.theirs, None, cut, some(uncut))

    of_layers = [cut for cut in cuts if cut.pair.mine.layer not in (MODEL, LOSS)]
    outputs = [cut for cut in cuts if cut.pair.mine.layer == MODEL]
    for phase in ("forward", "eval"):
        own = cuts if phase == "forward" else of_layers + outputs
        yield from (at(phase, cut, "output", cut.side == "output") for cut in own)
    left = [name for name in (*owners, *mine.loose) if name in tensors]
    for name in (x for x in left if mine.tensors[x].treatment == "buffer"):
        yield Item("buffers", name, "new value", name, tensors[name], owners.get(name))
    left = [name for name in left if mine.tensors[name].treatment.startswith("trained")]
    yield from (at("backward", x, "gradient", False) for x in outputs if pairing.loss_apart)
    for cut in reversed(of_layers):
        yield at("backward", cut, "input gradient", inside := cut.side == "input")
        for name in (x for x in mine.layers[cut.pair.mine.layer].values() if inside and x in left):
            left.remove(name)
            yield Item("backward", name, "gradient", name, tensors[name], cut.pair)
    for name in reversed(left):
        yield Item("backward", name, "gradient", name, tensors[name], owners.get(name))


def _gaps(
    calls: list[LayerCall], cut: list[LayerCall]
) -> dict[tuple[str, int, bool], tuple[str, list[str]]]:
    """By layer, call and whether it lies after that: a gap's name, and the uncut layers in it."""
    ends = {(call.layer, call.number) for call in cut} | {(MODEL, 0)}
    found, last, uncut = {}, ("", 0), list[str]()
    for key in (*((call.layer, call.number) for call in calls), (MODEL, 0)):
        if key not in ends:
            uncut.append(key[0])
            continue
        name = f"between {last[0] or 'the input'} and {'the output' if key[0] == MODEL else key[0]}"
        found[(*last, True)] = found[(*key, False)] = name, uncut
        last, uncut = key, []
    return found
