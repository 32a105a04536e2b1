"""Finding how a port lays out its fused and square weights, by trying which layout agrees."""

import math
from collections.abc import Callable, Mapping

from conformance._core.text import some
from conformance._core.verdict import Finding
from conformance._port.checks.cuts import Cut
from conformance._port.checks.fusion import Arrangement
from conformance._port.checks.matching import is_freed
from conformance._port.checks.pairing import Pairing
from conformance._port.worker.points import LOSS, MODEL


def choose_layouts(
    pairing: Pairing, cuts: list[Cut], wrong_with: Callable[[list[Arrangement]], list[Cut]]
) -> list[Arrangement]:
    """For each fusion, its first option with the fewest wrong values up to the next fusion.

    The model is cut, so all fusions are tried at once.
    """
    survey, fusions = pairing.mine, pairing.fusions
    index = {(call.layer, call.number): i for i, call in enumerate(survey.calls)}
    index |= dict.fromkeys([(MODEL, 0), (LOSS, 0)], len(survey.calls))
    times = {
        x.mine: 2 * index[x.pair.mine.layer, x.pair.mine.number] + (x.side == "output")
        for x in cuts
    }
    starts = [2 * survey.position(x.where) + 1 for x in fusions]
    spans = []
    for start in starts:
        first = min((x for x in times.values() if x >= start), default=start)
        spans.append((start, min((x for x in starts if x > first), default=math.inf)))
    best = [(math.inf, x.options[0]) for x in fusions]
    for turn in range(max((len(x.options) for x in fusions), default=0)):
        open_ = [i for i, x in enumerate(fusions) if best[i][0] and turn < len(x.options)]
        if not open_ or all(len(x.options) == 1 for x in fusions):
            break
        tried = [x.options[turn] if i in open_ else best[i][1] for i, x in enumerate(fusions)]
        wrong = [times[cut.mine] for cut in wrong_with(tried)]
        for i in open_:
            if (count := sum(spans[i][0] <= x < spans[i][1] for x in wrong)) < best[i][0]:
                best[i] = count, tried[i]
    return [option for _, option in best]


def layout_findings(
    pairing: Pairing, chosen: list[Arrangement], names: Mapping[str, str]
) -> tuple[list[Finding], list[str]]:
    """A layout that goes against its names is a slip. The others get a notice."""
    findings, texts = [], list[str]()
    for fusion, option in zip(pairing.fusions, chosen, strict=True):
        text = f"{fusion.where} is transposed" if option.text == "transposed" else option.text
        layer = fusion.where.rpartition(".")[0] or fusion.where
        if option.usual or is_freed(fusion.where, names):
            texts += filter(None, [text])
            continue
        cause = f"it agrees only if {text}; if that is meant, use --map {layer}="
        where = fusion.where.removesuffix(".weight")
        findings.append(
            Finding(step=0, phase="forward", where=where, error=math.inf, allowed=0, cause=cause)
        )
    return findings, [f"weights laid out otherwise: {some(texts, 3, '; ')}"] * bool(texts)
