"""How far one trajectory lies from another, and the first place where it leaves an envelope."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from conformance._core.contract import Array, owner
from conformance._core.coverage import Coverage, Phase, count
from conformance._core.verdict import Finding
from conformance._io.goldens.golden import Envelope, EnvelopeBounds
from conformance._io.runs.run import EVALUATION, QUANTITIES, TRAINING, RunInfo, Trajectory
from conformance._judge.noise import Method, running_bounds
from conformance._spec.models.model import Model

MEANINGFUL_LOSS_BOUND = 0.05
MEANINGFUL_TENSOR_BOUND = 0.5
NOT_FINITE = "the value is NaN or infinite"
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
    errors = relative_errors(found, expected)
    steps = len(expected.losses)

    def at(quantities: Sequence[str], index: int, step: int) -> Iterator[Finding]:
        for quantity in (name for name in PHASE_OF if name in quantities):
            names, bound = _names(model, quantity), bounds[quantity][index]
            yield from first_wrong(quantity, names, errors[quantity][index], bound, step)

    training = next(filter(None, (list(at(TRAINING, step, step)) for step in range(steps))), [])
    return [*training, *at(EVALUATION, 0, 0), *at(EVALUATION, 1, steps)]


def first_wrong(
    quantity: str, names: Sequence[str], errors: Array, bound: float, step: int
) -> Iterator[Finding]:
    phase = PHASE_OF[quantity]
    # Unrelated tensors are about 1.4 apart, so past this point only NaN and infinity count.
    judged = quantity.endswith("loss") or bound < MEANINGFUL_TENSOR_BOUND
    wrong = np.flatnonzero(~(errors <= bound) if judged else ~np.isfinite(errors))
    if wrong.size:
        index = wrong[-1 if phase == "backward" else 0]
        before = len(names) - 1 - index if phase == "backward" else index
        context = f"{wrong.size} of {len(names)} {quantity} differ; the {before} before it agree"
        yield Finding(
            step=step,
            phase=phase,
            where=names[index],
            error=float(errors[index]),
            allowed=bound,
            cause=NOT_FINITE if np.isinf(errors[index]) else "",
            context=context if len(names) > 1 else "",
        )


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
    covered: Coverage = {}
    for quantity in (*TRAINING, "eval_logits"):
        phase, names = PHASE_OF[quantity], _names(model, quantity)
        bound = bounds[quantity][-(quantity in EVALUATION)]
        why = "two right runs lie too far apart"
        covered[phase] = count(dict.fromkeys(names, 2 * bound), dtype, check, why)
    return covered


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
        floor = _SMALLEST_UPDATE * _length(expected.parameters[1:])
        updates = (np.diff(x.parameters, axis=0) for x in (found, expected))
        return {
            "loss": _relative(found.losses[:, None, None], expected.losses[:, None, None]),
            "buffers": _relative(found.buffers, expected.buffers),
            "gradients": _relative(found.gradients, expected.gradients),
            "updates": _relative(next(updates), next(updates), floor),
            "eval_loss": _relative(
                found.eval_losses[:, None, None], expected.eval_losses[:, None, None]
            ),
            "eval_logits": _relative(found.logits[:, None], expected.logits[:, None]),
        }


def _relative(found: Array, expected: Array, floor: Any = 0.0) -> Array:
    distance = _length(found - expected)
    error = np.where(distance == 0, 0.0, distance / (_length(expected) + floor))
    return np.where(np.isfinite(error), error, np.where(np.isfinite(distance), 1e30, np.inf))


def _length(sketches: Array) -> Any:
    return np.linalg.norm(sketches, axis=-1)


def envelope(perturbed: list[Trajectory], plain: Trajectory, method: Method) -> Envelope:
    errors = [relative_errors(trajectory, plain) for trajectory in perturbed]
    bounds = {
        quantity: running_bounds([x[quantity] for x in errors], method.noise, method.margin)
        for quantity in QUANTITIES
    }
    return Envelope(method.noise, len(perturbed), method.margin, bounds)
