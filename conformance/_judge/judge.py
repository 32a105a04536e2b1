"""Judging the calls of one step in turn: it counts the right tensors, and explains the wrong."""

import math
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any

import numpy as np

from conformance._core.contract import owner
from conformance._core.verdict import Finding
from conformance._judge.opinion import Tabled
from conformance._judge.rounding import resolution_of
from conformance._judge.ruling import Outcome, Ruling, describe_instability, rule_within
from conformance._spec.call import TensorCheck
from conformance._spec.causes.explain import find_cause
from conformance._spec.causes.fit import Cause, Kind
from conformance._spec.conventions import CONVENTIONS
from conformance._spec.operators import spec_of
from conformance._spec.precision import PRECISIONS

Explain = Callable[[list[TensorCheck]], tuple[TensorCheck, Cause]]
_MOST_PER_PHASE = 5


class Judge:
    def __init__(
        self,
        dtype: str = "float32",
        layer_of: Callable[[str], str] = owner,
        explain: Explain = find_cause,
    ) -> None:
        self._dtype, self._layer_of, self.explain = dtype, layer_of, explain
        self.findings: list[Finding] = []
        self.conventions: dict[str, Finding] = {}
        """Each one that the target follows, with the finding that it is unless it is listed."""
        self.checked: Counter[str] = Counter()
        self.used = (0.0, "")
        """The largest share of a bound that a right tensor took, and where."""
        self.layers: dict[str, dict[str, float]] = {}
        """By phase and layer, the largest share of a bound, of right and wrong tensors alike."""
        self.resolutions: dict[str, dict[str, float]] = {}
        """By phase and tensor that did not fail, its `Ruling.resolution`."""
        self.explained: list[tuple[TensorCheck, Cause]] = []
        self._imprecise: set[tuple[str, str]] = set()
        """The tensors whose error was above the limit at some step."""

    def enter(self, step: int, checks: Iterable[TensorCheck | list[TensorCheck]]) -> bool:
        """Return False if a wrong shape or a NaN makes what follows meaningless."""
        wrong: list[Finding] = []
        count, usable = 0, True
        for entry in checks:
            count += 1
            check, *rivals = entry if isinstance(entry, list) else [entry]
            self.checked[check.phase] += 1
            ruling = rule_within(check, self._dtype, "its bound", Tabled(check, self._dtype))
            if not ruling.outcome.fails:
                self.used = max(self.used, (ruling.share, f"{check.where}, {check.what}"))
                self._note_share(check, ruling.share)
                self._note_resolution(check, ruling.resolution, ruling.outcome.passes)
                continue
            if ruling.outcome is Outcome.WRONG and self._follows_convention(step, check):
                self._note_resolution(check, resolution_of(check, self._dtype), True)
                continue
            self._note_share(check := ruling.check, ruling.share)
            if wrong:
                wrong.append(finding_of(step, check, "", check.what))
            else:
                check, cause = self._explained(ruling, rivals)
                context = f"{check.what}; {count - 1} before it agree" if count > 1 else check.what
                wrong.append(finding_of(step, check, cause.text, context))
            if check.found.shape != check.expected.shape or not np.isfinite(check.found).all():
                usable = False
                break
        if len(wrong) > 1:
            wrong[0] = replace(
                wrong[0], context=f"{wrong[0].context}; {len(wrong)} of {count} are wrong"
            )
        self.findings += wrong[:_MOST_PER_PHASE]
        return usable

    def _explained(self, ruling: Ruling, rivals: list[TensorCheck]) -> tuple[TensorCheck, Cause]:
        check, cause = self.explain([ruling.check, *rivals])
        if cause.kind is Kind.UNKNOWN and (text := describe_instability(ruling, self._dtype)):
            cause = Cause(Kind.FAULT, text)
        self.explained.append((check, cause))
        return check, cause

    def report(self) -> dict[str, Any]:
        keys = ("findings", "conventions", "checked", "used", "layers", "resolutions")
        return {key: getattr(self, key) for key in keys}

    def _note_resolution(self, check: TensorCheck, resolution: float, passes: bool) -> None:
        """A fault in a kernel shows at every step, so the sharpest one counts."""
        own = self.resolutions.setdefault(check.phase, {})
        name = f"the {check.what} of {check.where}" if "input" in check.what else check.where
        if not passes:
            self._imprecise.add((check.phase, name))
        is_imprecise = (check.phase, name) in self._imprecise
        own[name] = math.inf if is_imprecise else min(own.get(name, math.inf), resolution)

    def _note_share(self, check: TensorCheck, excess: float) -> None:
        own, layer = self.layers.setdefault(check.phase, {}), self._layer_of(check.where)
        own[layer] = max(own.get(layer, 0.0), float(f"{excess:.2g}"))

    def _follows_convention(self, step: int, check: TensorCheck) -> bool:
        followed = check.right_under or _operator_convention(check)
        for convention in followed:
            if convention not in self.conventions:
                self.explained.append((check, cause := find_cause([check])[1]))
                self.conventions[convention] = finding_of(step, check, cause.text, check.what)
        return bool(followed)


def _operator_convention(check: TensorCheck) -> tuple[str, ...]:
    """One under which it is right. A convention may change the equation, or its tolerance."""
    if not (call := check.call) or not (spec := spec_of(call.operator)) or not check.finite:
        return ()
    for name in (x for x in spec.conventions if x in CONVENTIONS):
        variant, exact = call.following(name), PRECISIONS["float64"]
        if check.excess(expected := variant()) <= 1:
            return (name,)
        more = variant.bound(exact) - call.bound(exact)
        if replace(check, allowed=check.allowed + np.maximum(more, 0)).excess(expected) <= 1:
            return (name,)
    return ()


def finding_of(step: int, check: TensorCheck, cause: str, context: str) -> Finding:
    error, allowed = check.worst_element()
    place: dict[str, Any] = {"step": step, "phase": check.phase, "where": check.where}
    return Finding(**place, error=error, allowed=allowed, cause=cause, context=context)
