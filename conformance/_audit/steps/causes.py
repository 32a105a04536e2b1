"""Why a script's gradients or updates part from the trusted command's."""

import math
from collections.abc import Mapping, Sequence

import numpy as np

from conformance._audit.steps.comparison import scale_between
from conformance._audit.steps.gaps import ParameterGap, before_clipping, other_settings
from conformance._audit.worker.recording.record import Arrays, Step
from conformance._audit.worker.sites import STATISTICS
from conformance._core.contract import Array
from conformance._core.text import some, times
from conformance._judge.steps import norm, share

_FEWEST = 8
"""Fewer numbers fit any explanation."""


class _Joined:
    """The wrong parameters as one vector, in which each has the same weight."""

    def __init__(self, wrong: Mapping[str, ParameterGap]) -> None:
        self._gaps = {k: x for k, x in wrong.items() if norm(x.expected) and x.error < math.inf}
        self.found = self.of({k: x.found for k, x in self._gaps.items()})
        self.expected = self.of({k: x.expected for k, x in self._gaps.items()})
        allowed = norm(np.array([x.allowed / norm(x.expected) for x in self._gaps.values()]))
        self._allowed = min(allowed, norm(self.found - self.expected) / 2)

    def of(self, table: Arrays) -> Array:
        own = [table.get(k, 0 * x.found) / norm(x.expected) for k, x in self._gaps.items()]
        return np.concatenate([np.zeros(0), *own])

    def fits(self, guess: Array, target: Array) -> bool:
        return target.size >= _FEWEST and norm(guess - target) <= self._allowed

    def factor(self) -> tuple[float, float] | None:
        """With its relative uncertainty."""
        factor = scale_between(self.found, self.expected)
        if not factor or not self.fits(self.found / factor, self.expected):
            return None
        return factor, 1e-3 + share(norm(self.found / factor - self.expected), norm(self.expected))

    def weights(self, parts: Sequence[Arrays], target: Array) -> Array | None:
        """With which the parts add up to the target."""
        if not 1 < len(parts) <= target.size // _FEWEST:
            return None
        columns = np.stack([self.of(x) for x in parts], axis=1)
        if not np.isfinite(columns).all():
            return None
        weights = np.linalg.lstsq(columns, target, rcond=None)[0]
        return weights if self.fits(columns @ weights, target) else None


def of_gradients(
    wrong: Mapping[str, ParameterGap], script: Step, trusted: Step, each: Sequence[Step]
) -> str:
    """Empty unless an explanation accounts for the numbers. `each` has the script's ranks."""
    ranks = len(each)
    name, first = next(iter(wrong.items()))
    if first.error == math.inf:
        return "its gradient is not finite"
    if name not in script.sizes:
        return "it is frozen, and the trusted command trains it"
    if not norm(first.found):
        if norm(script.ready.get(name, 0)):
            return "it has a gradient, but no optimizer takes it"
        return "it gets no gradient, and in the trusted command it does"
    if not norm(first.expected):
        return "it is trained, and in the trusted command it is frozen or gets no gradient"
    joined, passes = _Joined(wrong), len(script.losses)
    if joined.fits(joined.found - joined.of(script.stale) * script.unscaling, joined.expected):
        return "the previous step's gradient is still in it: zero the gradients between steps"
    if factor := joined.factor():
        is_local = ranks > 1 and len(wrong) < len(trusted.applied)
        why = _of_reduction(*factor, ranks) if is_local else ""
        return times("gradient", factor[0]) + (why or _of_factor(*factor, script, trusted, ranks))
    if missing := _of_shares(wrong, each):
        return missing
    weights = joined.weights(script.parts, joined.expected)
    if weights is not None and passes > 1 and not any(map(norm, script.earlier.values())):
        last = sum(map(joined.of, script.parts[passes - 1 :: passes]), np.zeros(1)) / ranks
        if joined.fits(last * script.unscaling, joined.found):
            return f"only the last of {passes} backward passes counts: each zeroes the one before"
    if weights is not None and np.ptp(weights) > 1e-3 * np.abs(weights).max():
        kinds = ["micro-batches"] * (passes > 1) + ["ranks"] * (ranks > 1)
        return _of_weights(weights, " and ".join(kinds))
    weights = joined.weights(trusted.parts, joined.found)
    if weights is not None and np.ptp(weights) > 1e-3 * np.abs(weights).max():
        return (
            f"it weights the trusted command's micro-batches as {_ratio(weights)}, "
            "so one of the two may take a mean of means"
        )
    if len(wrong) > 1 and (factor := _Joined({name: first}).factor()):
        return times("gradient", factor[0])
    return ""


def _of_shares(wrong: Mapping[str, ParameterGap], ranks: Sequence[Step]) -> str:
    """The last wrong parameter is the nearest to the cause."""
    name = list(wrong)[-1]
    joined, own = (
        _Joined({name: wrong[name]}),
        (before_clipping(x).applied.get(name) for x in ranks),
    )
    shares = {x.tobytes(): x for x in own if x is not None}
    total = joined.of({name: sum(shares.values(), 0 * wrong[name].found)})
    if len(shares) < 2 or not joined.fits(total, joined.expected):
        return ""
    return f"the ranks' gradients of {name} add up to the trusted one: an all-reduce is missing"


def _of_reduction(factor: float, doubt: float, ranks: int) -> str:
    """For a factor that only some parameters have."""
    for count in (x for x in range(2, ranks + 1) if not ranks % x):
        if math.isclose(factor, count, rel_tol=doubt):
            return f": a reduction over {count} ranks sums what each had in full, or should average"
        if math.isclose(factor, 1 / count, rel_tol=doubt):
            return f": a reduction over {count} ranks takes the mean, where it should sum"
    return ""


def _of_factor(factor: float, doubt: float, script: Step, trusted: Step, ranks: int) -> str:
    # A backward pass that keeps its graph records no loss.
    passes, theirs = (len(x.losses) or 1 for x in (script, trusted))
    accumulation = f"the loss is not divided by the {passes} accumulation steps"
    over_ranks = f"gradients are summed over the {ranks} ranks, not averaged"
    known = [
        (ranks * passes, f"{accumulation}, and {over_ranks}" * (ranks > 1 and passes > 1)),
        (passes, f"{accumulation}, or {over_ranks}" * (ranks == passes)),
        (passes, accumulation),
        (ranks, over_ranks),
        (1 / passes, f"the loss is divided by the {passes} accumulation steps twice"),
        (1 / ranks, f"gradients are divided by the {ranks} ranks twice"),
        (1 / theirs, f"the trusted command sums {theirs} backward passes, where it takes a mean"),
        (-1, "the sign is reversed"),
    ]
    for number, text in known:
        if text and number != 1 and math.isclose(factor, number, rel_tol=doubt):
            return f": {text}"
    if factor > 1.9 and math.isclose(factor, round(factor), rel_tol=doubt):
        return f": as from a sum over {round(factor)} items in place of their mean"
    if 0 < factor < 0.6 and math.isclose(1 / factor, round(1 / factor), rel_tol=doubt):
        return f": as from a mean over {round(1 / factor)} items in place of their sum"
    return ": the loss is divided by another count, or scaled"


def _of_weights(weights: Array, parts: str) -> str:
    text = f"the {parts} would give the trusted gradient if they were weighted as {_ratio(weights)}"
    if weights.min() < 1e-3 * weights.max():
        return f"{text}: one of them is not in the trusted command's batch"
    return f"a mean of means: {text}. Sum their losses, and divide by the count over all of them"


def _ratio(weights: Array) -> str:
    return some((f"{round(x, 3) + 0:g}" for x in weights / np.abs(weights).mean()), 8, " : ")


def of_clipping(wrong: Mapping[str, ParameterGap], script: Step, trusted: Step) -> str:
    """For gradients that agree until they are clipped."""
    mine, theirs = (
        f"clips them {x.clipping}" if x.clipping else "does not clip them"
        for x in (script, trusted)
    )
    is_by_hand = not script.clipping and any(
        norm(x.found - script.summed[k]) for k, x in wrong.items() if k in script.summed
    )
    if mine != theirs and not (is_by_hand and script.unscaling == 1):
        return f"the gradients agree, but the script {mine}, and the trusted command {theirs}"
    text = "the gradients agree until they are clipped, and not when they are applied"
    factor = _Joined(wrong).factor()
    return (
        f"{text}: {times('gradient', factor[0])}, so it is clipped by another norm"
        if factor
        else text
    )


def of_forward(script: Step, trusted: Step) -> str:
    """What may make two forward passes differ, from the same weights and batch."""
    if script.other_buffers:
        return f"buffers start with other values: {some(script.other_buffers, 3)}"
    statistics = any(k.endswith(STATISTICS) for k in script.aliases)
    if statistics and len(script.parts) != len(trusted.parts):
        return "batch norm takes its statistics from a smaller or larger batch"
    return ""


def of_losses(losses: tuple[float, float], floor: float) -> str:
    """Where to look, if nothing accounts for the numbers."""
    if math.isclose(*losses, rel_tol=floor):
        return "the losses agree, so look at the backward pass and what follows it"
    text = "the loss is {:.6g}, and the trusted one {:.6g}".format(*losses)
    return f"{text}: the labels or the forward passes differ"


def of_updates(wrong: Mapping[str, ParameterGap], script: Step, trusted: Step) -> str:
    name, first = next(iter(wrong.items()))
    if not norm(first.found):
        text = "it is not updated"
    elif factor := _Joined(wrong).factor():
        text = times("update", factor[0])
    else:
        text = ""
    settings = other_settings(script.settings.get(name), trusted.settings.get(name))
    return ": ".join(filter(None, (text, settings)))
