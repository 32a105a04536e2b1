"""Where a rank's tensors lie in the one-process model, if the script has split that by hand.

A part is found by its initial values, where the two runs share those. Otherwise it is found by its
name and shape, and consecutive ranks are taken to hold consecutive parts.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import product

import numpy as np

from conformance._audit.worker.recording.weights import Model, names_of, prefixes
from conformance._core.contract import Array
from conformance._core.errors import CannotJudge
from conformance._core.text import some

_KEY = 8
"""The first elements of a slice, by which it is looked up."""


@dataclass(frozen=True)
class Place:
    name: str
    """The trusted tensor's."""
    shape: tuple[int, ...]
    axis: int = 0
    indices: Array | None = None
    """Along that axis, unless the rank holds all of it."""
    is_guess: bool = False

    def part(self, whole: Array) -> Array:
        return whole if self.indices is None else whole.take(self.indices, self.axis)

    def padded(self, part: Array) -> Array:
        """The whole tensor, with zeros where other ranks hold it."""
        if self.indices is None:
            return part
        whole = np.zeros(self.shape, part.dtype)
        whole.swapaxes(0, self.axis)[self.indices] = part.swapaxes(0, self.axis)
        return whole


def is_constant(values: Array) -> bool:
    return bool((values == values.flat[0]).all())


def find_places(mine: Model, theirs: Model, rank: int, ranks: int) -> dict[str, Place]:
    """Each trained tensor must have one."""
    found = dict(_by_values(mine, theirs))
    renamings = {_renaming(k, x.name) for k, x in found.items()} or {_best_renaming(mine, theirs)}
    for name, held in mine.items():
        if name not in found and (other := _renamed(name, renamings, theirs)):
            siblings = [x for k, x in found.items() if _parent(k) == _parent(name)]
            place = Place(other, theirs[other].values.shape)
            if own := _by_shape(held.values.shape, place, siblings, rank, ranks):
                found[name] = own
    lone = [
        f"{k} {list(mine[k].values.shape)}" for k in names_of(mine, "trained") if k not in found
    ]
    if lone:
        raise CannotJudge(
            f"rank {rank} has parameters that are no part of the trusted command's, by their "
            f"values or by name and shape: {some(lone, 3)}. "
            "Let both commands build the whole model from one seed, and cut the parts from that."
        )
    return {k: found[k] for k in mine if k in found}


def _by_values(mine: Model, theirs: Model) -> Iterator[tuple[str, Place]]:
    lookups: dict[tuple[str, int], dict[bytes, int]] = {}
    taken: set[str] = set()
    for name, (values, role) in mine.items():
        # A declared shard has zeros in the place of the other ranks' parts.
        is_held = values != 0
        if role == "buffer" or not is_held.any() or is_constant(values[is_held]):
            continue
        for other in sorted(theirs.keys() - taken, key=lambda x: (x != name, x)):
            whole, place = theirs[other].values, None
            if whole.shape == values.shape and np.array_equal(whole[is_held], values[is_held]):
                place = Place(other, whole.shape)
            elif (axis := _cut_axis(values.shape, whole.shape)) is not None:
                if (other, axis) not in lookups:
                    lookups[other, axis] = {x: i for i, x in enumerate(_keys(whole, axis))}
                place = _located(
                    values, whole, Place(other, whole.shape, axis), lookups[other, axis]
                )
            if place:
                taken.add(other)
                yield name, place
                break


def _keys(values: Array, axis: int) -> Iterator[bytes]:
    return (np.asarray(x).flat[:_KEY].tobytes() for x in values.swapaxes(0, axis))


def _located(part: Array, whole: Array, place: Place, lookup: dict[bytes, int]) -> Place | None:
    indices = []
    for key in _keys(part, place.axis):
        if key not in lookup:
            return None
        indices.append(lookup[key])
    place = replace(place, indices=np.array(indices))
    is_exact = len(set(indices)) == len(indices) and np.array_equal(place.part(whole), part)
    return place if is_exact else None


def _cut_axis(part: tuple[int, ...], whole: tuple[int, ...]) -> int | None:
    if len(part) != len(whole):
        return None
    axes = [i for i, (a, b) in enumerate(zip(part, whole, strict=True)) if a != b]
    return axes[0] if len(axes) == 1 and part[axes[0]] < whole[axes[0]] else None


def _by_shape(
    shape: tuple[int, ...], whole: Place, siblings: list[Place], rank: int, ranks: int
) -> Place | None:
    """A bias is cut as its weight is."""
    if shape == whole.shape:
        return whole
    if (axis := _cut_axis(shape, whole.shape)) is None:
        return None
    length, total = shape[axis], whole.shape[axis]
    for x in siblings:
        if x.indices is not None and (len(x.indices), x.shape[x.axis]) == (length, total):
            return replace(whole, axis=axis, indices=x.indices, is_guess=x.is_guess)
    parts, size = total // length, length
    if total % length or ranks % parts:
        parts, size = ranks, math.ceil(total / ranks)
    indices = np.arange(total)[rank % parts * size :][:size]
    fits = len(indices) == length
    return replace(whole, axis=axis, indices=indices, is_guess=True) if fits else None


def _parent(name: str) -> str:
    return name.rpartition(".")[0]


def _renaming(mine: str, theirs: str) -> tuple[str, str]:
    """What stands before the words with which both names end."""
    a, b = mine.split("."), theirs.split(".")
    while a and b and a[-1] == b[-1]:
        del a[-1], b[-1]
    return "".join(f"{x}." for x in a), "".join(f"{x}." for x in b)


def _renamed(name: str, renamings: set[tuple[str, str]], theirs: Model) -> str | None:
    """By the longest prefix that fits."""
    fitting = sorted((x for x in renamings if name.startswith(x[0])), key=lambda x: -len(x[0]))
    others = (new + name.removeprefix(old) for old, new in (*fitting, ("", "")))
    return next((x for x in others if x in theirs), None)


def _best_renaming(mine: Model, theirs: Model) -> tuple[str, str]:
    ways = product(prefixes(names_of(mine, "trained")), prefixes(names_of(theirs, "trained")))
    return max(ways, key=lambda way: sum(bool(_renamed(k, {way}, theirs)) for k in mine))
