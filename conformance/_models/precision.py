"""Judging the port's own training, uncut, against the trusted model's and its measured noise."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING

from conformance._judge.envelope import (
    PLACES,
    describe_coverage,
    first_wrong,
)
from conformance._judge.verdict import Curves, Verdict
from conformance._models.measure import Training, relative_errors

if TYPE_CHECKING:
    from conformance._contract import Array

_UNCUT = "each layer agrees by itself, so look at state between steps, or at what a compiler fuses"


def judge_training(
    verdict: Verdict, found: dict[str, Array], names: Mapping[str, list[str]], trusted: Training
) -> Verdict:
    errors, steps = relative_errors(found, trusted.trajectory), len(found["loss"])
    outputs = [f"output {index}" for index in range(found["eval_logits"].shape[1])]
    places = {"eval_logits": outputs if outputs[1:] else ["logits"], **names}
    moments = [("eval", 0, 0), *(("step", x, x) for x in range(steps)), ("eval", 1, steps)]
    for kind, index, step in moments:
        for quantity in (
            x for x in PLACES if x in errors and x.startswith("eval") == (kind == "eval")
        ):
            own, bound = places.get(quantity, ["loss"]), trusted.bounds[quantity][index]
            verdict.findings += first_wrong(quantity, own, errors[quantity][index], bound, step)
        if verdict.findings:
            verdict.notices.append(_UNCUT)
            break
    verdict.summary = describe_coverage(errors, trusted.bounds)
    losses = (x["loss"].ravel().tolist() for x in (found, trusted.trajectory))
    verdict.curves = Curves(next(losses), verdict.against, next(losses), trusted.bounds["loss"])
    return verdict
