"""Replay judges a static target's tapped graph. How much that says of the one that trains."""

import math
from dataclasses import dataclass, field, replace

from conformance._core.axes import MIXED
from conformance._core.coverage import sharp_error
from conformance._core.verdict import Finding, UntappedFinding
from conformance._io.goldens.golden import EnvelopeBounds
from conformance._io.runs.run import ReplayReport, RunInfo, Untapped
from conformance._judge.steps import NOT_FINITE, Gap
from conformance._spec.causes.fit import number
from conformance._training.checks.envelope import MEANINGFUL_TENSOR_BOUND, PHASE_OF

_ONLY_UNTAPPED = "it shows only in the untapped graph, which a compiler may fuse differently"
OTHER_ROUNDING = "the graph that trains rounds otherwise than the tapped one"
_FORWARD = ("buffers", "loss")


@dataclass
class Gaps:
    findings: list[Finding] = field(default_factory=list)
    resolutions: dict[str, float] = field(default_factory=dict)
    """Of each phase in which the graphs are not bit-identical: how far apart they might be."""
    doubt: str = ""


def judge(replay: ReplayReport, bounds: EnvelopeBounds | None, dtype: str) -> Gaps:
    """Both graphs start from one state, so the bounds of the golden's first step apply."""
    gaps = Gaps(doubt=_missing(replay))
    moved = {x.step for x in replay.untapped if x.gaps and x.quantity in _FORWARD}
    for entry in (x for x in replay.untapped if x.gaps):
        # With the same forward pass no ReLU has flipped, and gradients are as tame as buffers.
        noisy = entry.quantity == "gradients" and entry.step in moved
        like = "buffers" if entry.quantity == "gradients" and not noisy else entry.quantity
        bound = bounds[like][0] if bounds else math.inf
        limit = bound if bound < MEANINGFUL_TENSOR_BOUND else math.inf
        own = PHASE_OF[entry.quantity]
        for phase in ("forward", "buffers") if entry.quantity in _FORWARD else (own,):
            gaps.resolutions[phase] = max(gaps.resolutions.get(phase, 0.0), 2 * limit)
        if finding := _first_gap(entry, limit, bound if math.isfinite(bound) else 0.0):
            gaps.findings.append(finding)
        elif math.isinf(limit) and not (noisy and dtype in MIXED):
            usual = MEANINGFUL_TENSOR_BOUND if noisy else sharp_error(dtype)
            if odd := _first_gap(entry, usual, usual):
                gaps.doubt = gaps.doubt or (
                    f"at step {odd.step} the untapped graph is {odd.error:.1e} from the tapped one "
                    f"in {odd.where}, {odd.phase}, and no golden says whether that is rounding"
                )
    return gaps


def tapped_graph_agrees(run: RunInfo, phase: str) -> bool:
    replay = run.replay
    if not replay or not replay.rehearsed or replay.findings or phase == "update":
        return False
    return max(replay.resolutions.get(phase, {}).values(), default=1) <= sharp_error(run.dtype)


def only_there(finding: Finding) -> Finding:
    cause = "; ".join(filter(None, (finding.cause, _ONLY_UNTAPPED)))
    return UntappedFinding(**vars(replace(finding, cause=cause)))


def _missing(replay: ReplayReport) -> str:
    if not replay.rehearsed or replay.omitted or replay.findings:
        return ""
    wanted = {(step, x) for step in replay.steps for x in (*_FORWARD, "gradients")}
    absent = {x for _, x in wanted - {(x.step, x.quantity) for x in replay.untapped}}
    if "eval" in replay.checked:
        absent |= {"eval_logits", "eval_loss"} - {x.quantity for x in replay.untapped}
    return f"evidence is missing: the untapped graph's {min(absent)}" if absent else ""


def _first_gap(entry: Untapped, limit: float, allowed: float) -> Finding | None:
    phase = PHASE_OF[entry.quantity]
    wrong = [name for name, gap in entry.gaps.items() if Gap(gap.error, limit).is_wrong]
    if not wrong:
        return None
    name = wrong[-1 if phase == "backward" else 0]
    gap = entry.gaps[name]
    cause = "" if math.isfinite(gap.error) else NOT_FINITE
    if phase == "backward" and gap.residual < gap.error / 100:
        cause = f"gradient scaled by {number(gap.scale, 5)}"
    context = "against the tapped graph, which agrees with the reference"
    place = Finding(
        step=entry.step, phase=phase, where=name, error=gap.error, allowed=allowed, context=context
    )
    return only_there(replace(place, cause=cause))
