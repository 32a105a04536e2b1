"""Adding to a pairing the weights that the two models fuse or transpose differently."""

from collections import Counter
from collections.abc import Sequence

from conformance._port.checks.fusion import Fusion, Match, align, fuse, transposition, units
from conformance._port.checks.pairing import Layers, Pairing, kind, pair_tensors_of
from conformance._port.checks.ties import Mismatch, with_aliases
from conformance._port.files.survey import Survey, TensorInfo, squeezed


def pair_units(pairing: Pairing, layers: Layers) -> None:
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
        pair_tensors_of(pairing, {"": a.weight}, {"": b.weight})
        if a.bias and b.bias:
            pair_tensors_of(pairing, {"": a.bias}, {"": b.bias})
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


def add_square_transpositions(pairing: Pairing) -> None:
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


def with_views(mine: Survey, theirs: Survey, fusions: Sequence[Fusion]) -> Survey:
    views: dict[str, dict[str, TensorInfo]] = {}
    trusted = with_aliases(theirs).tensors
    for fusion in fusions:
        for layout in max((x.layouts for x in fusion.options), key=len):
            own = [
                mine.tensors.get(name) or mine.tensors[(mine.tied or {})[name]]
                for name in layout.own
            ]
            treatment = " and ".join(dict.fromkeys(x.treatment for x in own))
            views |= {name: {} for name in layout.own}
            for name in layout.views:
                shape = trusted[fusion.views[name]].shape
                views[layout.own[0]][name] = TensorInfo(shape, treatment, own[0].used)
    each = (views.get(name, {name: x}) for name, x in mine.tensors.items())
    return mine.but(tensors={name: x for own in each for name, x in own.items()})
