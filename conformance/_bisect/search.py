"""The search itself, in a history that may branch and in which some candidates cannot be judged."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Literal

from conformance._core.errors import CannotJudge

Word = Literal["conforms", "moved", "differs", "skipped"]
"""A pin that has "moved" still conforms."""


@dataclass(frozen=True)
class Trial:
    word: Word
    text: str = ""
    """The first finding, how a pin moved, or why it could not be judged."""


@dataclass(frozen=True)
class Change:
    first: str | None
    """The first whose verdict is known to differ from the start's."""
    skipped: list[str]
    """Earlier ones that could not be judged, any of which may be the real first."""


def is_change(before: Word, word: Word, later: Word | None) -> bool:
    """Where a `later` candidate differs, that is what is sought, and not a pin that moves."""
    if later == "differs":
        return word == "differs"
    return word != before


def chain(names: Sequence[str]) -> dict[str, list[str]]:
    """Each but the first, with the one before it as its parent."""
    return {name: [names[index]] for index, name in enumerate(names[1:])}


def find_change(
    start: str, parents: Mapping[str, Sequence[str]], judge: Callable[[str, int], Trial]
) -> Change:
    """`parents` has the candidates after `start`, each after its own. The last has all the others
    as ancestors. `judge` is also told how many are still suspected."""
    names, ancestry = list(parents), _ancestry(parents)
    before = judge(start, len(names))
    if before.word == "skipped":
        raise CannotJudge(f"{start} cannot be judged, so name another start. {before.text}")
    suspects, first, skipped = ancestry[-1], None, set[int]()
    later: Word | None = None
    while (index := _next(ancestry, suspects, first, skipped)) is not None:
        word = judge(names[index], suspects.bit_count()).word
        if word == "skipped":
            skipped.add(index)
        elif is_change(before.word, word, later):
            suspects, first, later = suspects & ancestry[index], index, word
        else:
            suspects &= ~ancestry[index]
    left = [names[x] for x in sorted(skipped) if suspects >> x & 1]
    return Change(None if first is None else names[first], left)


def _ancestry(parents: Mapping[str, Sequence[str]]) -> list[int]:
    """For each candidate, a bit for itself and for each of its ancestors."""
    found: dict[str, int] = {}
    for index, name in enumerate(parents):
        found[name] = 1 << index
        for parent in parents[name]:
            found[name] |= found.get(parent, 0)
    return list(found.values())


def _next(ancestry: list[int], suspects: int, first: int | None, skipped: set[int]) -> int | None:
    """The last one, and then the middle of the longest stretch that has none which was skipped."""
    if first is None and not skipped:
        return len(ancestry) - 1 if suspects else None
    indices = (x for x in range(len(ancestry)) if suspects >> x & 1 and x != first)
    weight = {x: (ancestry[x] & suspects).bit_count() for x in indices}
    ordered = groupby(sorted(weight, key=weight.__getitem__), key=skipped.__contains__)
    stretch = max((list(own) for is_skipped, own in ordered if not is_skipped), key=len, default=[])
    if not stretch:
        return None
    middle = (weight[stretch[0]] + weight[stretch[-1]]) / 2
    return min(stretch, key=lambda x: abs(weight[x] - middle))
