"""The one judge of operator calls: it counts the right tensors, and explains the wrong ones."""

import math
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any

import numpy as np

from conformance._core.layers import owner
from conformance._core.verdict import Finding
from conformance._spec.call import TensorCheck
from conformance._spec.causes.explain import explain
from conformance._spec.conventions import (
    CONVENTIONS,
)
from conformance._spec.operators import spec_of
from conformance._spec.precision import PRECISIONS

Explain = Callable[[list[TensorCheck]], tuple[TensorCheck, str]]
_MOST_PER_PHASE = 5


class Judge:
    def __init__(self, layer_of: Callable[[str], str] = owner, explain: Explain = explain) -> None:
        self._layer_of = layer_of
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
        self.explain = explain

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
            wrong[0] = replace(
                wrong[0], context=f"{wrong[0].context}; {len(wrong)} of {count} are wrong"
            )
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
        own, layer = self.layers.setdefault(claim.phase, {}), self._layer_of(claim.where)
        own[layer] = max(own.get(layer, 0.0), float(f"{excess:.2g}"))

    def _follows_convention(self, step: int, claim: TensorCheck) -> bool:
        followed = claim.right_under or _operator_convention(claim)
        for convention in followed:
            if convention not in self.conventions:
                self.explained.append(claim)
                cause = explain([claim])[1]
                self.conventions[convention] = _finding(step, claim, cause, claim.what)
        return bool(followed)


def _operator_convention(claim: TensorCheck) -> tuple[str, ...]:
    """One under which it is right. A convention may change the equation, or its tolerance."""
    if not (call := claim.call) or not (spec := spec_of(call.operator)) or not claim.finite:
        return ()
    for name in (x for x in spec.conventions if x in CONVENTIONS):
        variant, exact = call.following(name), PRECISIONS["float64"]
        if claim.excess(expected := variant()) <= 1:
            return (name,)
        more = variant.bound(exact) - call.bound(exact)
        if replace(claim, allowed=claim.allowed + np.maximum(more, 0)).excess(expected) <= 1:
            return (name,)
    return ()


def _finding(step: int, claim: TensorCheck, cause: str, context: str) -> Finding:
    error, allowed = claim.worst_element()
    place: dict[str, Any] = {"step": step, "phase": claim.phase, "where": claim.where}
    return Finding(**place, error=error, allowed=allowed, cause=cause, context=context)
