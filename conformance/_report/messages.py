"""What a result says of its verdict, in one line and in full."""

import math
import re
from collections.abc import Iterator

from conformance._core.axes import with_axes
from conformance._core.verdict import BROKEN, Finding, Verdict
from conformance._spec.causes.explain import NO_CAUSE

_MOST_OTHERS, _MOST_EXPLAINED = 4, 20


def describe_failure(verdict: Verdict, again: str = "") -> str:
    """Of a verdict that differs or is inconclusive."""
    setting = with_axes(verdict.dtype, verdict.axes)
    label = " / ".join(filter(None, (verdict.target, verdict.recipe, setting)))
    if not verdict.differs:
        return f"{label}: inconclusive\n  why     {verdict.doubt}" + f"\n  again   {again}" * bool(
            again
        )
    first, *others = verdict.findings
    measured = bool(first.allowed) or math.isfinite(first.error)
    rows = [
        ("where", _place(first) + (f" ({first.context})" if first.context else "")),
        *(
            (name, getattr(first, key, ""))
            for name, key in (("op", "operator"), ("line", "source"))
        ),
        ("error", f"{first.error:.1e}, allowed {first.allowed:.1e}" * measured),
        ("cause", first.cause),
        ("accept", getattr(first, "accept", "")),
        *(("also", text) for text in _others(first, others)),
        *(("note", notice) for notice in verdict.notices),
        ("again", again),
    ]
    title = f"{label}: differs from {verdict.against} at step {first.step}"
    return "\n".join([title, *(f"  {name:<7} {text}" for name, text in rows if text)])


def _others(first: Finding, others: list[Finding]) -> Iterator[str]:
    """The first few, and each that has a cause. One that recurs in many blocks is told once."""
    kinds: dict[tuple[str, str], list[Finding]] = {_kind(first): []}
    for x in others:
        kinds.setdefault(_kind(x), []).append(x)
    for index, (x, *alike) in enumerate(filter(None, kinds.values())):
        if index < (_MOST_EXPLAINED if x.cause else _MOST_OTHERS):
            error = f"{x.error:.1e}" * (bool(x.allowed) or math.isfinite(x.error))
            text = "; ".join(filter(None, (error, x.cause * (x.cause != first.cause))))
            more = f" (and {len(alike)} more like it)" * bool(alike)
            flag = getattr(x, "accept", "")
            more += f" [{flag}]" if flag != getattr(first, "accept", "") and flag else ""
            yield f"{_place(x)}, step {x.step}{': ' * bool(text)}{text}{more}"


def _kind(finding: Finding) -> tuple[str, str]:
    cause = "" if finding.cause.startswith(NO_CAUSE) else finding.cause
    return re.sub(r"\.\d+\.", ".", _place(finding)), cause


def describe_briefly(verdict: Verdict) -> str:
    if not verdict.differs:
        return verdict.doubt or verdict.summary
    first = verdict.findings[0]
    text = f"from {verdict.against} at step {first.step}: {_place(first)}"
    return f"{verdict.summary}; {text}" if verdict.summary.startswith(BROKEN) else text


def _place(finding: Finding) -> str:
    return f"{finding.where}, {finding.phase}"
