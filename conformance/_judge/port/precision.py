"""Judging the port's own training, uncut, against the trusted model's and its measured noise."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np

from conformance._core.arrays import Array
from conformance._core.coverage import Coverage
from conformance._core.verdict import Curves, Verdict
from conformance._engine.port.measure import TrustedTraining, floored, relative_errors
from conformance._judge.envelope import (
    PLACES,
    describe_coverage,
    first_wrong,
)
from conformance._judge.port.coverage import Tally

_UNCUT = "each layer agrees by itself, so look at state between steps, or at what a compiler fuses"


def judge_training(
    verdict: Verdict,
    found: dict[str, Array],
    names: Mapping[str, list[str]],
    trusted: TrustedTraining,
    replayed: Mapping[str, list[str]],
) -> Verdict:
    """`replayed` has, by phase, all that there is to judge. A whole step shows only some of it."""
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
    verdict.coverage = _coverage(errors, places, trusted, replayed)
    losses = (x["loss"].ravel().tolist() for x in (found, trusted.trajectory))
    verdict.curves = Curves(next(losses), verdict.against, next(losses), trusted.bounds["loss"])
    return verdict


def _coverage(
    errors: Mapping[str, Array],
    places: Mapping[str, list[str]],
    trusted: TrustedTraining,
    replayed: Mapping[str, list[str]],
) -> Coverage:
    """Of the first step and the first eval, whose bounds are the tightest."""
    tally = Tally()
    for quantity, right in trusted.trajectory.items():
        reach = (trusted.bounds[quantity][0] + errors[quantity][0]) * floored(quantity, right)[0]
        with np.errstate(all="ignore"):
            resolutions = reach / np.linalg.norm(right[0], axis=1)
        for name, x in zip(places.get(quantity, ["loss"]), resolutions, strict=False):
            tally.judged(PLACES[quantity][0], name, float(x), "the whole model amplifies rounding")
    for phase in (x for x in replayed if x != "update"):
        tally.missed(phase, replayed[phase], "a whole step does not show them")
    return tally.coverage("precision")
