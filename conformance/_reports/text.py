"""Verdicts and runs as plain text."""

import math

from conformance._axes import with_axes
from conformance._judge.pin import BROKEN
from conformance._judge.verdict import Finding, Verdict

_MOST_OTHERS = 4


def describe_failure(verdict: Verdict, again: str = "") -> str:
    first, *others = verdict.findings
    measured = bool(first.allowed) or math.isfinite(first.error)
    rows = [
        ("where", _place(first) + (f" ({first.context})" if first.context else "")),
        ("error", f"{first.error:.1e}, allowed {first.allowed:.1e}" * measured),
        ("cause", first.cause),
        *(("also", f"{_place(x)}, step {x.step}: {x.error:.1e}") for x in others[:_MOST_OTHERS]),
        *(("note", notice) for notice in verdict.notices),
        ("again", again),
    ]
    title = (
        f"{verdict.target} / {verdict.recipe} / {with_axes(verdict.dtype, verdict.axes)}: "
        f"differs from {verdict.against} at step {first.step}"
    )
    return "\n".join([title, *(f"  {label:<7} {text}" for label, text in rows if text)])


def describe_passes(verdicts: list[Verdict]) -> str:
    lines = [
        *(f"{x.check}, {x.dtype}: conforms; {x.summary}" for x in verdicts),
        *(f"known divergence: {text}" for x in verdicts for text in x.divergences),
        *(f"notice: {text}" for x in verdicts for text in x.notices),
    ]
    return "\n".join(f"  {line}" for line in dict.fromkeys(lines))


def describe_diagnosis(verdicts: list[Verdict], skipped: list[str]) -> str:
    last = verdicts[-1]
    if not last.conforms:
        return describe_failure(last)
    notes = (f"  skipped {text}" for text in skipped)
    return "\n".join(
        [
            f"{last.target} / {with_axes(last.recipe, last.axes)}: conforms",
            describe_passes(verdicts),
            *notes,
        ]
    )


def describe_briefly(verdict: Verdict) -> str:
    if verdict.conforms:
        return verdict.summary
    first = verdict.findings[0]
    text = f"from {verdict.against} at step {first.step}: {_place(first)}"
    return f"{verdict.summary}; {text}" if verdict.summary.startswith(BROKEN) else text


def _place(finding: Finding) -> str:
    return f"{finding.where}, {finding.phase}"
