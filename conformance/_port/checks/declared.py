"""What the two models say about themselves, apart from any number that they compute."""

import math
from collections.abc import Iterator

from conformance._core.coverage import Phase
from conformance._core.errors import CannotJudge
from conformance._core.text import some
from conformance._core.verdict import Finding
from conformance._judge.tally import Tally
from conformance._port.checks.causes import setting_difference
from conformance._port.checks.pairing import Pairing, kind
from conformance._port.files.survey import Survey

_DECISIVE: dict[str, Phase] = {"eps": "forward", "momentum": "buffers"}
"""A difference in these is a fault even if it is too small to measure."""
_MOST_NAMED = 6
_RATE_RESOLUTION = 1e-5
"""A treatment gives a weight's share of the learning rate to six digits."""
_UPDATE = (
    "of the update, each weight's treatment is judged (trained, frozen, scaled or regularised); "
    "no optimizer of yours ran"
)


def with_losses(mine: Survey, theirs: Survey, pictures: bool) -> tuple[Survey, Survey]:
    """If one side has a loss of its own, the other's default is judged too."""
    if bool(mine.loss) == bool(theirs.loss):
        return mine, theirs
    if not pictures or "own" in (mine.loss, theirs.loss):
        has, lacks = ("your", "the trusted") if mine.loss else ("the trusted", "your")
        flag = "--against-loss" if mine.loss else "--loss"
        raise CannotJudge(f"{has} model has a loss, and {lacks} one returns none. Give {flag}.")
    return mine.but(loss=mine.loss or "default"), theirs.but(loss=theirs.loss or "default")


def require_shapes(pairing: Pairing, factory: str, trusted: str, pictures: bool) -> None:
    mine, theirs = pairing.mine, pairing.theirs
    left = set(pairing.unpaired(theirs)[1])
    named = {x: x for x in pairing.unpaired(mine)[1] if x in left}
    faults = [
        f"{own} is {mine.tensors[own].shape}, but {other} there is {theirs.tensors[other].shape}"
        for own, other in (pairing.clashes | named).items()
        if mine.tensors[own].shape != theirs.tensors[other].shape
    ]
    if not _outputs_fit(pairing, pictures):
        faults.append(f"it returns {mine.outputs}, but that returns {theirs.outputs}")
    if faults:
        more = [f"and {len(faults) - _MOST_NAMED} more"] * (len(faults) > _MOST_NAMED)
        lines = "".join(f"\n  {line}" for line in (*faults[:_MOST_NAMED], *more))
        raise CannotJudge(
            f"your model {factory} has other shapes than {trusted}:{lines}\n"
            "Build both with the same sizes, or correct the pairing with --map. Outputs of other "
            "shapes need --loss and --against-loss."
        )


def _outputs_fit(pairing: Pairing, pictures: bool) -> bool:
    """One model may return more than the other, such as a cache, unless the loss takes all."""
    sides = pairing.mine.outputs, pairing.theirs.outputs
    spare = [len(own) > len(pairing.outputs) for own in sides]
    if pairing.mine.loss in ("own", "given") and pairing.theirs.loss in ("own", "given"):
        return True
    rows = all(sides[0][a][:1] == sides[1][b][:1] for a, b in pairing.outputs.items())
    return rows and not (any(spare) if pictures else all(spare))


def unmatched_weights(pairing: Pairing) -> list[str]:
    """Those of no paired layer that have a say in the result. They cannot be copied."""
    found = []
    for side, whose in ((pairing.mine, "your"), (pairing.theirs, "the trusted")):
        inside = {name for x in _paired_layers(pairing, side) for name in side.layers[x].values()}
        for name in (x for x in pairing.unpaired(side)[1] if x not in inside):
            tensor = side.tensors[name]
            if tensor.used or (tensor.treatment == "frozen" and name not in side.loose):
                found.append(f"{whose} {name} {tensor.shape}")
    return found


def declared_findings(pairing: Pairing, optimizers: bool = False) -> Iterator[Finding]:
    """With the user's `optimizers`, how a weight is trained is measured instead."""
    mine, theirs = pairing.mine, pairing.theirs
    lacking = [set(pairing.unpaired(side)[1]) for side in (mine, theirs)]
    for pair in (x for x in pairing.calls if not x.mine.number):
        layer = pair.mine.layer
        if kind(mine, layer) == kind(theirs, pair.theirs.layer):
            modules = mine.modules[layer], theirs.modules[pair.theirs.layer]
            for name, phase in _DECISIVE.items():
                tracks = phase != "buffers" or "running_var" in mine.layers[layer]
                if tracks and (cause := setting_difference(*modules, name)):
                    yield _finding(phase, layer, cause)
        for side, own, left, text in (
            (mine, layer, lacking[0], "it has a {}, which its pair lacks"),
            (theirs, pair.theirs.layer, lacking[1], "it lacks its pair's {}"),
        ):
            for short, name in side.layers[own].items():
                if name in left and side.tensors[name].used:
                    yield _finding("forward", layer, text.format(short))
    yield from (_finding(x.phase, x.where, x.cause) for x in pairing.mismatches)
    yield from _idle_namesakes(pairing)
    for own, other in pairing.tensors.items():
        a, b = mine.tensors[own].treatment, theirs.tensors[other].treatment
        measured = optimizers and all(x.startswith("trained") and "frozen" not in x for x in (a, b))
        if a != b and {a, b} != {"buffer", "frozen"} and not measured:
            words = (x.replace("buffer", "a buffer") for x in (a, b))
            yield _finding("update", own, "it is {}; its pair is {}".format(*words))


def count_treatments(pairing: Pairing, tally: Tally) -> None:
    """Both sides get the reference's optimizer, so these are all of a port's say in the update."""
    weights = [name for name in pairing.tensors if pairing.mine.tensors[name].treatment != "buffer"]
    for name in weights or ["the absence of weights"]:
        tally.judged("update", _RATE_RESOLUTION, name=name)


def pairing_notices(pairing: Pairing, trusted: str, optimizers: bool) -> list[str]:
    ways = list({x.mine.layer: x.how for x in pairing.calls}.values())
    counts = ", ".join(f"{ways.count(x)} by {x}" for x in ("map", "name", "order") if x in ways)
    notices = [
        f"layers paired with those of {trusted}, {len(ways)} in all" + f": {counts}" * bool(ways)
    ]
    for side, whose in ((pairing.mine, "your"), (pairing.theirs, "the trusted")):
        layers, tensors = pairing.unpaired(side)
        for label, names in (
            ("layers without a pair, judged with the code around them", layers),
            ("tensors without a pair, not copied", tensors),
            ("outputs without a pair", _spare_outputs(pairing, side)),
            ("random layers, kept from training", [x or "the model" for x in side.random]),
        ):
            notices += [f"{whose} {label}: {some(names)}"] * bool(names)
    return notices + [_UPDATE] * (not optimizers)


def _spare_outputs(pairing: Pairing, side: Survey) -> list[str]:
    taken = pairing.outputs if side is pairing.mine else pairing.outputs.values()
    names = enumerate(side.output_names)
    return [f"{name} {side.outputs[i]}".strip() for i, name in names if i not in taken]


def _idle_namesakes(pairing: Pairing) -> Iterator[Finding]:
    """A layer that trains on one side, and on the other is never called or has no weights."""
    sides = pairing.mine, pairing.theirs
    for (side, other), own in zip((sides, sides[::-1]), (True, False), strict=True):
        unpaired, taken = set(pairing.unpaired(other)[1]), _paired_layers(pairing, other)
        paired = pairing.taken(side)
        for layer in (x for x in pairing.unpaired(side)[0] if x in other.modules):
            tensors = [name for name in side.layers[layer].values() if side.tensors[name].used]
            tensors = [name for name in tensors if name not in paired]
            if tensors and layer not in taken and other.layers.get(layer) == {}:
                owners = ("it", "its namesake")[:: -1 if own else 1]
                yield _finding("forward", layer, "{} has no weights, and {} has".format(*owners))
            elif tensors and all(x in unpaired and not other.tensors[x].used for x in tensors):
                callers = ("your model", "the trusted one")[:: 1 if own else -1]
                yield _finding("forward", layer, "{} calls it, and {} never does".format(*callers))


def _paired_layers(pairing: Pairing, side: Survey) -> set[str]:
    return set(side.layers) - set(pairing.unpaired(side)[0])


def _finding(phase: Phase, where: str, cause: str) -> Finding:
    return Finding(
        step=0, phase=phase, where=where, error=math.inf, allowed=0, cause=cause, context="declared"
    )


def describe_pairing(pairing: Pairing) -> dict[str, object]:
    """In full, for JSON."""
    layers = {(x.mine.layer, x.theirs.layer): x.how for x in pairing.calls}
    found: dict[str, object] = {
        "layers": [{"model": a, "against": b, "by": how} for (a, b), how in layers.items()]
    }
    for side, whose in ((pairing.mine, "model"), (pairing.theirs, "against")):
        left = pairing.unpaired(side)
        found[whose] = {
            "unpaired_layers": left[0],
            "unpaired_tensors": left[1],
            "random": side.random,
        }
    return found
