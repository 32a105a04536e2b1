"""Whether what each rank got from a collective follows from what all of them gave it."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from conformance._audit.worker.recording.record import Step
from conformance._core.contract import Array
from conformance._core.verdict import Finding
from conformance._judge.steps import Gap, norm, share
from conformance._spec.precision import PRECISIONS

_Call = dict[str, Any]
_WRONG = (
    "what rank {} went on with is not {} that the ranks gave. Wait for an asynchronous collective "
    "before its tensors are read or changed"
)
_NOUNS = {"": "the values", "sum": "the sum of those", "avg": "the mean of those"}


def judge_collectives(ranks: Sequence[Step]) -> Iterator[Finding | None]:
    """One for each result that was used, with None if it is right."""
    calls = [{(x["key"], *x["ranks"]): x for x in step.collectives} for step in ranks]
    for rank, own in enumerate(calls):
        for key, call in own.items():
            members = [calls[i].get(key) if i < len(calls) else None for i in call["ranks"]]
            # One that falls between two steps may count in another step on another rank.
            if call["received"] and all(members):
                yield _judge(ranks[0].number, rank, call, members)


def _judge(step: int, rank: int, call: _Call, members: list[Any]) -> Finding | None:
    place: dict[str, Any] = {"step": step, "phase": call["phase"], "where": call["operator"]}
    place["context"] = f"among ranks {', '.join(map(str, call['ranks']))}; {call['line']}"
    given = [x["sent"][call["ranks"].index(rank)] for x in members]
    if call["reduction"]:
        is_alike = all(x["reduction"] == call["reduction"] for x in members)
        if not is_alike or any(x is None or x.shape != call["received"][0].shape for x in given):
            cause = "the ranks call different collectives here, or with different sizes"
            return Finding(**place, error=math.inf, allowed=0.0, cause=cause)
        gaps = [_of_reduction(call, given)]
    else:
        pairs = zip(call["received"], given, strict=False)
        gaps = [_gap(x, y, 0.0) for x, y in pairs if x is not None and y is not None]
    if not (gap := next((x for x in gaps if x.is_wrong), None)):
        return None
    cause = _WRONG.format(rank, _NOUNS.get(call["reduction"], f"the {call['reduction']} of those"))
    error, allowed = share(gap.error, gap.size), share(gap.allowed, gap.size)
    return Finding(**place, error=error, allowed=allowed, cause=cause)


def _of_reduction(call: _Call, given: list[Array]) -> Gap:
    reduce = {"sum": np.sum, "avg": np.mean, "max": np.max, "min": np.min}[call["reduction"]]
    allowed = 0.0
    if precision := PRECISIONS.get(call["dtype"]):
        # Each partial sum is rounded, and a sketch weights its elements unevenly.
        rounding = 4 * len(given) * (precision.short or precision.unit) * sum(map(norm, given))
        allowed = rounding + len(given) * precision.underflow * math.sqrt(call["size"])
    return _gap(call["received"][0], reduce(given, axis=0), allowed)  # type: ignore[operator]


def _gap(found: Array, expected: Array, allowed: float) -> Gap:
    """An overflow is left to the search for NaN, and to loss scaling."""
    if found.shape != expected.shape:
        return Gap(math.inf, 0.0)
    if not (math.isfinite(norm(expected)) and math.isfinite(norm(found))):
        return Gap(0.0, 0.0)
    size = norm(expected)
    return Gap(norm(found - expected), allowed + PRECISIONS["float64"].few * size, size or 1.0)
