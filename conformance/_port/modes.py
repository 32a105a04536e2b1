"""Judging the graph that really trains, uncut, against the same model run eagerly.

Replay judges a graph that is cut open, in which a compiler fuses less. In a whole step, rounding
may flip a ReLU, which moves all gradients before it. That happens on some batches, and a fault
shows on all. So each tensor is judged by the closest of several tries.
"""

import math
from dataclasses import replace

import numpy as np

from conformance._core.coverage import PHASES, Coverage, sharp_error
from conformance._core.verdict import Verdict
from conformance._judge.steps import Gap, count, first_wrong
from conformance._judge.tally import Tally
from conformance._port.checks.coverage import describe_tensor
from conformance._port.client import PortClient
from conformance._port.files.survey import Survey
from conformance._port.worker.groups import group

_TRIES = 12
_AGREES = sharp_error("float32") / 4
_NOISE = 2.0**-20
"""More than rounding, so that it flips a ReLU more often than a compiler does."""
_MARGIN = 4
_CAUSE = "each layer agrees by itself, so look at what the compiler fuses or rewrites"
_RECOMPUTES = "it agrees without activation checkpointing, so look at what that recomputes"
_LOOSE = "the uncut graph is not that close to its eager run, and rounding may explain the gap"


def judge_graph(verdict: Verdict, side: PortClient, survey: Survey) -> Coverage:
    """Add to `verdict` what was found, and return how sharply the graph was judged.

    In a dynamic mode there is one only as far as the user compiles or recomputes.
    """
    errors, tries = _closest(side)
    if not side.target.spec.static and not any(x > 0 for x in errors.values()):
        return {}
    cause = _RECOMPUTES if survey.recomputes else _CAUSE
    allowed = dict.fromkeys(errors, _AGREES)
    if any(_AGREES < x < math.inf for x in errors.values()):
        moves = [side.against_eager(seed, _NOISE) for seed in range(_TRIES)]
        for name in (x for x in errors if _AGREES < errors[x] < math.inf):
            usual = float(np.median([np.fmin(own.get(name, 0.0), math.inf) for own in moves]))
            allowed[name] = max(_AGREES, _MARGIN * usual)
    tally, owned = Tally(), [name for own in survey.layers.values() for name in own.values()]
    for phase in PHASES:
        own = group(errors, phase)
        names = list(dict.fromkeys(x for x in (*survey.loose, *owned, *own) if x in own))
        names = names[::-1] if phase == "backward" else names
        measured = (x for x in names if not math.isnan(own[x]))
        gaps = {describe_tensor(x): Gap(own[x], allowed[f"{phase}:{x}"]) for x in measured}
        count(tally, phase, gaps, _LOOSE)
        tally.complete(phase, map(describe_tensor, names), "its eager run holds NaN")
        if found := first_wrong(0, phase, gaps, "tensors"):
            context = "; ".join(filter(None, ("in the uncut graph", found.context)))
            verdict.findings.append(replace(found, cause=found.cause or cause, context=context))
    if verdict.differs:
        verdict.against = "its own eager run"
    gap = float(np.max(list(errors.values())))
    closeness = f"within {gap:.1e} of" if gap else "bit-identical to"
    verdict.summary += f"; its graph is {closeness} its eager run"
    verdict.summary += f", at the closest of {tries} tries" * (tries > 1)
    return tally.coverage("precision")


def _closest(side: PortClient) -> tuple[dict[str, float], int]:
    """Each tensor's least error, and the tries that it took. No try excuses another's NaN."""
    errors: dict[str, float] = {}
    for seed in range(_TRIES):
        for name, x in side.against_eager(seed).items():
            errors[name] = float(x if np.isinf(x) else np.fmin(errors.get(name, math.nan), x))
        if math.inf in errors.values() or all(x <= _AGREES for x in errors.values()):
            break
    return errors, seed + 1
