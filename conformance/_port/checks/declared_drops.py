"""Judging dropout where the trusted model's was not measured, as in an earlier release's golden.

Its survey then tells only of the frameworks' own dropout layers: each one's place, kind and rate.
"""

import math
import re
from collections.abc import Collection, Iterator

import numpy as np

from conformance._core.text import some
from conformance._core.verdict import Finding
from conformance._port.checks.causes import setting_difference
from conformance._port.checks.drops import (
    DropJudgement,
    disagreeing,
    drop_finding,
    place_of,
    rate_finding,
    same_rate,
    unread_doubts,
)
from conformance._port.checks.pairing import CallPair, Pairing, kind
from conformance._port.files.drops import Drop, Drops
from conformance._port.files.survey import Survey
from conformance._port.worker.points import point

_PLAIN = re.compile(r"dropout([123]d)?", re.IGNORECASE)


def judge_declared_drops(
    pairing: Pairing, mine: Drops | None, cut: Collection[str], why: str
) -> DropJudgement:
    """`mine` was measured around its random layers, if at all. `cut` are the replay's points.

    `why` says what keeps the rest from being judged.
    """
    result, theirs = DropJudgement(), pairing.theirs
    pairs = [x for x in pairing.calls if _is_plain(theirs, x.theirs.layer)]
    pairs = [x for x in pairs if x.theirs.points.keys() <= set(cut)]
    placed = {(x.theirs.layer, x.theirs.number) for x in pairs}
    unknown = [x for x in theirs.random if not _is_plain(theirs, x)]
    unknown += [
        x.layer
        for x in theirs.calls
        if x.layer in theirs.random and (x.layer, x.number) not in placed
    ]
    drawing = [*(x.module for x in mine.drops), *mine.unread] if mine else pairing.mine.random
    if not drawing and (plain := [x for x in theirs.random if _is_plain(theirs, x)]):
        rate = theirs.modules[plain[0]].settings["p"]
        cause = f"it drops at a rate of {rate:g}, and nothing in your model does"
        return DropJudgement([drop_finding(f"the trusted {plain[0]}", cause)])
    if drawing and not (theirs.random or (mine and mine.drops)):
        cause = "it draws random numbers, and nothing in the trusted model does"
        return DropJudgement([drop_finding(place_of(drawing[0]), cause)])
    layers = {x.mine.layer for x in pairs}
    result.findings += (x for x in _of_settings(pairing) if not (mine and x.where in layers))
    if mine:
        result.doubts += unread_doubts(mine, "your")
        for pair in (x for x in pairs if x.mine.layer not in mine.unread):
            _judge_layer(pair, theirs, mine, result)
        for drop in (x for x in mine.drops if x.module not in layers and not unknown):
            does = "adds noise" if drop.rate is None else f"drops at a rate of {drop.rate:.4g}"
            cause = f"it {does}; the trusted model, there, drops at 0"
            result.findings.append(drop_finding(place_of(drop.module), cause))
    else:
        kinds = {x.mine.layer: theirs.modules[x.theirs.layer].kind.lower() for x in pairs}
        unlike = [k for k, x in kinds.items() if pairing.mine.modules[k].kind.lower() != x]
        unlike += [x for x in drawing if x not in layers or not _is_plain(pairing.mine, x)]
        if unlike:
            result.doubts.append(
                f"the rate of your {some(map(place_of, unlike))} is unknown: {why}"
            )
    if unknown:
        names = some(dict.fromkeys(x or "model" for x in unknown))
        result.doubts.append(f"where and how much the trusted {names} drops is unknown: {why}")
    return result


def _is_plain(survey: Survey, layer: str) -> bool:
    """Whether it is a dropout layer whose class and `p` say all about it."""
    module = survey.modules[layer]
    named = _PLAIN.fullmatch(module.kind) and isinstance(module.settings.get("p"), float)
    usual = module.settings.get("mode", "upscale_in_train") == "upscale_in_train"
    usual = usual and "axis" not in module.settings
    return bool(named) and usual and layer in survey.random and layer in survey.layers


def _judge_layer(pair: CallPair, theirs: Survey, mine: Drops, result: DropJudgement) -> None:
    layer, module = pair.mine.layer, theirs.modules[pair.theirs.layer]
    rate = module.settings["p"]
    assert isinstance(rate, float)
    drops = [x for x in mine.drops if x.module == layer][pair.mine.number :]
    ends = [point(layer, pair.mine.number, side, 0) for side in ("input", "output")]
    entering, leaving = (mine.kept[mine.points.index(name)] for name in ends)
    if rate == 1 and not drops and not leaving.any():
        return
    if not drops or drops[0].rate is None:
        cause = f"it drops at a rate of 0; its pair, {pair.theirs.layer}, at {rate:g}"
        result.findings.append(drop_finding(layer, cause, gap=rate))
    elif not same_rate(drops[0].rate, rate):
        result.findings.append(rate_finding(drops[0], rate, pair.theirs.layer))
    elif not _has_grain(drops[0], pair, theirs):
        cause = f"its mask is {drops[0].shape}; its pair, {pair.theirs.layer}, is a {module.kind}"
        result.findings.append(drop_finding(layer, cause))
    elif disagreeing(np.append(leaving[:-1] * (1 - rate), leaving[-1]), entering):
        cause = f"it drops at {rate:g} as its pair does, but does not divide the rest by 1 - rate"
        result.findings.append(drop_finding(layer, cause))


def _has_grain(drop: Drop, pair: CallPair, theirs: Survey) -> bool:
    """One number for each element; or, in a layer such as Dropout2d, for each channel."""
    module, shape = theirs.modules[pair.theirs.layer], pair.theirs.inputs[0]
    if module.kind.lower() == "dropout":
        return drop.count == math.prod(shape)
    last = str(module.settings.get("data_format", "")).endswith("C")
    return drop.count in (
        shape[0] * shape[-1 if last else 1],
        math.prod(shape[: -int(module.kind[-2])]),
    )


def _of_settings(pairing: Pairing) -> Iterator[Finding]:
    """Rates that layers of one kind declare. Fused attention takes that of an uncalled layer."""
    mine, theirs = pairing.mine, pairing.theirs
    layers = {x.mine.layer: x.theirs.layer for x in pairing.calls}
    for name in (x for x in mine.modules if x in theirs.modules and kind(mine, x) == "dropout"):
        around = all(
            name in x.layers or name.rpartition(".")[0] in x.random for x in (mine, theirs)
        )
        if around and re.search("att(ention|n)", name):
            layers.setdefault(name, name)
    for own, other in layers.items():
        for name in ("p", "dropout") if kind(mine, own) == kind(theirs, other) else ():
            if cause := setting_difference(mine.modules[own], theirs.modules[other], name):
                yield drop_finding(own, cause, "as declared")
