"""Which layer, call and tensor of the port stands for which of the trusted model."""

import math
import re
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from difflib import SequenceMatcher
from typing import Literal

from conformance._core.errors import CannotJudge
from conformance._core.text import suggest
from conformance._io.port.survey import LayerCall, Survey, squeezed

How = Literal["map", "name", "order"]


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

    def unpaired(self, side: Survey) -> tuple[list[str], list[str]]:
        """Its layers, and its tensors."""
        own = side is self.mine
        layers = {(x.mine if own else x.theirs).layer for x in self.calls}
        tensors = set(self.tensors if own else self.tensors.values())
        return [x for x in side.layers if x not in layers], [
            x for x in side.tensors if x not in tensors
        ]


def pair(mine: Survey, theirs: Survey, names: Mapping[str, str]) -> Pairing:
    """`names` gives theirs for a module of mine and all in it; or "", to cut nowhere in it."""
    _check_names(mine, theirs, names)
    pairing = Pairing(mine, theirs)
    layers = _pair_by_name(mine, theirs, names)
    _pair_by_order(pairing, layers)
    for layer, (other, _) in layers.items():
        _pair_tensors(pairing, mine.layers[layer], theirs.layers[other])
    loose = {_renamed(name, names) or name: name for name in mine.loose}
    _pair_tensors(pairing, loose, {name: name for name in theirs.loose})
    pairing.calls = [
        x for x in _pair_calls(mine, theirs, layers) if _renamed(x.mine.layer, names) is not None
    ]
    return pairing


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
        own = ((k, list(x.values())) for k, x in side.layers.items() if x and k not in taken)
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
            if bare and (len(sizes) == 1 or kind(mine, call.layer) == kind(theirs, other.layer)):
                yield CallPair(call, other, "order")
