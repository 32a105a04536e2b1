"""From a wrong tensor to a finding: its place, its cause, and a way to repeat it."""

import math
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np

from conformance._audit.worker.ledger import Ledger
from conformance._audit.worker.problem import Problem
from conformance._core.audit import Rerun
from conformance._core.contract import Array
from conformance._core.verdict import AuditFinding, Finding
from conformance._judge.judge import finding_of
from conformance._spec.call import TensorCheck
from conformance._spec.causes.explain import find_cause
from conformance._spec.causes.fit import Cause, Kind

_RIGHT_ALONE = "repeated alone on the same inputs, the call is right"


class Blame:
    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger

    def wrong(
        self, problem: Problem, checks: Mapping[int, TensorCheck], cause: str = "", share: float = 0
    ) -> None:
        """`share` is that of a tolerance, if the tensor is wrong only as a whole."""
        call, backward = problem.observed, problem.given is not None
        # A wrong gradient spoils those of the layers before it, so the last one is the place.
        named = [i for i in checks if backward and i in call.leaves and call.kind == "graph"]
        target = max(named) if named else min(checks)
        check = checks[target]
        found, fitted = judged(check) if check.excess() > 1 else _as_a_whole(check, share)
        rerun, repeated = self._repeated(problem, target, check)
        confirmed = [x for x in (cause, repeated) if x]
        if fitted.kind is not Kind.UNKNOWN or not confirmed:
            confirmed.append(fitted.text)
        others = f", and {len(checks) - 1} more" if len(checks) > 1 else ""
        written = call.leaves.get(-1 - target) if not backward else None
        tensor = call.leaves[target] if named else written
        cause = "; ".join(filter(None, confirmed))
        found = replace(found, context=found.context + others, cause=cause)
        needs_strides = bool(rerun and rerun.is_about_strides)
        found = AuditFinding(**vars(found), needs_strides=needs_strides)
        if self._ledger.add(found, call.operator, call.site, tensor):
            self._ledger.reproducer = _reproducer(problem, target, check, rerun)

    def _repeated(
        self, problem: Problem, target: int, check: TensorCheck
    ) -> tuple[Rerun | None, str]:
        """The plainest way of running the call by itself that goes wrong too."""
        text, backward = "", problem.given is not None
        for rerun in problem.observed.alone(problem.given, [target] * backward):
            with suppress(Exception):
                result = rerun.results()[0 if backward else target]
                part = (
                    np.zeros(check.found.shape) if result is None else problem.part(result, target)
                )
                if _is_wrong(check, np.asarray(part)):
                    return rerun, rerun.cause
                text = (backward and problem.observed.circumstance) or _RIGHT_ALONE
        return None, text


def _is_wrong(check: TensorCheck, result: Array) -> bool:
    """A NaN is wrong here even where `check` leaves it to the search for the first one."""
    spoilt = ~np.isfinite(result) & np.isfinite(check.expected)
    return bool(spoilt.any() or replace(check, found=result, finite=False).excess() > 1)


def judged(check: TensorCheck) -> tuple[Finding, Cause]:
    """Of a wrong tensor. Causes are fitted only to the elements that may not be anything."""
    if check.found.shape == check.expected.shape:
        allowed = np.broadcast_to(check.allowed, check.expected.shape)
        if not (read := np.isfinite(allowed)).all():
            parts = check.found[read], check.expected[read], allowed[read]
            check = TensorCheck(check.phase, check.where, check.what, *parts, finite=False)
    cause = find_cause([check])[1]
    return finding_of(0, check, cause.text, check.what), cause


def _as_a_whole(check: TensorCheck, share: float) -> tuple[Finding, Cause]:
    context = f"{check.what}, along one direction, as a multiple of its tolerance"
    found = Finding(step=0, phase="backward", where="", error=share, allowed=1.0, context=context)
    return found, Cause(Kind.UNKNOWN, "")


def _reproducer(
    problem: Problem, target: int, check: TensorCheck, rerun: Rerun | None
) -> dict[str, Any] | None:
    if not rerun or not rerun.reproducer:
        return None
    backward = problem.given is not None
    value, allowed = check.expected, np.broadcast_to(check.allowed, check.expected.shape)
    if problem.cuts:
        shape = np.shape(rerun.results()[0 if backward else target])
        places = problem.part(np.arange(math.prod(shape)).reshape(shape), target)
        value, allowed = np.zeros(shape), np.full(shape, np.inf)
        value.flat[places], allowed.flat[places] = check.expected, check.allowed
    name = f"d{target}" if backward else f"y{target}"
    return rerun.reproducer() | {"expected": {name: [value, np.array(allowed)]}}
