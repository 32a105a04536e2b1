"""Judging a user's optimizer and schedule by the trusted ones, on the same tensors."""

import math
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from conformance._core.arrays import best_factor
from conformance._core.contract import Array
from conformance._core.text import some
from conformance._core.verdict import Finding, Verdict
from conformance._judge.rounding import rms
from conformance._judge.ruling import rule_within
from conformance._judge.tally import Tally
from conformance._port.checks.causes import PAIRS, setting_difference
from conformance._port.checks.tensors import CANCELS
from conformance._port.files.golden import TrustedUpdates, Updates
from conformance._port.files.survey import ModuleInfo
from conformance._port.worker.optimizer import KINDS, UNCLIPPED, WEIGHT_ONLY, probed
from conformance._spec.call import TensorCheck
from conformance._spec.causes.explain import NO_CAUSE
from conformance._spec.causes.fit import number
from conformance._spec.precision import PRECISIONS

_SCALARS = 2.5e-4
"""A framework may work out 1 - beta^t in float32, which moves Adam's step by 3e-5 at 0.999."""
_RATES = 1e-4
_ROUNDINGS = 4
_SETTINGS = ("beta1", "beta2", "eps", "momentum", "dampening", "nesterov", "amsgrad", "maximize")
SCHEDULE = "the learning-rate schedule"


def horizon(rates: Array) -> int:
    """How many steps a schedule is meant for: until it stays, reaches zero or rises again."""
    lengths = [1]
    for own in (x for x in rates.T if np.isfinite(x).all()):
        changes = np.sign(np.diff(own))
        fallen = np.maximum.accumulate(changes < 0)
        ends = np.flatnonzero(fallen & ((changes > 0) | (own[1:] <= 0)))
        moves = np.flatnonzero(changes[: ends[0] if ends.size else None])
        lengths.append(int(moves[-1]) + 2 if moves.size else 1)
    return max(lengths)


def judge_updates(
    verdict: Verdict, tally: Tally, found: Updates, trusted: TrustedUpdates, steps: int
) -> list[Finding]:
    """`found` has the trusted names as keys, and `found.names` the port's. `steps` are trained."""
    findings = list(_of_schedule(verdict, found, trusted, steps))
    causes: dict[str, list[tuple[str, TensorCheck]]] = {}
    for name, own in found.names.items():
        moves, right = found.moves[name], trusted.moves[name]
        settings = [ModuleInfo("", x.settings[name]) for x in (found, trusted)]
        rates = [x.settings.get("lr") for x in settings]
        # What the schedule explains is no second fault.
        ratio = 1.0
        if findings and isinstance(rates[0], float) and isinstance(rates[1], float):
            ratio, moves = (rates[1] / rates[0], moves) if rates[0] else (1.0, right)
        weights = probed(right.shape[1], 0)[0]
        kinds = np.arange(len(weights)) % len(KINDS)
        allowed = _SCALARS * np.abs(right) + trusted.noise[name][:, kinds]
        allowed += ratio * _ROUNDINGS * PRECISIONS[verdict.dtype].unit * np.abs(weights)
        # A weight that must not move is measured against its own size.
        given, size = (ratio * moves, right, allowed + 1e-37), 0.0 if right.any() else rms(weights)
        check = TensorCheck("update", own, "update", *given, terms=size)
        ruling = rule_within(check, verdict.dtype, CANCELS)
        verdict.layers.setdefault("update", {})[own] = float(f"{ruling.share:.2g}")
        tally.judged("update", 0.0 if ruling.outcome.fails else ruling.resolution, CANCELS, own)
        if ruling.outcome.fails:
            for cause in _causes(check, weights, *settings):
                causes.setdefault(cause, []).append((own, check))
    for cause, [(where, check), *others] in causes.items():
        context = f"{len(others) + 1} of {len(found.names)} weights"
        context += f": also {some([name for name, _ in others], 3)}" * bool(others)
        error, bound = check.worst_element()
        findings.append(
            Finding(
                step=0,
                phase="update",
                where=where,
                error=error,
                allowed=bound,
                cause=cause,
                context=context,
            )
        )
    return findings


def _of_schedule(
    verdict: Verdict, found: Updates, trusted: TrustedUpdates, steps: int
) -> Iterator[Finding]:
    """By its shape. A constant factor is put down to the weights that have it."""
    meant = min(max(steps, horizon(trusted.rates)), len(trusted.rates))
    for own, right in zip(found.rates.T, trusted.rates.T, strict=True):
        own = np.append(own, np.zeros(len(right) - len(own)))
        if not (np.isfinite(own).all() and np.isfinite(right).all() and own.any()):
            continue
        if not _parting(own, right).size:
            continue
        first = np.flatnonzero((own != 0) & (right != 0))[:1]
        factor = float(own[first[0]] / right[first[0]]) if first.size else 1.0
        wrong = _parting(own, factor * right)
        if wrong.size and wrong[0] >= meant:
            verdict.notices.append(
                f"the learning rates part at step {wrong[0]}, after the trusted schedule has "
                "ended; if you train for longer, say so with --steps"
            )
        elif wrong.size:
            step = int(_parting(own, right)[0])
            rates = f"{number(own[step])}; {PAIRS} {number(right[step])}"
            shift = _shift(own[:meant], right[: meant + 1])
            yield Finding(
                step=step,
                phase="update",
                where=SCHEDULE,
                error=float(abs(own[step] - right[step]) / (np.abs(right).max() or 1)),
                allowed=_RATES,
                cause=f"{shift}at step {step} the rate is {rates}",
            )
            return


def _parting(own: Array, right: Array) -> Array:
    allowed = _RATES * np.abs(right) + _RATES / 100 * np.abs(right).max(initial=0)
    return np.flatnonzero(np.abs(own - right) > allowed)


def _shift(own: Array, right: Array) -> str:
    if not np.ptp(own):
        return "the schedule stands still, as when its scheduler is not returned: "
    for text, a, b in (("late", own[1:], right), ("early", own, right[1:])):
        if (length := min(len(a), len(b))) > 1 and not _parting(a[:length], b[:length]).size:
            return f"the schedule is one step {text}: "
    return ""


def _causes(
    check: TensorCheck, weights: Array, mine: ModuleInfo, theirs: ModuleInfo
) -> Iterator[str]:
    """Elements without a weight show the step, and those without a gradient show the decay."""
    if not (check.found.any() and check.expected.any()):
        own = "it is" if check.expected.any() else "its pair is"
        yield f"{own} not updated, as if the optimizer had not been given it"
        return

    def of(elements: Array, steps: slice = slice(None)) -> TensorCheck:
        parts = {k: vars(check)[k][steps, elements] for k in ("found", "expected", "allowed")}
        return replace(check, **parts)

    def agrees(part: TensorCheck, factor: float = 1.0) -> bool:
        return not part.found.size or replace(part, found=part.found / factor).excess() <= 1

    moving, decaying = weights == 0, np.arange(len(weights)) % len(KINDS) == WEIGHT_ONLY
    moving = moving if moving.any() else ~decaying
    small, causes, factor = of(moving, slice(UNCLIPPED)), [], 1.0
    if not agrees(of(moving)):
        causes = list(filter(None, (setting_difference(mine, theirs, x) for x in _SETTINGS)))
        ratio = best_factor(small.found, small.expected)
        if not agrees(small) and ratio and agrees(small, ratio):
            factor = ratio
            causes.append(f"its learning rate is {number(ratio, 4)} times its pair's")
        if not causes and agrees(small):
            causes.append("it differs only on large gradients: look at the clipping")
    if not agrees(of(decaying), factor):
        # These settings scale the first step's decay too.
        scaled = any(setting_difference(mine, theirs, x) for x in ("nesterov", "dampening"))
        causes += _of_decay(of(decaying, slice(1)), weights[decaying], factor, scaled)
    yield from causes or [f"{NO_CAUSE}: the two optimizers follow different rules"]


def _of_decay(check: TensorCheck, weights: Array, factor: float, scaled: bool) -> list[str]:
    """From the first step."""
    if not (check.found.any() and check.expected.any()):
        own = "it has weight decay, and its pair has none"
        own = "it has no weight decay, and its pair has" if check.expected.any() else own
        return [f"{own}: the decay is on the wrong group, or on one side only"]
    shares = [x[0] / weights for x in (check.found, check.expected)]
    even = [np.ptp(x) < 0.2 * np.abs(x).max() for x in shares]
    if even[0] != even[1]:
        ways = ("decoupled, as in AdamW", "added to the gradient, as in Adam")
        return ["its weight decay is {}; its pair's is {}".format(*ways[:: 1 if even[0] else -1])]
    ratio = best_factor(check.found, check.expected) / factor
    alike = math.isclose(ratio, 1, rel_tol=0.01) or scaled
    return [] if alike else [f"its weight decay is {number(ratio, 2)} times its pair's"]
