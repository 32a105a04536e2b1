"""What a result says of its verdict, in one line and in full."""

import math

from conformance._core.axes import with_axes
from conformance._core.verdict import BROKEN, Finding, Verdict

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


def describe_briefly(verdict: Verdict) -> str:
    if not verdict.differs:
        return verdict.doubt or verdict.summary
    first = verdict.findings[0]
    text = f"from {verdict.against} at step {first.step}: {_place(first)}"
    return f"{verdict.summary}; {text}" if verdict.summary.startswith(BROKEN) else text


def _place(finding: Finding) -> str:
    return f"{finding.where}, {finding.phase}"
