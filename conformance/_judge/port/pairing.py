"""Which layer, call and tensor of the port stands for which of the trusted model."""

import math
import re
from collections import Counter
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from difflib import SequenceMatcher
from typing import Literal

from conformance._core.errors import CannotJudge
from conformance._core.text import suggest
from conformance._io.port.survey import LayerCall, Survey, TensorInfo, squeezed
from conformance._judge.port.fusion import Fusion, Match, align, fuse, transposition, units
from conformance._judge.port.ties import Mismatch, tie, with_aliases

How = Literal["map", "name", "order"]
_Layers = dict[str, tuple[str, How]]


@dataclass(frozen=True)
class CallPair:
    mine: LayerCall
    theirs: LayerCall
    how: How


@dataclass
class Pairing:
    mine: Survey
    theirs: Survey
    calls: list[CallPair] = field(default_factory=list)
    """In the port's order."""
    tensors: dict[str, str] = field(default_factory=dict)
    """Theirs, by mine."""
    clashes: dict[str, str] = field(default_factory=dict)
    """The same for those that have one name and different shapes."""
    copies: dict[str, str] = field(default_factory=dict)
    """The same for those that are only given another's value."""
    fusions: list[Fusion] = field(default_factory=list)
    mismatches: list[Mismatch] = field(default_factory=list)
    outputs: dict[int, int] = field(default_factory=dict)

    @property
    def loss_apart(self) -> bool:
        """Whether both models can be cut between their outputs and their losses."""
        return {self.mine.loss, self.theirs.loss} <= {"given", "default"}

    def add(self, fusion: Fusion) -> None:
        self.fusions.append(fusion)
        self.tensors |= fusion.views
        self.clashes = {k: x for k, x in self.clashes.items() if k not in self.taken(self.mine)}

    def taken(self, side: Survey) -> set[str]:
        """Its tensors that have a pair."""
        if side is not self.mine:
            return {*self.tensors.values(), *(name for x in self.mismatches for name in x.theirs)}
        layouts = (layout for x in self.fusions for layout in x.options[0].layouts)
        fused = (name for x in layouts for name in x.own)
        return {*self.tensors, *fused, *(name for x in self.mismatches for name in x.mine)}

    def unpaired(self, side: Survey) -> tuple[list[str], list[str]]:
        """Its layers, and its tensors."""
        own = side is self.mine
        layers = {(x.mine if own else x.theirs).layer for x in self.calls}
        tensors = self.taken(side)
        return [x for x in side.layers if x not in layers], [
            x for x in side.tensors if x not in tensors
        ]


def pair(mine: Survey, theirs: Survey, names: Mapping[str, str]) -> Pairing:
    """`names` gives theirs for a module of mine and all in it; or "", to cut nowhere in it.

    The pairing's `mine` has views in place of the weights that it fuses or splits.
    """
    _check_names(mine, theirs, names)
    both = (mine, theirs) if None in (mine.tied, theirs.tied) else map(with_aliases, (mine, theirs))
    own, other = both
    pairing, layers = _pair_weights(own, other, names, fusing=False)
    if left := _left_over(pairing):
        again = _pair_weights(own, other, names, fusing=True)
        pairing, layers = again if _left_over(again[0]) < left else (pairing, layers)
    calls = (x for x in _pair_calls(own, other, layers) if not is_freed(x.mine.layer, names))
    pairing.calls = [x for x in calls if not _is_lookup(pairing, x)]
    _add_square_transpositions(pairing)
    pairing.mine, pairing.theirs = _with_views(mine, theirs, pairing.fusions), theirs
    pairing.tensors, pairing.copies, ties = tie(pairing.tensors, mine, theirs)
    pairing.mismatches += ties
    pairing.clashes = {k: x for k, x in pairing.clashes.items() if k in pairing.mine.tensors}
    pairing.clashes = {k: x for k, x in pairing.clashes.items() if x in theirs.tensors}
    pairing.outputs = _pair_outputs(mine, theirs)
    return pairing


def is_freed(name: str, names: Mapping[str, str]) -> bool:
    """By ``--map NAME=``."""
    return _renamed(name, names) is None


def _pair_weights(
    mine: Survey, theirs: Survey, names: Mapping[str, str], fusing: bool
) -> tuple[Pairing, _Layers]:
    pairing, layers = Pairing(mine, theirs), _pair_by_name(mine, theirs, names)

    def pair_tensors() -> None:
        for layer, (other, _) in layers.items():
            _pair_tensors(pairing, mine.layers[layer], theirs.layers[other])

    if fusing:
        pair_tensors()
        loose = {_renamed(name, names) or name: name for name in mine.loose}
        shared = [name for name in theirs.loose if name in loose]
        _pair_tensors(pairing, {x: loose[x] for x in shared}, {x: x for x in shared})
        _pair_units(pairing, layers)
    _pair_by_order(pairing, layers)
    pair_tensors()
    loose = {_renamed(name, names) or name: name for name in mine.loose}
    _pair_tensors(pairing, loose, {name: name for name in theirs.loose})
    if fusing:
        own, other = (sorted(x.tensors, key=x.position) for x in (mine, theirs))
        for a, b in ((mine.loose, other), (own, theirs.loose)):
            _pair_tensors(pairing, {x: x for x in a}, {x: x for x in b})
    return pairing, layers


def _left_over(pairing: Pairing) -> int:
    """The weights in use that have no pair."""
    sides = ((x, pairing.unpaired(x)[1]) for x in (pairing.mine, pairing.theirs))
    return sum(side.tensors[name].used for side, names in sides for name in names)


def _pair_units(pairing: Pairing, layers: _Layers) -> None:
    """Layers whose weights all match each other are paired; of the others, only the weights."""
    mine, theirs = pairing.mine, pairing.theirs
    left = [units(side, pairing.taken(side)) for side in (mine, theirs)]
    facing: dict[tuple[str | None, str | None], int] = Counter()
    for match in align(*left):
        a, b = match[0][0], match[1][0]
        shape = theirs.tensors[b.weight].shape
        if len(match[0]) + len(match[1]) > 2:
            pairing.add(fuse(match))
            pairing.mismatches += _missing_biases(match)
            continue
        facing[mine.layer_of(a.weight), theirs.layer_of(b.weight)] += 1
        if squeezed(mine.tensors[a.weight].shape) != squeezed(shape):
            pairing.add(transposition(a.weight, b.weight, shape, likely=True, usual=True))
        _pair_tensors(pairing, {"": a.weight}, {"": b.weight})
        if a.bias and b.bias:
            _pair_tensors(pairing, {"": a.bias}, {"": b.bias})
    counts = [
        Counter(x.layer_of(u.weight) for u in own)
        for x, own in zip((mine, theirs), left, strict=True)
    ]
    for (own, other), count in facing.items():
        if own is not None and other is not None and counts[0][own] == count == counts[1][other]:
            layers.setdefault(own, (other, "order"))


def _missing_biases(match: Match) -> list[Mismatch]:
    own, other = ([x.bias for x in side if x.bias] for side in match)
    if bool(own) == bool(other):
        return []
    cause = "it has a bias, which its pair lacks" if own else "it lacks its pair's bias"
    where = match[0][0].weight.removesuffix(".weight")
    return [Mismatch("forward", where, cause, tuple(own), tuple(other))]


def _add_square_transpositions(pairing: Pairing) -> None:
    """A shape cannot tell whether a square matrix is transposed, as in GPT-2's `Conv1D`."""
    fused = {name for x in pairing.fusions for name in x.views}
    for own, other in list(pairing.tensors.items()):
        tensor = pairing.theirs.tensors[other]
        square = len(tensor.shape) == 2 and tensor.shape[0] == tensor.shape[1] > 1
        if not square or own in fused or not tensor.used or own in (pairing.mine.tied or ()):
            continue
        sides = (pairing.mine, own), (pairing.theirs, other)
        kinds = {kind(side, name.rpartition(".")[0]) for side, name in sides}
        standard = len(kinds) == 1 and kinds <= {"linear", "embedding"}
        if not standard and pairing.mine.tensors[own].shape == tensor.shape:
            likely, usual = kinds == {"conv", "linear"}, len(kinds) > 1
            pairing.add(transposition(own, other, tensor.shape, likely, usual))


def _is_lookup(pairing: Pairing, pair: CallPair) -> bool:
    """A table of positions may serve one block in one model, and all of them in the other."""
    tensors = [pairing.mine.tensors[x] for x in pairing.mine.layers[pair.mine.layer].values()]
    only_tables = bool(tensors) and all(x.treatment == "buffer" for x in tensors)
    return only_tables and pair.how == "order" and pair.mine.inputs[:1] != pair.mine.outputs[:1]


def _with_views(mine: Survey, theirs: Survey, fusions: Sequence[Fusion]) -> Survey:
    views: dict[str, dict[str, TensorInfo]] = {}
    for fusion in fusions:
        for layout in max((x.layouts for x in fusion.options), key=len):
            own = [
                mine.tensors.get(name) or mine.tensors[(mine.tied or {})[name]]
                for name in layout.own
            ]
            treatment = " and ".join(dict.fromkeys(x.treatment for x in own))
            views |= {name: {} for name in layout.own}
            for name in layout.views:
                shape = with_aliases(theirs).tensors[fusion.views[name]].shape
                views[layout.own[0]][name] = TensorInfo(shape, treatment, own[0].used)
    each = (views.get(name, {name: x}) for name, x in mine.tensors.items())
    return mine.but(tensors={name: x for own in each for name, x in own.items()})


def _pair_outputs(mine: Survey, theirs: Survey) -> dict[int, int]:
    """By name if they have one, and otherwise by size, in order."""
    own, other = (
        {str(i): math.prod(shape) for i, shape in enumerate(x.outputs)} for x in (mine, theirs)
    )
    named = {name: str(i) for i, name in enumerate(theirs.output_names) if not name[:1].isdecimal()}
    found = {str(i): named[x] for i, x in enumerate(mine.output_names) if x and x in named}
    found = {k: x for k, x in found.items() if own[k] == other[x]}
    found |= _align(
        {k: x for k, x in own.items() if k not in found},
        {k: x for k, x in other.items() if k not in found.values()},
    )
    return {int(k): int(found[k]) for k in own if k in found}


def kind(survey: Survey, layer: str) -> str:
    """BatchNorm2d, BatchNorm2D and batch_norm are one kind."""
    return re.sub(r"_|\dd$", "", survey.modules[layer].kind.lower())


def _check_names(mine: Survey, theirs: Survey, names: Mapping[str, str]) -> None:
    for own, other in names.items():
        for name, side, whose in ((own, mine, "your"), (other, theirs, "the trusted")):
            known = [*side.modules, *side.tensors]
            if name not in known:
                hint = suggest(name, known[1:])[:300]
                raise CannotJudge(f"--map {own}={other}: {whose} model has no `{name}`. {hint}")


def _renamed(name: str, names: Mapping[str, str]) -> str | None:
    for old in sorted(names, key=len, reverse=True):
        if not old:
            return f"{names[old]}.{name}"
        if f"{name}.".startswith(f"{old}."):
            return names[old] + name[len(old) :] if names[old] else None
    return name


def _pair_by_name(
    mine: Survey, theirs: Survey, names: Mapping[str, str]
) -> dict[str, tuple[str, How]]:
    renamed = {layer: _renamed(layer, names) or layer for layer in mine.layers}
    mapped = {k: x for k, x in renamed.items() if x in theirs.layers and (k != x or names.get(k))}
    for other in (x for x in mapped.values() if list(mapped.values()).count(x) > 1):
        raise CannotJudge(f"--map pairs several layers with `{other}`. Give it one.")
    found: dict[str, tuple[str, How]] = {k: (x, "map") for k, x in mapped.items()}
    # A number in a name is only a position, unless both sides have weights at the same ones.
    own = _positions([renamed[layer] for layer, tensors in mine.layers.items() if tensors])
    shifted = own ^ _positions([layer for layer, tensors in theirs.layers.items() if tensors])
    unsure = {parent for parent, _ in shifted}
    for layer in (x for x in mine.layers if x in theirs.layers):
        taken = layer in found or layer in mapped.values()
        placed = any(parent in unsure for parent, _ in _positions([layer]))
        alike = bool(mine.layers[layer]) == bool(theirs.layers[layer])
        if not mine.layers[layer]:
            counts = {sum(x.layer == layer for x in side.calls) for side in (mine, theirs)}
            alike = alike and len(counts) == 1 and kind(mine, layer) == kind(theirs, layer)
        if alike and not taken and not placed:
            found[layer] = layer, "name"
    return found


def _positions(layers: Sequence[str]) -> set[tuple[str, str]]:
    splits = (layer.split(".") for layer in layers)
    return {(".".join(x[:i]), part) for x in splits for i, part in enumerate(x) if part.isdecimal()}


def _pair_by_order(pairing: Pairing, layers: dict[str, tuple[str, How]]) -> None:
    """Layers with weights, by the shape of their first."""

    def left(side: Survey, taken: set[str]) -> dict[str, tuple[int, ...]]:
        paired = pairing.taken(side)
        own = ((k, list(x.values())) for k, x in side.layers.items() if x and k not in taken)
        own = (x for x in own if paired.isdisjoint(x[1]))
        return {layer: squeezed(side.tensors[tensors[0]].shape) for layer, tensors in own}

    mine = left(pairing.mine, set(layers))
    theirs = left(pairing.theirs, {other for other, _ in layers.values()})
    found = _align(mine, theirs)
    layers.update({layer: (other, "order") for layer, other in found.items()})


def _align(mine: Mapping[str, Hashable], theirs: Mapping[str, Hashable]) -> dict[str, str]:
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


def _pair_tensors(pairing: Pairing, mine: Mapping[str, str], theirs: Mapping[str, str]) -> None:
    """Each side has full names by short ones."""

    def forms(
        side: Survey, own: Mapping[str, str], other: Mapping[str, str]
    ) -> dict[str, Hashable]:
        tensors = {name: side.tensors[name] for short, name in own.items() if short not in other}
        return {k: (squeezed(x.shape), x.treatment == "buffer", x.used) for k, x in tensors.items()}

    taken = pairing.taken(pairing.mine), pairing.taken(pairing.theirs)
    mine = {short: name for short, name in mine.items() if name not in taken[0]}
    theirs = {short: name for short, name in theirs.items() if name not in taken[1]}
    for own, other in ((mine[short], theirs[short]) for short in mine if short in theirs):
        shapes = pairing.mine.tensors[own].shape, pairing.theirs.tensors[other].shape
        fits = squeezed(shapes[0]) == squeezed(shapes[1])
        (pairing.tensors if fits else pairing.clashes)[own] = other
    pairing.tensors |= _align(
        forms(pairing.mine, mine, theirs), forms(pairing.theirs, theirs, mine)
    )


def _pair_calls(
    mine: Survey, theirs: Survey, layers: Mapping[str, tuple[str, How]]
) -> Iterator[CallPair]:
    """Layers without weights that have no pair yet are matched call by call, between the others."""
    by_theirs = {(call.layer, call.number): call for call in theirs.calls}
    taken = {other for other, _ in layers.values()}

    def token(side: Survey, call: LayerCall, paired: str | None) -> Hashable:
        if paired is not None:
            return paired, call.number
        return (id(call),) if side.layers[call.layer] else (kind(side, call.layer), "")

    own = [token(mine, x, layers[x.layer][0] if x.layer in layers else None) for x in mine.calls]
    others = [token(theirs, x, x.layer if x.layer in taken else None) for x in theirs.calls]
    beside: dict[int, LayerCall] = {}
    for _, i, end, j, stop in SequenceMatcher(None, own, others, autojunk=False).get_opcodes():
        if end - i == stop - j:
            beside.update(zip(range(i, end), theirs.calls[j:stop], strict=True))
    for index, call in enumerate(mine.calls):
        if call.layer in layers:
            if other := by_theirs.get((layers[call.layer][0], call.number)):
                yield CallPair(call, other, layers[call.layer][1])
        elif (other := beside.get(index)) and other.layer not in taken:
            bare = not (mine.layers[call.layer] or theirs.layers[other.layer])
            sizes = {tuple(map(math.prod, x.outputs)) for x in (call, other)}
            kinds = kind(mine, call.layer), kind(theirs, other.layer)
            # Dropout is idle here, so it stands for no activation.
            alike = "identity" in kinds or ("drop" in kinds[0]) == ("drop" in kinds[1])
            if bare and alike and (len(sizes) == 1 or kinds[0] == kinds[1]):
                yield CallPair(call, other, "order")
