"""Finding the pairing of two models: by the user's map, by name, and by order."""

import math
from collections.abc import Hashable, Iterator, Mapping
from difflib import SequenceMatcher

from conformance._core.errors import CannotJudge
from conformance._core.text import suggest
from conformance._judge.pairing import lies_in, match_forms, shifted_parents
from conformance._port.checks.pairing import (
    CallPair,
    How,
    Layers,
    Pairing,
    kind,
    pair_tensors_of,
)
from conformance._port.checks.rearranged import add_square_transpositions, pair_units, with_views
from conformance._port.checks.ties import tie, with_aliases
from conformance._port.files.survey import LayerCall, Survey, squeezed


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
    add_square_transpositions(pairing)
    pairing.mine, pairing.theirs = with_views(mine, theirs, pairing.fusions), theirs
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
) -> tuple[Pairing, Layers]:
    pairing, layers = Pairing(mine, theirs), _pair_by_name(mine, theirs, names)

    def pair_tensors() -> None:
        for layer, (other, _) in layers.items():
            pair_tensors_of(pairing, mine.layers[layer], theirs.layers[other])

    if fusing:
        pair_tensors()
        loose = {_renamed(name, names) or name: name for name in mine.loose}
        shared = [name for name in theirs.loose if name in loose]
        pair_tensors_of(pairing, {x: loose[x] for x in shared}, {x: x for x in shared})
        pair_units(pairing, layers)
    _pair_by_order(pairing, layers)
    pair_tensors()
    loose = {_renamed(name, names) or name: name for name in mine.loose}
    pair_tensors_of(pairing, loose, {name: name for name in theirs.loose})
    if fusing:
        own, other = (sorted(x.tensors, key=x.position) for x in (mine, theirs))
        for a, b in ((mine.loose, other), (own, theirs.loose)):
            used = (
                {x: x for x in names if side.tensors[x].used}
                for side, names in ((mine, a), (theirs, b))
            )
            pair_tensors_of(pairing, *used)
    return pairing, layers


def _left_over(pairing: Pairing) -> int:
    """The weights in use that have no pair."""
    sides = ((x, pairing.unpaired(x)[1]) for x in (pairing.mine, pairing.theirs))
    return sum(side.tensors[name].used for side, names in sides for name in names)


def _is_lookup(pairing: Pairing, pair: CallPair) -> bool:
    """A table of positions may serve one block in one model, and all of them in the other."""
    tensors = [pairing.mine.tensors[x] for x in pairing.mine.layers[pair.mine.layer].values()]
    only_tables = bool(tensors) and all(x.treatment == "buffer" for x in tensors)
    return only_tables and pair.how == "order" and pair.mine.inputs[:1] != pair.mine.outputs[:1]


def _pair_outputs(mine: Survey, theirs: Survey) -> dict[int, int]:
    """By name if they have one, and otherwise by size, in order."""
    own, other = (
        {str(i): math.prod(shape) for i, shape in enumerate(x.outputs)} for x in (mine, theirs)
    )
    named = {name: str(i) for i, name in enumerate(theirs.output_names) if not name[:1].isdecimal()}
    found = {str(i): named[x] for i, x in enumerate(mine.output_names) if x and x in named}
    found = {k: x for k, x in found.items() if own[k] == other[x]}
    found |= match_forms(
        {k: x for k, x in own.items() if k not in found},
        {k: x for k, x in other.items() if k not in found.values()},
    )
    return {int(k): int(found[k]) for k in own if k in found}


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
    shifted = shifted_parents(
        (renamed[layer] for layer, tensors in mine.layers.items() if tensors),
        (layer for layer, tensors in theirs.layers.items() if tensors),
    )
    for layer in (x for x in mine.layers if x in theirs.layers):
        taken = layer in found or layer in mapped.values()
        alike = bool(mine.layers[layer]) == bool(theirs.layers[layer])
        if not mine.layers[layer]:
            counts = {sum(x.layer == layer for x in side.calls) for side in (mine, theirs)}
            alike = alike and len(counts) == 1 and kind(mine, layer) == kind(theirs, layer)
        if alike and not taken and not lies_in(layer, shifted):
            found[layer] = layer, "name"
    return found


def _pair_by_order(pairing: Pairing, layers: dict[str, tuple[str, How]]) -> None:
    """Layers with weights, by the shape of their first."""

    def left(side: Survey, taken: set[str]) -> dict[str, tuple[int, ...]]:
        paired = pairing.taken(side)
        own = ((k, list(x.values())) for k, x in side.layers.items() if x and k not in taken)
        own = (x for x in own if paired.isdisjoint(x[1]))
        return {layer: squeezed(side.tensors[tensors[0]].shape) for layer, tensors in own}

    mine = left(pairing.mine, set(layers))
    theirs = left(pairing.theirs, {other for other, _ in layers.values()})
    found = match_forms(mine, theirs)
    layers.update({layer: (other, "order") for layer, other in found.items()})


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
