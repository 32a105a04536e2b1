"""The verdict on a script, from what its audit saw."""

import math
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import msgspec

from conformance._audit.steps.comparison import StepComparison
from conformance._core.coverage import PHASES, Covered, added
from conformance._core.text import some
from conformance._core.verdict import AuditFinding, Verdict
from conformance._io.goldens.divergences import Divergence
from conformance._spec.precision import coarsest

_LAYOUT_KEYS = ("strides", "layout")


class Summary(msgspec.Struct):
    steps: int = 0
    audited: int = 0
    frameworks: dict[str, str] = {}
    levels: list[str] = []
    optimizers: bool = False
    dtypes: list[str] = []
    findings: list[AuditFinding] = []
    coverage: dict[str, Covered] = {}
    evidence: dict[str, int] = {}
    notices: list[str] = []
    reproducer: dict[str, Any] | None = None
    ending: str = ""
    """Empty while the script runs."""
    stopped: bool = False
    """The audit ended it."""
    refusal: str = ""
    """Why it cannot be compared with a trusted command."""
    failure: str = ""
    """How the audit's own code failed. Nothing was judged after that."""

    @property
    def ended_well(self) -> bool:
        return self.ending in ("ended", "exited with status 0")


def of_ranks(ranks: Sequence[Summary]) -> Summary:
    """What several ranks found in the same place is told once."""
    whole = msgspec.structs.replace(ranks[0], steps=min(x.steps for x in ranks))
    if len(ranks) == 1:
        return whole
    places: dict[tuple[str, ...], AuditFinding] = {}
    for rank, x in ((rank, x) for rank, own in enumerate(ranks) for x in own.findings):
        context = "; ".join(filter(None, (f"rank {rank}", x.context)))
        places.setdefault((x.phase, x.where, x.operator, x.source), replace(x, context=context))
    whole.findings = sorted(places.values(), key=lambda x: x.step)
    whole.coverage = added(x.coverage for x in ranks)
    whole.evidence = dict(sum((Counter(x.evidence) for x in ranks), Counter()))
    whole.notices = list(dict.fromkeys(text for x in ranks for text in x.notices))
    whole.dtypes = sorted({dtype for x in ranks for dtype in x.dtypes})
    whole.refusal = next((x.refusal for x in ranks if x.refusal), "")
    whole.failure = next((x.failure for x in ranks if x.failure), "")
    # A rank that has taken all its steps may fail only because the audit ended another.
    done = min((x.steps for x in ranks if x.stopped), default=math.inf)
    failed = {i: x for i, x in enumerate(ranks) if not x.ended_well and x.steps < done}
    endings = (f"{x.ending.rstrip('.')} on rank {rank}" for rank, x in failed.items())
    whole.ending = some(endings, 3, ", and ") or (whole.ending if whole.ended_well else "ended")
    return whole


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


def judge_audit(summary: Summary, script: str, listed: Sequence[Divergence]) -> Verdict:
    dtype = coarsest(summary.dtypes)
    coverage = dict(summary.coverage)
    doubts = [
        f"{phase} was not judged sharply: {x.why}"
        for phase, x in coverage.items()
        if not x.is_sharp
    ]
    # Without an optimizer, a script need not update anything.
    for phase in ("forward", "backward", "update"):
        if phase not in coverage:
            coverage[phase] = Covered(check="audit", why="the audited steps have none")
            doubts += [f"no {phase} was seen"] * (phase != "update" or summary.optimizers)
    total = sum(x.sharp + x.loose + x.unjudged for x in coverage.values())
    judged = total - sum(x.unjudged for x in coverage.values())
    steps = f"{summary.audited} of {summary.steps} steps"
    parts = [f"{judged:,} of {total:,} calls judged in {steps}", *summary.levels]
    parts += [f"{text}: {count:,}" for text, count in summary.evidence.items()]
    known = {x: list(_resembling(x, summary, listed)) for x in summary.findings}
    lines = list(dict.fromkeys(entry.line for own in known.values() for entry in own))
    return Verdict(
        target=" and ".join(summary.frameworks),
        recipe=script,
        check="audit",
        dtype=dtype,
        against="float64",
        findings=[_citing(x, own) for x, own in known.items()],
        summary="; ".join(parts),
        divergences=lines,
        notices=summary.notices,
        coverage=coverage,
        doubt=summary.failure or "; ".join(doubts),
    )


def _citing(finding: AuditFinding, entries: list[Divergence]) -> AuditFinding:
    cited = (f"it may be the known difference `{x.name}`: {x.summary}" for x in entries)
    return replace(finding, cause="; ".join(filter(None, (finding.cause, *cited))))


def _resembling(
    finding: AuditFinding, summary: Summary, listed: Sequence[Divergence]
) -> Iterator[Divergence]:
    """Listed for this operator, direction, dtype and release, and for strides if those matter."""
    for entry in listed:
        target = f"{entry.framework}_dynamic"
        wrong = [x for x in entry.excuses if x[0] == "d" or x == "y"]
        about_strides = any(key in condition for condition in entry.when for key in _LAYOUT_KEYS)
        about_values = bool(entry.when) and all("values" in condition for condition in entry.when)
        if (
            any(entry.concerns(target, summary.frameworks, device) for device in entry.devices)
            and any(
                re.search(rf"(?<![a-z]){x}(?![a-z]{{2}})", finding.operator)
                for x in entry.operators
            )
            and any((x != "y") == (finding.phase == "backward") for x in wrong)
            and (not entry.dtypes or set(entry.dtypes) & set(summary.dtypes))
            and about_strides == ("strides" in finding.cause)
            and not about_values
        ):
            yield entry
