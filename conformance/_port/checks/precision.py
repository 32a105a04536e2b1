"""Judging the port's own training, uncut, against the trusted model's and its measured noise."""

from collections.abc import Mapping
from math import inf
from typing import Any

import numpy as np

from conformance._core.contract import Array, Arrays
from conformance._core.coverage import Coverage
from conformance._core.verdict import Curves, Finding, Verdict
from conformance._io.runs.run import EVALUATION, TRAINING
from conformance._judge.steps import Gap, count, distances
from conformance._judge.tally import Tally
from conformance._port.files.golden import TrustedTraining
from conformance._training.checks.envelope import PHASE_OF, describe_use, wrong_at

_FLOOR = 0.01
_UNCUT = "each layer agrees by itself, so look at state between steps, or at what a compiler fuses"


def judge_training(
    verdict: Verdict,
    found: dict[str, Array],
    names: Mapping[str, list[str]],
    trusted: TrustedTraining,
    replayed: Mapping[str, list[str]],
) -> None:
    """`replayed` has, by phase, all that there is to judge. A whole step shows only some of it."""
    counts = [x["eval_logits"].shape[1] for x in (found, trusted.trajectory)]
    if counts[0] != counts[1]:
        cause = "it returns {} tensors in eval, and its pair {}".format(*counts)
        wrong = Finding(step=0, phase="eval", where="the output", error=inf, allowed=0, cause=cause)
        verdict.findings.append(wrong)
        return
    errors, steps = sketch_errors(found, trusted.trajectory), len(found["loss"])
    outputs = [f"output {index}" for index in range(found["eval_logits"].shape[1])]
    places = {quantity: ["loss"] for quantity in PHASE_OF}
    places |= {"eval_logits": outputs if outputs[1:] else ["logits"], **names}
    moments = [
        (EVALUATION, 0, 0),
        *((TRAINING, x, x) for x in range(steps)),
        (EVALUATION, 1, steps),
    ]
    for moment in moments:
        verdict.findings += wrong_at(errors, places, trusted.bounds, *moment)
        if verdict.findings:
            verdict.notices.append(_UNCUT)
            break
    verdict.summary = describe_use(errors, trusted.bounds)
    verdict.coverage = _coverage(places, trusted, replayed)
    losses = (x["loss"].ravel().tolist() for x in (found, trusted.trajectory))
    verdict.curves = Curves(next(losses), verdict.against, next(losses), trusted.bounds["loss"])


def _coverage(
    places: Mapping[str, list[str]],
    trusted: TrustedTraining,
    replayed: Mapping[str, list[str]],
) -> Coverage:
    """Of the first step and the first eval, whose bounds are the tightest."""
    tally = Tally()
    for quantity, right in trusted.trajectory.items():
        lengths = np.linalg.norm(right[0], axis=1)
        allowed = trusted.bounds[quantity][0] * (lengths + _floor(quantity, right)[0])
        own = zip(places[quantity], allowed.tolist(), lengths.tolist(), strict=False)
        gaps = {name: Gap(0.0, bound, length) for name, bound, length in own}
        count(tally, PHASE_OF[quantity], gaps, "the whole model amplifies rounding")
    for phase in (x for x in replayed if x != "update"):
        tally.complete(phase, replayed[phase], "a whole step does not show them")
    return tally.coverage("precision")


def sketch_errors(found: Arrays, expected: Arrays) -> Arrays:
    """[step, tensor]. A tensor may be exactly zero, so none counts as tiny beside the others."""
    return {k: distances(found[k], x, _floor(k, x)) for k, x in expected.items()}


def _floor(quantity: str, sketches: Array) -> Any:
    """[step, 1]: what is added to the lengths to which errors are relative."""
    lengths = np.linalg.norm(sketches, axis=2)
    floor = _FLOOR * lengths.sum(axis=1, keepdims=True) / max(lengths.shape[1], 1)
    return floor + (_FLOOR if quantity.endswith("loss") else np.finfo(np.float32).tiny)
