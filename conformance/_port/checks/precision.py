"""Judging the port's own training, uncut, against the trusted model's and its measured noise."""

from collections.abc import Mapping
from math import inf
from typing import Any

import numpy as np

from conformance._core.contract import Array, Arrays
from conformance._core.coverage import Coverage
from conformance._core.verdict import Curves, Finding, Verdict
from conformance._port.checks.coverage import Tally
from conformance._port.files.golden import TrustedTraining
from conformance._training.checks.envelope import PHASE_OF, describe_use, first_wrong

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
    places = {"eval_logits": outputs if outputs[1:] else ["logits"], **names}
    moments = [("eval", 0, 0), *(("step", x, x) for x in range(steps)), ("eval", 1, steps)]
    for kind, index, step in moments:
        for quantity in (
            x for x in PHASE_OF if x in errors and x.startswith("eval") == (kind == "eval")
        ):
            own, bound = places.get(quantity, ["loss"]), trusted.bounds[quantity][index]
            verdict.findings += first_wrong(quantity, own, errors[quantity][index], bound, step)
        if verdict.findings:
            verdict.notices.append(_UNCUT)
            break
    verdict.summary = describe_use(errors, trusted.bounds)
    verdict.coverage = _coverage(errors, places, trusted, replayed)
    losses = (x["loss"].ravel().tolist() for x in (found, trusted.trajectory))
    verdict.curves = Curves(next(losses), verdict.against, next(losses), trusted.bounds["loss"])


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
            tally.judged(PHASE_OF[quantity], name, float(x), "the whole model amplifies rounding")
    for phase in (x for x in replayed if x != "update"):
        tally.missed(phase, replayed[phase], "a whole step does not show them")
    return tally.coverage("precision")


def sketch_errors(found: Arrays, expected: Arrays) -> Arrays:
    """[step, tensor]. A tensor may be exactly zero, so none counts as tiny beside the others."""
    errors = {}
    for quantity, right in expected.items():
        with np.errstate(all="ignore"):
            error = np.linalg.norm(found[quantity] - right, axis=2) / floored(quantity, right)
        errors[quantity] = np.where(np.isnan(error), np.inf, error)
    return errors


def floored(quantity: str, sketches: Array) -> Any:
    """[step, tensor]: the lengths to which errors are relative."""
    lengths = np.linalg.norm(sketches, axis=2)
    floor = _FLOOR * lengths.sum(axis=1, keepdims=True) / max(lengths.shape[1], 1)
    return lengths + floor + (_FLOOR if quantity.endswith("loss") else np.finfo(np.float32).tiny)
