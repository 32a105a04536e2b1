"""How far one trajectory lies from another, and the first place where it leaves an envelope."""

from collections.abc import Mapping, Sequence
from functools import partial

import numpy as np

from conformance._core.contract import Array, owner
from conformance._core.coverage import Coverage, Phase
from conformance._core.verdict import Finding
from conformance._io.goldens.golden import Envelope, EnvelopeBounds
from conformance._io.runs.run import EVALUATION, QUANTITIES, TRAINING, RunInfo, Trajectory
from conformance._judge.noise import Method, running_bounds
from conformance._judge.steps import Gap, count, distances, first_wrong
from conformance._judge.tally import Tally
from conformance._spec.models.model import Model

MEANINGFUL_LOSS_BOUND = 0.05
MEANINGFUL_TENSOR_BOUND = 0.5
TOO_NOISY = "too noisy to judge"

PHASE_OF: dict[str, Phase] = {
    "buffers": "buffers",
    "loss": "forward",
    "gradients": "backward",
    "updates": "update",
    "eval_logits": "eval",
    "eval_loss": "eval",
}
"""Of each quantity, in the order in which a step computes them."""


def _names(model: Model, quantity: str) -> Sequence[str]:
    if quantity in ("gradients", "updates"):
        return model.parameters
    return model.buffers if quantity == "buffers" else [quantity.removeprefix("eval_")]


def findings_outside(
    model: Model, found: Trajectory, expected: Trajectory, bounds: EnvelopeBounds
) -> list[Finding]:
    """The first wrong tensor of each quantity at the first wrong step, then at the evals."""
    names = {quantity: _names(model, quantity) for quantity in PHASE_OF}
    at, steps = (
        partial(wrong_at, relative_errors(found, expected), names, bounds),
        len(expected.losses),
    )
    training = next(filter(None, (at(TRAINING, step, step) for step in range(steps))), [])
    return [*training, *at(EVALUATION, 0, 0), *at(EVALUATION, 1, steps)]


def wrong_at(
    errors: Mapping[str, Array],
    names: Mapping[str, Sequence[str]],
    bounds: EnvelopeBounds,
    quantities: Sequence[str],
    index: int,
    step: int,
) -> list[Finding]:
    """The first wrong tensor of each of `quantities`, in the step or eval with that `index`."""
    findings = []
    for quantity in (x for x in PHASE_OF if x in quantities and x in errors):
        own, bound, phase = errors[quantity][index], bounds[quantity][index], PHASE_OF[quantity]
        # Unrelated tensors are about 1.4 apart, so past this point only NaN and infinity count.
        if not quantity.endswith("loss") and bound >= MEANINGFUL_TENSOR_BOUND:
            own = np.where(np.isfinite(own), 0.0, own)
        gaps = [(k, Gap(float(x), bound)) for k, x in zip(names[quantity], own, strict=False)]
        ordered = dict(gaps[::-1] if phase == "backward" else gaps)
        findings.append(first_wrong(step, phase, ordered, quantity.removeprefix("eval_")))
    return list(filter(None, findings))


def layer_shares(
    model: Model, found: Trajectory, expected: Trajectory, bounds: EnvelopeBounds, step: int
) -> dict[str, dict[str, float]]:
    """By phase and layer, one step's largest error as a multiple of its bound."""
    errors, shares = relative_errors(found, expected), dict[str, dict[str, float]]()
    for quantity in TRAINING:
        phase, names = PHASE_OF[quantity], _names(model, quantity)
        bound = bounds[quantity][step]
        if 0 < bound < MEANINGFUL_TENSOR_BOUND:
            own = shares.setdefault(phase, {})
            for layer, error in zip(map(owner, names), errors[quantity][step], strict=True):
                own[layer] = max(own.get(layer, 0.0), float(f"{error / bound:.2g}"))
    return shares


def accuracy_findings(run: RunInfo) -> list[Finding]:
    """Top-1 and top-5 must follow from the run's own logits. Any order of ties is right."""
    findings = []
    for scores in run.evaluations:
        for name, value, (low, high) in (
            ("top-1", scores.top1, scores.top1_range),
            ("top-5", scores.top5, scores.top5_range),
        ):
            allowed = float(np.finfo(np.float32).eps)
            if np.isfinite(scores.loss) and not low - allowed <= value <= high + allowed:
                findings.append(
                    Finding(
                        step=scores.step,
                        phase="eval",
                        where=name,
                        error=abs(value - low),
                        allowed=allowed,
                        cause=f"it is {value:.4g}, but the target's own logits give {low:.4g}",
                    )
                )
    return findings


def lost_evidence(found: Trajectory, expected: Trajectory, bounds: EnvelopeBounds) -> str:
    """NumPy would compare the rest as if nothing were missing."""
    for name, array in vars(expected).items():
        if (shape := vars(found)[name].shape) != array.shape:
            return f"evidence is missing: its {name} have shape {shape}, not {array.shape}"
    for quantity in PHASE_OF:
        own, due = bounds.get(quantity, ()), 2 if quantity in EVALUATION else len(expected.losses)
        if len(own) < due or not np.isfinite(own).all():
            return f"the golden's bounds on {quantity} are damaged. Rewrite it with --update-golden"
    return ""


def phases_covered(model: Model, bounds: EnvelopeBounds, dtype: str, check: str) -> Coverage:
    """By the first step, the sharpest, and the last eval: the first has no running statistics."""
    tally, quantities = Tally(dtype), (*TRAINING, "eval_logits")
    for quantity in quantities:
        gap = Gap(0.0, bounds[quantity][-(quantity in EVALUATION)])
        gaps = dict.fromkeys(_names(model, quantity), gap)
        count(tally, PHASE_OF[quantity], gaps, "two right runs lie too far apart")
    return tally.coverage(check, map(PHASE_OF.__getitem__, quantities))


def summary(found: Trajectory, expected: Trajectory, bounds: EnvelopeBounds) -> str:
    return describe_use(relative_errors(found, expected), bounds)


def describe_use(errors: Mapping[str, Array], bounds: EnvelopeBounds) -> str:
    """How much of its bounds a passing run used, and where they are too wide to judge by."""
    used, blind = 0.0, dict[str, list[str]]()
    for quantity in (x for x in (*TRAINING, *EVALUATION) if x in errors and errors[x].size):
        limit = MEANINGFUL_LOSS_BOUND if quantity.endswith("loss") else MEANINGFUL_TENSOR_BOUND
        sharp = sum(bound < limit for bound in bounds[quantity])
        for error, bound in zip(errors[quantity][:sharp], bounds[quantity], strict=False):
            used = max(used, float(error.max()) / bound if bound else 0.0)
        if sharp < len(bounds[quantity]):
            evals = "the last eval" if sharp else "both evals"
            span = evals if quantity in EVALUATION else f"steps from {sharp} on"
            blind.setdefault(span, []).append(quantity.removeprefix("eval_"))
    spans = ", ".join(f"{span} ({', '.join(names)})" for span, names in blind.items())
    return f"uses {used:.1%} of its bounds" + (f"; {TOO_NOISY}: {spans}" if spans else "")


# An update is measured against at least this share of its weight, since it may be exactly zero.
_SMALLEST_UPDATE = 2.0**-20


def relative_errors(found: Trajectory, expected: Trajectory) -> dict[str, Array]:
    """For each quantity, [step or evaluation, tensor]. What is not finite is infinitely far."""
    with np.errstate(all="ignore"):
        floor = _SMALLEST_UPDATE * np.linalg.norm(expected.parameters[1:], axis=-1)
        updates = (np.diff(x.parameters, axis=0) for x in (found, expected))
        return {
            "loss": distances(found.losses[:, None, None], expected.losses[:, None, None]),
            "buffers": distances(found.buffers, expected.buffers),
            "gradients": distances(found.gradients, expected.gradients),
            "updates": distances(next(updates), next(updates), floor),
            "eval_loss": distances(
                found.eval_losses[:, None, None], expected.eval_losses[:, None, None]
            ),
            "eval_logits": distances(found.logits[:, None], expected.logits[:, None]),
        }


def envelope(perturbed: list[Trajectory], plain: Trajectory, method: Method) -> Envelope:
    errors = [relative_errors(trajectory, plain) for trajectory in perturbed]
    bounds = {
        quantity: running_bounds([x[quantity] for x in errors], method.noise, method.margin)
        for quantity in QUANTITIES
    }
    return Envelope(method.noise, len(perturbed), method.margin, bounds)
