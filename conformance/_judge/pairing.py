"""Which layer or tensor of one model stands for which of another: by name, and else by order."""

from collections.abc import Collection, Hashable, Iterable, Mapping
from difflib import SequenceMatcher
from typing import NamedTuple

Forms = Mapping[str, Hashable]
"""By name, in the model's order, what two things must share to be paired, such as a shape."""


class Pairs(NamedTuple):
    """Each has their name by mine."""

    by_name: dict[str, str]
    clashes: dict[str, str]
    """Those that have one name and different forms."""
    by_order: dict[str, str]


def pair_forms(mine: Forms, theirs: Forms, shifted: Collection[str] = ()) -> Pairs:
    """Names count for nothing inside the `shifted` modules."""
    named = {x: None for x in mine if x in theirs and not lies_in(x, shifted)}
    by_name = {x: x for x in named if mine[x] == theirs[x]}
    left = ({k: x for k, x in side.items() if k not in named} for side in (mine, theirs))
    return Pairs(by_name, {x: x for x in named if x not in by_name}, match_forms(*left))


def shifted_parents(mine: Iterable[str], theirs: Iterable[str]) -> set[str]:
    """A number in a name is only a position, unless both sides have weights at the same ones."""
    return {parent for parent, _ in _positions(mine) ^ _positions(theirs)}


def lies_in(name: str, parents: Collection[str]) -> bool:
    """True if it is reached by a number from one of `parents`."""
    return any(parent in parents for parent, _ in _positions([name]))


def _positions(names: Iterable[str]) -> set[tuple[str, str]]:
    splits = (name.split(".") for name in names)
    return {(".".join(x[:i]), part) for x in splits for i, part in enumerate(x) if part.isdecimal()}


def match_forms(mine: Forms, theirs: Forms) -> dict[str, str]:
    """The longest runs of equals first; then what is left, in order."""
    own, others, found = list(mine), list(theirs), dict[str, str]()
    matcher = SequenceMatcher(None, list(mine.values()), list(theirs.values()), autojunk=False)
    for i, j, length in matcher.get_matching_blocks():
        found.update(zip(own[i : i + length], others[j : j + length], strict=True))
    for name in (x for x in own if x not in found):
        spare = (x for x in others if x not in found.values() and theirs[x] == mine[name])
        if (other := next(spare, None)) is not None:
            found[name] = other
    return found
