"""The verdict on a script, from what its audit saw."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import msgspec

from conformance._core.coverage import Covered
from conformance._core.verdict import AuditFinding, Verdict
from conformance._io.goldens.divergences import Divergence

_COARSEST_FIRST = ("bfloat16", "float16", "tf32", "float32", "float64")
_OF_STRIDES = ("strides", "layout")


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


def judge_audit(summary: Summary, script: str, listed: Sequence[Divergence]) -> Verdict:
    dtype = next((x for x in _COARSEST_FIRST if x in summary.dtypes), "")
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
        doubt="; ".join(doubts),
    )


def _citing(finding: AuditFinding, entries: list[Divergence]) -> AuditFinding:
    cited = (f"see the known difference `{x.name}`: {x.summary}" for x in entries)
    return replace(finding, cause="; ".join(filter(None, (finding.cause, *cited))))


def _resembling(
    finding: AuditFinding, summary: Summary, listed: Sequence[Divergence]
) -> Iterator[Divergence]:
    """Listed for this operator, direction, dtype and release, and for strides if those matter."""
    for entry in listed:
        target = f"{entry.framework}_dynamic"
        wrong = [x for x in entry.excuses if x[0] == "d" or x == "y"]
        about_strides = any(key in condition for condition in entry.when for key in _OF_STRIDES)
        about_values = bool(entry.when) and all("values" in condition for condition in entry.when)
        if (
            any(entry.concerns(target, summary.frameworks, device) for device in entry.devices)
            and any(name in finding.operator for name in entry.operators)
            and any((x != "y") == (finding.phase == "backward") for x in wrong)
            and (not entry.dtypes or set(entry.dtypes) & set(summary.dtypes))
            and about_strides == ("strides" in finding.cause)
            and not about_values
        ):
            yield entry
