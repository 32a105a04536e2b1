"""Keeps count of the claims, and turns the wrong ones into findings."""

import math
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any

import numpy as np

from conformance._spec.call import TensorCheck
from conformance._spec.causes.explain import explain
from conformance._spec.conventions import (
    BIASED_RUNNING_VARIANCE,
    COARSE_LOGARITHM,
    FLOAT32_POOL_GRADIENT,
    FLOORED_LOGITS,
    LOGARITHM_ERROR,
)
from conformance._spec.models.network import layer_of
from conformance._spec.reference import operators as ops

_MOST_PER_PHASE = 5
_CONVENTIONS = {
    (ops.BatchNorm, "track"): (BIASED_RUNNING_VARIANCE, "biased_running_variance"),
    (ops.ShardedBatchNorm, "track"): (BIASED_RUNNING_VARIANCE, "biased_running_variance"),
    (ops.GlobalAveragePool, "backward"): (FLOAT32_POOL_GRADIENT, "float32_gradient"),
    (ops.CrossEntropy, "forward"): (FLOORED_LOGITS, "floored_logits"),
    (ops.CrossEntropy, "backward"): (FLOORED_LOGITS, "floored_logits"),
}

Finding = dict[str, Any]


class Judge:
    def __init__(self) -> None:
        self.findings: list[Finding] = []
        self.conventions: dict[str, Finding] = {}
        """Each one that the target follows, with the finding that it is unless it is listed."""
        self.checked: Counter[str] = Counter()
        self.used = (0.0, "")
        """The largest share of a bound that a right tensor took, and where."""
        self.layers: dict[str, dict[str, float]] = {}
        """By phase and layer, the largest share of a bound, of right and wrong tensors alike."""
        self.resolutions: dict[str, dict[str, float]] = {}
        """By phase and right tensor, the least relative error that it would have failed with."""
        self.explained: list[TensorCheck] = []
        self.explain: Callable[[list[TensorCheck]], tuple[TensorCheck, str]] = explain

    def enter(self, step: int, claims: Iterable[TensorCheck | list[TensorCheck]]) -> bool:
        """Return False if a wrong shape or a NaN makes what follows meaningless."""
        wrong: list[Finding] = []
        count, usable = 0, True
        for entry in claims:
            count += 1
            rivals = entry if isinstance(entry, list) else [entry]
            claim = rivals[0]
            self.checked[claim.phase] += 1
            if (excess := claim.excess()) <= 1:
                self.used = max(self.used, (excess, f"{claim.where}, {claim.what}"))
                self._note_share(claim, excess)
                self._note_resolution(claim, excess)
            elif self._follows_convention(step, claim):
                self._note_resolution(claim, 1.0)
            else:
                self._note_share(claim, excess)
                if wrong:
                    wrong.append(_finding(step, claim, "", claim.what))
                else:
                    claim, cause = self.explain(rivals)
                    self.explained.append(claim)
                    context = f"{claim.what}; {count - 1} before it agree"
                    wrong.append(_finding(step, claim, cause, context if count > 1 else claim.what))
                if claim.found.shape != claim.expected.shape or not np.isfinite(claim.found).all():
                    usable = False
                    break
        if len(wrong) > 1:
            wrong[0]["context"] += f"; {len(wrong)} of {count} are wrong"
        self.findings += wrong[:_MOST_PER_PHASE]
        return usable

    def report(self) -> dict[str, Any]:
        keys = ("findings", "conventions", "checked", "used", "layers", "resolutions")
        return {key: getattr(self, key) for key in keys}

    def _note_resolution(self, claim: TensorCheck, excess: float) -> None:
        own = self.resolutions.setdefault(claim.phase, {})
        name = f"the {claim.what} of {claim.where}" if "input" in claim.what else claim.where
        own[name] = min(own.get(name, math.inf), claim.resolution(excess))

    def _note_share(self, claim: TensorCheck, excess: float) -> None:
        own, layer = self.layers.setdefault(claim.phase, {}), layer_of(claim.where)
        own[layer] = max(own.get(layer, 0.0), float(f"{excess:.2g}"))

    def _follows_convention(self, step: int, claim: TensorCheck) -> bool:
        followed = claim.right_under or _operator_convention(claim) or _coarse_logarithm(claim)
        for convention in followed:
            if convention not in self.conventions:
                self.explained.append(claim)
                cause = explain([claim])[1]
                self.conventions[convention] = _finding(step, claim, cause, claim.what)
        return bool(followed)


def _operator_convention(claim: TensorCheck) -> tuple[str, ...]:
    call = claim.call
    if call is None or (type(call.operator), call.method) not in _CONVENTIONS:
        return ()
    convention, switch = _CONVENTIONS[type(call.operator), call.method]
    switched = replace(call, operator=replace(call.operator, **{switch: True}))
    return (convention,) if claim.excess(switched()) <= 1 else ()


def _coarse_logarithm(claim: TensorCheck) -> tuple[str, ...]:
    """It moves the loss by its own size, and each probability by that share."""
    call = claim.call
    if call is None or not isinstance(call.operator, ops.CrossEntropy):
        return ()
    logits = list(call.arguments.values())[-2]
    moved = 1.0 if call.method == "forward" else np.exp(ops.log_softmax(logits)) / len(logits)
    widened = replace(claim, allowed=claim.allowed + LOGARITHM_ERROR * moved)
    return (COARSE_LOGARITHM,) if widened.excess() <= 1 else ()


def _finding(step: int, claim: TensorCheck, cause: str, context: str) -> Finding:
    error, allowed = claim.worst_element()
    place = {"step": step, "phase": claim.phase, "where": claim.where}
    return place | {"error": error, "allowed": allowed, "cause": cause, "context": context}
