"""Weights that one model fuses or transposes: which belong together, and how they may lie."""

import math
import re
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import permutations

from conformance._port.files.survey import Survey, squeezed
from conformance._port.worker.layouts import Layout

_MOST_PARTS = 4
_MOST_GROUPS = 128
_MOST_CELLS = 2**18
_FILLERS = {"proj", "projection", "weight", "linear", "lin", "dense", "layer", "fc", "to", "w", ""}


@dataclass(frozen=True)
class Unit:
    """A weight, and the bias that goes with it."""

    weight: str
    bias: str | None
    shape: tuple[int, ...]
    parent: str
    """The module around its layer."""


Match = tuple[tuple[Unit, ...], tuple[Unit, ...]]
"""The port's, and the trusted model's. At least one side has only one."""


@dataclass(frozen=True)
class Arrangement:
    layouts: list[Layout]
    text: str
    usual: bool
    """Otherwise the names say that it is a slip."""


@dataclass(frozen=True)
class Fusion:
    where: str
    """The port's first weight in it."""
    views: dict[str, str]
    """The trusted tensor, by the name of the port's view of it."""
    options: list[Arrangement]
    """The likeliest first."""


def units(survey: Survey, taken: Collection[str]) -> list[Unit]:
    """Of the parameters that are left, in call order. A layer without a matrix has one."""
    left = {k: x for k, x in survey.tensors.items() if k not in taken and x.treatment != "buffer"}
    left = {k: x for k, x in left.items() if x.used or survey.layer_of(k) is not None}
    names = [name for name, x in left.items() if len(squeezed(x.shape)) > 1]
    for own in survey.layers.values():
        if own and all(x not in names and x not in taken for x in own.values()):
            names += [name for name in own.values() if name in left][:1]
    found = []
    for name in sorted(names, key=survey.position):
        owner, dot, short = name.rpartition(".")
        bias = owner + dot + short.replace("weight", "bias")
        parent = owner.rpartition(".")[0] if short == "weight" else owner
        own_bias = bias if bias != name and bias in left else None
        found.append(Unit(name, own_bias, tuple(left[name].shape), parent))
    return found


def align(mine: Sequence[Unit], theirs: Sequence[Unit]) -> list[Match]:
    """The matches that cover the most units in order, and of those the plainest."""
    if len(mine) * len(theirs) > _MOST_CELLS:
        return []
    best: dict[tuple[int, int], tuple[float, tuple[int, int]]] = {}
    for i in reversed(range(len(mine) + 1)):
        for j in reversed(range(len(theirs) + 1)):
            scores = [
                (gain + best[i + a, j + b][0], (a, b))
                for a, b, gain in _moves(mine[i : i + _MOST_PARTS], theirs[j : j + _MOST_PARTS])
            ]
            best[i, j] = max(scores, key=lambda x: x[0], default=(0.0, (0, 0)))
    found, i, j = list[Match](), 0, 0
    while any(move := best[i, j][1]):
        if all(move):
            found.append((tuple(mine[i : i + move[0]]), tuple(theirs[j : j + move[1]])))
        i, j = i + move[0], j + move[1]
    return found


def _moves(mine: Sequence[Unit], theirs: Sequence[Unit]) -> Iterator[tuple[int, int, float]]:
    if mine and theirs:
        if squeezed(list(mine[0].shape)) == squeezed(list(theirs[0].shape)):
            yield 1, 1, 2
        for count in range(1, _MOST_PARTS + 1):
            if count <= len(theirs) and _joins(mine[0], theirs[:count]):
                yield 1, count, count + 0.75
            if 1 < count <= len(mine) and _joins(theirs[0], mine[:count]):
                yield count, 1, count + 0.75
    yield from [(1, 0, 0)] * bool(mine) + [(0, 1, 0)] * bool(theirs)


def _joins(whole: Unit, parts: Sequence[Unit]) -> list[tuple[int, bool]]:
    """Each axis along which the parts make the whole, and whether that is then transposed."""
    shapes, found = [x.shape for x in parts], []
    if len(whole.shape) < 2 or any(x.parent != parts[0].parent for x in parts):
        return []
    matrices = all(len(x) == 2 for x in (whole.shape, *shapes))
    for axis in (0, 1) if matrices and parts[1:] else (0,):
        rests = {x[:axis] + x[axis + 1 :] for x in shapes}
        joined = (*shapes[0][:axis], sum(x[axis] for x in shapes), *shapes[0][axis + 1 :])
        if len(rests) == 1:
            found += [(axis, False)] * (joined == whole.shape)
            found += [(axis, True)] * (matrices and joined[::-1] == whole.shape)
    return found


def transposition(
    mine: str, theirs: str, shape: Sequence[int], likely: bool, usual: bool
) -> Fusion:
    """Of a matrix with the trusted `shape`. A square one may also lie as it is."""
    turned = Arrangement([Layout([mine], [mine], shape[:1], 0, True)], "transposed", usual)
    options = [turned, *[Arrangement([], "", True)] * (shape[0] == shape[1])]
    return Fusion(mine, {mine: theirs}, options if likely else options[::-1])


def fuse(match: Match) -> Fusion:
    """Of a match with several units on one side."""
    split = len(match[0]) > 1
    (whole,), parts = match[::-1] if split else match
    tensors = [(whole.weight, [x.weight for x in parts])]
    if whole.bias and all(x.bias for x in parts):
        tensors.append((whole.bias, [str(x.bias) for x in parts]))
    labels = _labels([x.weight for x in parts])
    views: dict[str, str] = {}
    for one, several in tensors:
        own = {"+".join([several[0], *labels[1:]]): one}
        views |= own if split else {f"{one}[{k}]": x for k, x in zip(labels, several, strict=True)}

    def arranged(order: Sequence[int], axis: int, turned: bool, groups: int) -> Arrangement:
        sizes, layouts = [parts[i].shape[axis] for i in order], list[Layout]()
        for one, several in tensors:
            if split:
                names = [several[i] for i in order], ["+".join([several[0], *labels[1:]])]
            else:
                names = [one], [f"{one}[{labels[i]}]" for i in order]
            layout = Layout(*names, sizes, groups=groups)
            layouts.append(layout if layouts else replace(layout, axis=axis, transposed=turned))
        text = f"{whole.weight} holds {', '.join(labels[i] for i in order)}"
        text += f", in {groups} turns" * (groups > 1) + ", transposed" * turned
        return Arrangement(layouts, text, named in (None, tuple(order)))

    named = _named_order(whole.weight, labels)
    first, ways = named or tuple(range(len(parts))), _joins(whole, parts)
    common = math.gcd(*(x.shape[ways[0][0]] for x in parts))
    turns = [n for n in (*range(2, min(common, _MOST_GROUPS)), common) if n > 1 and not common % n]
    others = (x for x in permutations(range(len(parts))) if x != first)
    options = [arranged(first, *way, 1) for way in ways]
    options += [arranged(first, *ways[0], groups) for groups in turns]
    options += [arranged(order, *ways[0], 1) for order in others]
    return Fusion(match[0][0].weight, views, options)


def _labels(names: Sequence[str]) -> list[str]:
    """The components in which the names differ."""
    splits = [name.split(".") for name in names]
    shared = set.intersection(*map(set, splits))
    labels = ["_".join(x for x in own if x not in shared) for own in splits]
    return labels if len(set(labels)) == len(names) else [f"part{i}" for i in range(len(names))]


def _named_order(whole: str, labels: Sequence[str]) -> tuple[int, ...] | None:
    """As a name such as `gate_up_proj` spells it. A query, a key and a value have a usual one."""
    initials = [_initials(label)[:1] for label in labels]
    spelt = _initials(whole.removesuffix(".weight").rpartition(".")[2])
    for order in (spelt, "".join(x for x in "qkv" if x in initials)):
        if sorted(order) == sorted(initials) and len(set(initials)) == len(initials):
            return tuple(map(initials.index, order))
    return None


def _initials(name: str) -> str:
    words = (x for x in re.split(r"[_\d]", name.lower()) if x not in _FILLERS)
    return "".join(x[1] if (x := re.fullmatch("w?([qkv]+)", word)) else word[0] for word in words)
