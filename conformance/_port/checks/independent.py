"""Telling the faults of a replay from what only follows from them."""

from collections.abc import Callable, Collection, Sequence
from typing import NamedTuple

import numpy as np

from conformance._port.checks.cuts import THE_LOSS_IN_WORDS, Item
from conformance._port.worker.points import MODEL
from conformance._spec.call import TensorCheck

_MOST_COMPARED, _MOST_TRACED = 8, 12


class Wrong(NamedTuple):
    item: Item
    check: TensorCheck
    part: str
    """The suffix of a mask's part."""
    before: int
    """So many tensors of its phase came before it."""


def independent(wrong: Sequence[Wrong], fed: Collection[str], loss_apart: bool) -> list[Wrong]:
    """One for each place. A wrong value explains the gradients of all that has `fed` it."""
    found, places = list[Wrong](), set[str]()
    output = any(x.item.phase == "forward" and x.item.mine.startswith(MODEL) for x in wrong)
    for index, own in enumerate(wrong):
        item = own.item
        place = _place(item)
        follows = item.phase == "backward" and item.mine in fed
        follows |= item.where == THE_LOSS_IN_WORDS and output and not loss_apart
        if not (follows or place in places or _is_carried(own, wrong[:index])):
            found.append(own)
        places.add(place)
    return found


def confirmed(
    faults: Sequence[Wrong],
    coarse: Sequence[Wrong],
    uncut: Collection[str],
    feeding: Callable[[list[str]], list[str]],
) -> list[Wrong]:
    """Those that still show in a `coarse` replay, which leaves their points `uncut`.

    `feeding` gives what points are computed from, in the fine replay.
    """

    def behind(points: list[str]) -> set[str]:
        found: set[str] = set()
        while points:
            new = set(feeding(points)) - found
            found, points = found | new, [name for name in new if name in uncut]
        return found

    still = {(x.item.phase, x.item.mine) for x in coarse}
    sources = behind([name for phase, name in still if phase == "forward"])

    def shows(index: int, item: Item) -> bool:
        if item.mine not in uncut:
            return (item.phase, item.mine) in still
        if item.phase == "backward":
            reached = behind([item.mine]) if index < _MOST_TRACED else None
            return reached is None or any(("backward", name) in still for name in reached)
        # A layer may have another output, which could not be cut.
        inside = item.pair and any(x.startswith(f"{item.where}.") for x in sources)
        return bool(
            inside or item.mine in sources or (item.phase == "eval" and "eval" in dict(still))
        )

    found = [x for index, x in enumerate(faults) if shows(index, x.item)]
    # No gradient leads back through an argmax, or through code that runs without them.
    lost = "forward" in dict(still) and all(x.item.phase != "forward" for x in found)
    return list(faults) if lost or not found else found


def _place(item: Item) -> str:
    if item.pair:
        return item.pair.mine.layer
    if not item.cut:
        return item.mine.partition("+")[0].rpartition(".")[0] or item.mine
    return item.where if item.phase == "backward" else f"before {item.mine}"


def _is_carried(own: Wrong, earlier: Sequence[Wrong]) -> bool:
    """A shortcut is never cut, so it hands an error on: whole, or in part through a ReLU."""

    def is_alike(other: Wrong) -> bool:
        shapes = (x.check.found.shape for x in (own, other)), (own.check.expected.shape,)
        between = other.item.cut and not other.item.pair and other.item.phase == own.item.phase
        return bool(between) and len({*shapes[0], *shapes[1], other.check.expected.shape}) == 1

    if own.item.pair or not own.item.cut:
        return False
    for other in [x.check for x in earlier if is_alike(x)][-_MOST_COMPARED:]:
        with np.errstate(all="ignore"):
            error, first = (x.found - x.expected for x in (own.check, other))
            slack = own.check.allowed + other.allowed
            inside = (np.minimum(first, 0) - slack <= error) & (
                error <= np.maximum(first, 0) + slack
            )
        if np.all(inside | np.isnan(first)):
            return True
    return False
