"""Verdicts and runs as plain text."""

import math

from conformance._core.axes import with_axes
from conformance._core.verdict import Finding, Verdict, coverage_of, word_of
from conformance._judge.pin import BROKEN
from conformance._report.coverage import describe_coverage

_MOST_OTHERS = 4


def describe_failure(verdict: Verdict, again: str = "") -> str:
    """Of a verdict that differs or is inconclusive."""
    label = f"{verdict.target} / {verdict.recipe} / {with_axes(verdict.dtype, verdict.axes)}"
    if not verdict.differs:
        return f"{label}: inconclusive\n  why     {verdict.doubt}" + f"\n  again   {again}" * bool(
            again
        )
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
    title = f"{label}: differs from {verdict.against} at step {first.step}"
    return "\n".join([title, *(f"  {name:<7} {text}" for name, text in rows if text)])


def describe_passes(verdicts: list[Verdict]) -> str:
    """Of checks that found nothing: each one's summary, and what they cover together."""
    lines = [
        *(f"{x.check}, {x.dtype}: {x.word}; {x.doubt or x.summary}" for x in verdicts),
        *(
            f"{dtype}, {line}"
            for dtype in dict.fromkeys(x.dtype for x in verdicts)
            for line in describe_coverage(
                coverage_of(x for x in verdicts if x.dtype == dtype), dtype
            )
        ),
        *(f"known divergence: {text}" for x in verdicts for text in x.divergences),
        *(f"notice: {text}" for x in verdicts for text in x.notices),
    ]
    return "\n".join(f"  {line}" for line in dict.fromkeys(lines))


def describe_diagnosis(verdicts: list[Verdict], skipped: list[str]) -> str:
    last = verdicts[-1]
    if last.differs:
        return describe_failure(last)
    notes = (f"  skipped {text}" for text in skipped)
    return "\n".join(
        [
            f"{last.target} / {with_axes(last.recipe, last.axes)}: {word_of(verdicts)}",
            describe_passes(verdicts),
            *notes,
        ]
    )


def describe_briefly(verdict: Verdict) -> str:
    if not verdict.differs:
        return verdict.doubt or verdict.summary
    first = verdict.findings[0]
    text = f"from {verdict.against} at step {first.step}: {_place(first)}"
    return f"{verdict.summary}; {text}" if verdict.summary.startswith(BROKEN) else text


def _place(finding: Finding) -> str:
    return f"{finding.where}, {finding.phase}"
