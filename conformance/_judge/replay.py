"""The replay check: what the worker measured, under the divergence list."""

import math
from collections.abc import Iterator, Sequence
from itertools import groupby

from msgspec.structs import replace

from conformance._diagnosis.fit import number
from conformance._goldens.divergences import Divergence
from conformance._judge.checks import cite_defects, new_verdict
from conformance._judge.envelope import MEANINGFUL_TENSOR_BOUND, PLACES, Bounds
from conformance._judge.verdict import Finding, Verdict, in_order
from conformance._runs.run import Replay, RunInfo, Untapped

ONLY_UNTAPPED = "it shows only in the untapped graph, which a compiler may fuse differently"


def check_replay(run: RunInfo, bounds: Bounds | None, listed: Sequence[Divergence]) -> Verdict:
    """`bounds`, the golden's, are needed only where taps changed a static graph's numbers."""
    replay = run.replay
    assert replay is not None
    verdict = new_verdict(run, "replay", "the reference")
    covering = {entry.name: entry for entry in listed if entry.covers(run)}
    verdict.divergences = [covering[name].line for name in replay.conventions if name in covering]
    findings = replay.findings + [x for k, x in replay.conventions.items() if k not in covering]
    findings = in_order(findings + run.breaches)
    # Where the tapped graph is wrong, the untapped one adds nothing.
    untapped = [
        finding
        for finding in (_untapped_findings(replay, bounds) if bounds else ())
        if not findings or finding.step < findings[0].step
    ]
    verdict.findings = untapped + findings
    verdict.layers = replay.layers
    verdict.summary = _coverage(replay, bounds is not None)
    cite_defects(verdict, run, listed)
    verdict.notices += [
        f"`{x.name}` is listed only for {', '.join(x.devices)}. If it holds on {run.device} too, "
        "add that to its `devices` in a divergences.toml of your own"
        for x in listed
        if x.name in set(replay.conventions) - set(covering)
        and any(x.covers(replace(run, device=device)) for device in x.devices)
    ]
    return verdict


def _untapped_findings(replay: Replay, bounds: Bounds) -> Iterator[Finding]:
    """Both graphs start from one state, so the bounds of the golden's first step apply."""
    for step, grouped in groupby(replay.untapped, key=lambda entry: entry.step):
        entries = list(grouped)
        same_forward = not any(x.gaps for x in entries if x.quantity in ("buffers", "loss"))
        for entry in entries:
            # With the same forward pass no ReLU has flipped, and gradients are as tame as buffers.
            like = "buffers" if entry.quantity == "gradients" and same_forward else entry.quantity
            yield from _first_gap(step, entry, bounds[like][0])


def _first_gap(step: int, entry: Untapped, bound: float) -> Iterator[Finding]:
    phase = PLACES[entry.quantity][0]
    limit = bound if bound < MEANINGFUL_TENSOR_BOUND else math.inf
    wrong = [name for name, gap in entry.gaps.items() if not gap.error < limit]
    if wrong:
        name = wrong[-1 if phase == "backward" else 0]
        gap = entry.gaps[name]
        scaled = phase == "backward" and gap.residual < gap.error / 100
        cause = f"gradient scaled by {number(gap.scale, 5)}; " if scaled else ""
        yield Finding(
            step=step,
            phase=phase,
            where=name,
            error=gap.error,
            allowed=bound,
            cause=cause + ONLY_UNTAPPED,
            context="against the tapped graph, which agrees with the reference",
        )


def _coverage(replay: Replay, untapped_judged: bool) -> str:
    steps = ", ".join(map(str, replay.steps))
    parts = [
        f"{sum(replay.checked.values())} tensors at steps {steps}"
        + (" and in eval" if "eval" in replay.checked else ""),
        f"uses {replay.used[0]:.0%} of its bounds ({replay.used[1]})",
    ]
    if replay.derived:
        parts.append(
            f"{len(replay.derived)} hidden tensors were derived, so bounds are wider there"
        )
    if any(entry.gaps for entry in replay.untapped):
        parts.append(
            "taps change the rounding, so the untapped graph is "
            + ("held only to the golden's noise" if untapped_judged else "not judged: no golden")
        )
    elif replay.untapped:
        parts.append("the untapped graph is bit-identical")
    return "; ".join(parts)
