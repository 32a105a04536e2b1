"""The verdict on a script, from what its audit saw."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

from conformance._audit.listed import under_the_list
from conformance._audit.steps.comparison import StepComparison
from conformance._audit.summary import Summary
from conformance._audit.token_weights import mean_of_means
from conformance._audit.worker.invariants.catalogue import INVARIANTS
from conformance._core.accepting import Accepted, accept_flag
from conformance._core.coverage import PHASES, Coverage, Covered, added, sharp_error
from conformance._core.text import some
from conformance._core.verdict import Verdict
from conformance._io.goldens.divergences import Divergence
from conformance._judge.tally import Tally
from conformance._spec.precision import coarsest

_MOST_FLAGS = 6


def with_comparison(verdict: Verdict, comparison: StepComparison) -> Verdict:
    """A wrong call explains a difference in the same phase, so it stays in front."""
    findings = verdict.findings
    for x in comparison.findings:
        place = x.step, PHASES.index(x.phase)
        at = sum((own.step, PHASES.index(own.phase)) <= place for own in findings)
        findings = [*findings[:at], x, *findings[at:]]
    first = bool(findings) and findings[0] in comparison.findings
    doubts = dict.fromkeys(x.why for x in comparison.coverage.values())
    return replace(
        verdict,
        findings=findings,
        against=comparison.against if first else verdict.against,
        dtype=coarsest([verdict.dtype, comparison.dtype]),
        summary=f"{comparison.summary}; {verdict.summary}",
        notices=[*comparison.notices, *verdict.notices],
        coverage=added([verdict.coverage, comparison.coverage]),
        doubt="; ".join(filter(None, (*doubts, verdict.doubt))),
    )


def judge_audit(
    summary: Summary, script: str, listed: Sequence[Divergence], accept: Sequence[str] = ()
) -> Verdict:
    accepted = Accepted(accept)
    findings, notices, lines = under_the_list(summary, listed, accepted)
    unaudited, waived = _unaudited_optimizers(summary, accepted)
    harmless, conditioned = _of_ill_conditioned(summary)
    coverage = added([summary.coverage, conditioned])
    doubted = [*summary.doubted, *(x.operator for x in summary.ill_conditioned if not harmless)]
    if unaudited:
        missed = Covered(unjudged=len(unaudited), check="audit", why=some(unaudited, between="; "))
        coverage = added([coverage, {"update": missed}])
    doubts = [f"{k} was not judged sharply: {x.why}" for k, x in coverage.items() if not x.is_sharp]
    # Without an optimizer, a script need not update anything.
    for phase in ("forward", "backward", "update"):
        if phase not in coverage:
            coverage[phase] = Covered(check="audit", why="the audited steps have none")
            if phase != "update" or (summary.optimizers and phase not in summary.waived_phases):
                doubts.append(f"no {phase} was seen")
    notices = [*summary.notices, *notices, *waived, *harmless]
    notices += mean_of_means(summary.token_weights, accepted)
    matched = {*summary.accepted, *accepted.used}
    notices += [f"{accept_flag(x)} matched nothing" for x in accept if x not in matched]
    if doubted and not findings:
        flags = " ".join(map(accept_flag, list(dict.fromkeys(doubted))[:_MOST_FLAGS]))
        notices.append(f"to go on without judging those, pass {flags}")
    is_invariant = any(x.operator in {own.name for own in INVARIANTS} for x in findings[:1])
    return Verdict(
        target=" and ".join(summary.frameworks),
        recipe=script,
        check="audit",
        dtype=max(summary.work, key=summary.work.__getitem__, default=""),
        against="the invariants of training" if is_invariant else "float64",
        findings=[*findings],
        summary="; ".join(_describe_coverage(summary, coverage)),
        divergences=lines,
        notices=notices,
        coverage=coverage,
        doubt=summary.failure or "; ".join(doubts),
    )


def _of_ill_conditioned(summary: Summary) -> tuple[list[str], Coverage]:
    """The notices, if their errors hardly reach the gradients, and how those calls count."""
    tally, effect = Tally(coarsest(summary.dtypes)), summary.effect
    measured, resolution = "", math.inf
    if effect is not None:
        measured = f", which moves a parameter's gradient by up to {100 * effect:.2g}%"
        resolution = max(effect, sharp_error(tally.dtype))
    for x in summary.ill_conditioned:
        for _ in range(x.calls):
            tally.judged(x.phase, resolution, x.text + measured)
    is_harmless = resolution <= sharp_error(tally.dtype)
    notices = [x.text + measured for x in summary.ill_conditioned if is_harmless]
    return notices, tally.coverage("audit")


def _unaudited_optimizers(summary: Summary, accepted: Accepted) -> tuple[list[str], list[str]]:
    """The doubts about them, and the notices."""
    doubts, notices = [], []
    for x in (x for x in summary.updates if not x.audited):
        text = f"the optimizer of {x.first} {'was never audited' if x.taken else 'never stepped'}"
        if not x.taken and not summary.stopped:
            notices.append(text)
        elif accepted.covers(x.optimizer, [x.first]):
            notices.append(f"accepted: {text}")
        else:
            doubts.append(f"{text}: pass --from N for its first step, or {accept_flag(x.first)}")
    return doubts, notices


def _describe_coverage(summary: Summary, coverage: Coverage) -> Iterator[str]:
    total = sum(x.sharp + x.loose + x.unjudged for x in coverage.values())
    judged = total - sum(x.unjudged for x in coverage.values())
    yield f"{judged:,} of {total:,} calls judged in {summary.audited} of {summary.steps} steps"
    if len(stepped := [x for x in summary.updates if x.taken]) > 1:
        each = (f"{x.audited} of {x.taken} by the {x.optimizer} of {x.first}" for x in stepped)
        yield f"updates audited: {some(each, 4)}"
    yield from summary.levels
    yield from (f"{text}: {count:,}" for text, count in summary.evidence.items())
    if summary.invariants:
        yield (
            f"invariants checked ({', '.join(summary.invariants)}), which does not show that the "
            "model is well designed"
        )
