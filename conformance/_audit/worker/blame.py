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
from conformance._core.verdict import Finding
from conformance._judge.judge import Judge
from conformance._spec.call import TensorCheck
from conformance._spec.causes.explain import NO_CAUSE

_RIGHT_ALONE = "alone, the call is right, so the fault lies in what the script did around it"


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
        found = judged(check) or Finding(
            step=0,
            phase="backward",
            where="",
            error=share,
            allowed=1.0,
            context=f"{check.what}, along one direction, as a multiple of its tolerance",
        )
        rerun, text = self._repeated(problem, target, check)
        causes = [x for x in (cause, text, found.cause) if x]
        known = [x for x in causes if not x.startswith(NO_CAUSE)] or causes
        if others := len(checks) - 1:
            found = replace(found, context=f"{found.context}, and {others} more")
        written = call.leaves.get(-1 - target) if not backward else None
        tensor = call.leaves[target] if named else written
        found = replace(found, cause="; ".join(known))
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
                own = 0 * check.found if result is None else problem.part(result, target)
                if replace(check, found=np.asarray(own), finite=False).excess() > 1 or (
                    np.isfinite(own).sum() < np.isfinite(check.found).sum()
                ):
                    return rerun, rerun.cause
                text = problem.observed.circumstance * backward or _RIGHT_ALONE
        return None, text


def judged(check: TensorCheck) -> Finding | None:
    """Elements that may be anything are left out, so that causes are fitted to the others."""
    if check.found.shape == check.expected.shape:
        allowed = np.broadcast_to(check.allowed, check.expected.shape)
        if not (read := np.isfinite(allowed)).all():
            parts = check.found[read], check.expected[read], allowed[read]
            check = TensorCheck(check.phase, check.where, check.what, *parts, finite=False)
    judge = Judge()
    if check.found.size:
        judge.enter(0, [check])
    return next(iter(judge.findings or judge.conventions.values()), None)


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
