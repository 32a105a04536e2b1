"""Each of the port's results in a replay, and the place that answers for it."""

from collections.abc import Iterator
from dataclasses import dataclass

from conformance._core.coverage import Phase
from conformance._core.text import some
from conformance._io.port.survey import LayerCall
from conformance._judge.port.cuts import Cut
from conformance._judge.port.pairing import Pair, Pairing
from conformance._worker.port.points import MODEL


@dataclass(frozen=True)
class Item:
    phase: Phase
    where: str
    what: str
    mine: str
    theirs: str
    pair: Pair | None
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
        if inside and call.layer != MODEL:
            return Item(phase, call.layer, what, cut.mine, cut.theirs, cut.pair, cut)
        where, uncut = gaps[call.layer, call.number, phase == "backward"]
        what = "gradient" if phase == "backward" else "value"
        return Item(phase, where, what, cut.mine, cut.theirs, None, cut, some(uncut))

    for phase in ("forward", "eval"):
        yield from (at(phase, cut, "output", cut.side == "output") for cut in cuts)
    left = [name for name in (*owners, *mine.loose) if name in tensors]
    for name in (x for x in left if mine.tensors[x].treatment == "buffer"):
        yield Item("buffers", name, "new value", name, tensors[name], owners.get(name))
    left = [name for name in left if mine.tensors[name].treatment.startswith("trained")]
    for cut in (x for x in reversed(cuts) if x.pair.mine.layer != MODEL):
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
