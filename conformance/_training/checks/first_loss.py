"""A run's first loss against the reference's. No update precedes it, so it needs no golden."""

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple, Protocol

from conformance._core.axes import AUTOCAST, stored_as
from conformance._core.coverage import Covered, Phase, sharp_error
from conformance._core.verdict import Finding, Verdict
from conformance._io.goldens.divergences import Divergence
from conformance._io.runs.run import RunInfo
from conformance._judge.noise import METHODS
from conformance._spec.conventions import FLOAT32_GELU_CUBIC, FLOORED_LOGITS, Conventions, subsets
from conformance._training.checks.golden import cite_defects, new_verdict

CHECK = "loss"
_OF_THE_FORWARD_PASS = (FLOAT32_GELU_CUBIC, FLOORED_LOGITS)


class FirstLoss(NamedTuple):
    step: int
    training: bool
    """Otherwise the run has no step to make, and this is the held-out batch's loss."""
    value: float


class ReferenceLoss(Protocol):
    """From the same weights and batch. Each call may cost a forward pass."""

    def __call__(
        self, dtype: str, conventions: Conventions, noise: float = 0.0, seed: int = 0
    ) -> float: ...


def check_first_loss(
    run: RunInfo, found: FirstLoss, reference: ReferenceLoss, listed: Sequence[Divergence]
) -> Verdict:
    verdict = new_verdict(run, CHECK, "the reference")
    covering = {x.name: x for x in listed if x.name in _OF_THE_FORWARD_PASS and x.covers(run)}
    nearest = _nearest(found.value, reference, run.dtype, reversed(subsets(tuple(covering))))
    verdict.conventions, verdict.divergences = nearest, [covering[x].line for x in nearest]
    expected = reference("float64", nearest)
    what = f"the loss of step {found.step}" if found.training else "the first eval batch's loss"
    if not math.isfinite(expected):
        verdict.doubt = f"{what} cannot be judged: the reference's overflows, or needs more memory"
        return verdict
    gap, scale = abs(found.value - expected), max(abs(expected), 1.0)
    tolerance = _tolerance(gap, reference, run.dtype, nearest)
    error, allowed = gap / scale, tolerance / scale
    both = f"{found.value:.9g}, and the reference's {expected:.9g}"
    phase: Phase = "forward" if found.training else "eval"
    verdict.summary = f"{what} is {both}: {error:.1e} apart, allowed {allowed:.1e}"
    verdict.coverage = {phase: Covered(loose=1, check=CHECK, why=f"only {what} was checked")}
    if not error <= allowed:
        context = f"it is {both}, from the same weights and batch"
        verdict.findings = [
            Finding(
                step=found.step,
                phase=phase,
                where="loss",
                error=error,
                allowed=allowed,
                context=context,
            )
        ]
        verdict.notices.append("`conformance diagnose`, or --replay-every N, names the layer")
        cite_defects(verdict, run, listed)
    elif error > sharp_error(run.dtype):
        verdict.doubt = f"rounding alone moves this loss too far to tell: {verdict.summary}"
    return verdict


def _nearest(
    found: float, reference: ReferenceLoss, dtype: str, candidates: Iterable[Conventions]
) -> Conventions:
    """The first conventions under which the loss agrees, or else those that come nearest."""
    gaps = {}
    for conventions in candidates:
        expected = reference("float64", conventions)
        gaps[conventions] = abs(found - expected)
        if gaps[conventions] <= _least_tolerance(expected, dtype):
            return conventions
    return min(gaps, key=gaps.__getitem__)


def _least_tolerance(expected: float, dtype: str) -> float:
    """What rounding may do to any loss, however well conditioned the model is."""
    method, of_the_loss = METHODS[dtype], METHODS[stored_as(dtype)]
    # Autocast rounds to nearest, so its errors average out over a batch. TF32 may truncate.
    relative = method.noise if dtype in AUTOCAST else method.margin * method.noise
    # The logarithm turns the relative error of softmax's sum into an absolute one.
    return relative * abs(expected) + of_the_loss.margin * of_the_loss.noise


def _tolerance(gap: float, reference: ReferenceLoss, dtype: str, conventions: Conventions) -> float:
    """A golden's margin times the furthest that its noise moves the loss, or the least tolerance.

    Noise is measured only for as long as more of it could change the verdict.
    """
    method, expected = METHODS[dtype], reference("float64", conventions)
    tolerance = _least_tolerance(expected, dtype)
    for seed, sign in method.perturbations:
        if gap <= tolerance:
            break
        moved = reference(stored_as(dtype), conventions, sign * method.noise, seed) - expected
        if math.isfinite(moved):
            tolerance = max(tolerance, method.margin * abs(moved))
    return tolerance
