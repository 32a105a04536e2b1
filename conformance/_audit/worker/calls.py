"""Judging one call of the script's: its outputs, or the gradients that its backward gave."""

import math
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np

from conformance._audit.worker import tolerance
from conformance._audit.worker.blame import Blame
from conformance._audit.worker.derivative import Differences, reachable_direction
from conformance._audit.worker.ledger import Ledger
from conformance._audit.worker.problem import Problem, exact, problems
from conformance._core.audit import Observed, Tensors
from conformance._core.axes import MIXED
from conformance._core.coverage import sharp_error
from conformance._spec.call import TensorCheck
from conformance._spec.precision import PRECISIONS

SAMPLED = "large results judged on a seeded sample"
_NOT_THE_DERIVATIVE = "backward is not the derivative of forward"
_NOISY = "is within its tolerance, but that is too wide to tell"
_MOST_FOR_DIFFERENCES = 2**22


class _Blunt(Exception):
    """With "loose" or "unjudged", and why."""


class CallJudge:
    def __init__(self, ledger: Ledger, blame: Blame) -> None:
        self._ledger, self._blame, self._random = ledger, blame, np.random.default_rng(0)
        self._proved: set[Any] = set()
        """Operators, with their shapes, whose float64 gradient has met finite differences."""

    def judge(
        self, phase: str, call: Observed, outputs: Tensors, found: Mapping[int, Any] | None = None
    ) -> None:
        """With `found`, which has gradients by input, `outputs` are the outputs' gradients."""
        own = {i: x for i, x in enumerate(outputs) if x is not None} if found is None else found
        own = {i: x for i, x in own.items() if np.size(x) or x is None}
        self._ledger.dtypes.add(call.dtype)
        try:
            for problem in problems(call, outputs, list(own), found is not None, self._random):
                self._ledger.evidence[SAMPLED] += bool(problem.cuts)
                if not self._judge(phase, problem, own):
                    return
        except _Blunt as reason:
            self._ledger.blunt(phase, reason.args[0], call.operator, reason.args[1], call.site)
        else:
            self._ledger.passed(phase)

    def _judge(self, phase: str, problem: Problem, results: Mapping[int, Any]) -> bool:
        call, backward = problem.observed, problem.given is not None
        found = {
            i: np.zeros(problem.inputs[i].shape) if x is None else problem.part(np.asarray(x), i)
            for i in problem.targets
            for x in [results[i]]
        }
        try:
            expected = problem.expected()
        except Exception as error:
            if backward and call.kind != "graph":
                return all(
                    self._by_differences(phase, problem, i, x, None) for i, x in found.items()
                )
            reason = f"{type(error).__name__}: {str(error).strip()}".splitlines()[0][:120]
            raise _Blunt("unjudged", f"cannot run in float64 ({reason})") from None
        checks = {i: _check(phase, problem, i, x, expected[i]) for i, x in found.items()}
        rough = {i: x for i, x in checks.items() if x.excess() > 1}
        checks |= (held := self._widened(problem, rough))
        wrong = {i: x for i, x in held.items() if x.excess() > 1}
        summed = call.dtype in MIXED and all(_is_running_sum(problem, i) for i in wrong)
        if wrong and summed and (call.equation or not backward):
            self._blame.wrong(problem, wrong, f"its kernel keeps one running sum in {call.dtype}")
            return False
        if wrong and backward and call.kind != "graph":
            return all(
                self._by_differences(phase, problem, i, x.found, x) for i, x in wrong.items()
            )
        if wrong:
            self._blame.wrong(problem, wrong)
            return False
        largest = max(tolerance.typical(x) for x in expected.values()) if held else 0.0
        if call.kind != "operator" and any(
            _is_loose(x, call.dtype, largest) and not (backward and _is_as_eager(call, i, x))
            for i, x in held.items()
        ):
            raise _Blunt("loose", _NOISY)
        return not backward or self._prove_formula(phase, problem, checks)

    def _widened(self, problem: Problem, rough: dict[int, TensorCheck]) -> dict[int, TensorCheck]:
        """With the tolerances that they are really held to."""
        call, held = problem.observed, dict(rough)
        rough = {i: x for i, x in rough.items() if x.found.shape == x.expected.shape}
        for i, check in rough.items():
            if check.call:
                held[i] = _wider(check, tolerance.tabled(problem, i, check.call))
            elif call.bound:
                held[i] = _wider(check, call.bound(problem.inputs, problem.gradients, i))
        open_ = {i: held[i] for i, x in rough.items() if not x.call or call.dtype in MIXED}
        if any(x.excess() > 1 for x in open_.values()):
            with suppress(Exception):  # The table may have what the framework lacks in float64.
                for allowed in tolerance.measured(
                    problem, {i: x.expected for i, x in open_.items()}
                ):
                    held |= {i: _wider(x, allowed[i]) for i, x in open_.items()}
                    if all(held[i].excess() <= 1 for i in open_):
                        break
        for i in (i for i in rough if held[i].excess() > 1 and _is_running_sum(problem, i)):
            held[i] = self._as_running_sum(problem, held[i])
        return held

    def _as_running_sum(self, problem: Problem, check: TensorCheck) -> TensorCheck:
        """Each term is rounded with the total so far. In 16 bits, that can lose most of a sum."""
        call, count = problem.observed, tolerance.terms(problem, check.expected)
        size = np.abs(check.expected) + tolerance.typical(check.expected)
        allowed = check.allowed + min(count * tolerance.unit_of(call.dtype) / 2, 1) * size
        if call.dtype in MIXED:
            if _is_lost(check, call.dtype):
                return check
            allowed = allowed + check.allowed * math.sqrt(count) / 2
        if (check := _wider(check, allowed)).excess() <= 1 and _is_loose(check, call.dtype, 0.0):
            self._ledger.notices[_drifting(call, check)] = None
        return check

    def _prove_formula(self, phase: str, problem: Problem, checks: dict[int, TensorCheck]) -> bool:
        """The framework's float64 gradient may share a mistake with the one that was judged."""
        call = problem.observed
        for i, check in checks.items():
            key = call.operator, call.variant, i, *(x.shape for x in call.inputs)
            small = all(x.size <= _MOST_FOR_DIFFERENCES for x in problem.inputs)
            if call.kind != "graph" and not check.call and key not in self._proved and small:
                differences = Differences(call.run, "float64", problem.inputs, _dy(problem), i)
                allowed = 1e-7 * np.abs(check.expected)
                share = math.nan
                with suppress(Exception):
                    share = differences.share(check.expected, allowed, [self._signs(check)])[0]
                if not share > 1:
                    self._proved.add(key)
                elif not self._by_differences(phase, problem, i, check.found, None, check.allowed):
                    return False
        return True

    def _by_differences(
        self,
        phase: str,
        problem: Problem,
        target: int,
        found: Any,
        wrong: TensorCheck | None,
        allowed: Any = None,
    ) -> bool:
        """The last word on a gradient: ties and users' kernels can make it differ from `wrong`'s
        expectation, and still be right."""
        call, dx = problem.observed, exact(found)
        if wrong and (wrong.found.shape != wrong.expected.shape or call.equation):
            self._blame.wrong(problem, {target: wrong})
            return False
        allowed = tolerance.quick(dx, call.dtype) if allowed is None else allowed
        directions = [self._random.choice([-1.0, 1.0], dx.shape)]
        if wrong:
            off = np.abs(gap := dx - wrong.expected) > wrong.allowed
            directions.append(np.where(off, np.sign(gap), 0))
        share = math.nan
        for differences in _ways(problem, target):
            with suppress(Exception):
                share, resolution = differences.share(dx, allowed, directions)
                if share <= 1 and (
                    resolution <= sharp_error(call.dtype) or call.kind == "operator"
                ):
                    return True
                if share > 1:
                    break
        else:
            if wrong and call.kind == "operator":
                self._blame.wrong(problem, {target: wrong})
                return False
            # A step across one of its jumps tells nothing.
            if not (dx.any() and math.isfinite(share) and _is_flat(differences)):
                raise _Blunt("loose", "has a gradient that finite differences cannot confirm")
        if reason := self._harmless(problem, differences, dx, allowed):
            at = f" at {call.site.source}" if call.site.source else ""
            self._ledger.notices[f"{call.operator}{at}: {_NOT_THE_DERIVATIVE}, {reason}"] = None
            return True
        if wrong and differences.share(wrong.expected, allowed, directions)[0] <= 1:
            self._blame.wrong(
                problem, {target: wrong}, _NOT_THE_DERIVATIVE * (call.kind != "operator")
            )
        else:
            expected, error = differences.elements(dx, self._random)
            check = _check(phase, problem, target, found, expected)
            check = replace(check, allowed=np.where(np.isnan(expected), np.inf, allowed + error))
            self._blame.wrong(problem, {target: check}, _NOT_THE_DERIVATIVE, share)
        return False

    def _harmless(self, problem: Problem, differences: Differences, dx: Any, allowed: Any) -> str:
        call, target = problem.observed, differences.target
        aligned = np.sign(dx) * next(differences.sizes())
        slope, error = differences.along(aligned)
        if dx.any() and _is_flat(differences):
            return "which is flat there: it is taken for a straight-through estimator"
        if slope < -error and call.kind == "function" and _is_identity(differences):
            return "but its opposite: it is taken for a gradient reversal"
        if problem.cuts:
            return ""
        for _ in range(3):
            direction, unit = reachable_direction(call, target, self._random)
            slope, error = differences.along(direction)
            rounding = allowed + 4 * unit * np.abs(dx)
            error += 2 * float(np.linalg.norm(rounding * direction))
            if not unit or not abs(float(np.sum(dx * direction)) - slope) <= error:
                return ""
        return "but the calls before it cancel the error, so that it reaches no parameter"

    def _signs(self, check: TensorCheck) -> Any:
        return self._random.choice([-1.0, 1.0], check.expected.shape)


def _dy(problem: Problem) -> Tensors:
    assert problem.gradients is not None
    return problem.gradients


def _ways(problem: Problem, target: int) -> Iterator[Differences]:
    for forward, dtype in problem.observed.probes or [(problem.observed.run, "float64")]:
        yield Differences(forward, dtype, problem.inputs, _dy(problem), target)


def _is_flat(differences: Differences) -> bool:
    """Most outputs stay exactly as they are when the input moves a little."""
    x = differences.inputs[differences.target]
    before, after = (differences._at(x * factor) for factor in (1, 1 + 2.0**-12))
    read = [i for i, dy in enumerate(differences.gradients) if dy is not None]
    return all(np.mean(before[i] == after[i]) > 0.9 for i in read) and bool(x.any())


def _is_identity(differences: Differences) -> bool:
    x = differences.inputs[differences.target]
    return np.array_equal(differences._at(x)[0], x)


def _check(phase: str, problem: Problem, target: int, found: Any, expected: Any) -> TensorCheck:
    """Overflows are left to the search for the first NaN, which knows whether they matter."""
    call, names = problem.observed, problem.observed.names
    allowed = tolerance.quick(expected, call.dtype)
    if found.shape == expected.shape:
        free = ~(np.abs(expected) < PRECISIONS[call.dtype].largest)
        if problem.given is not None or call.kind != "operator" or _is_extreme(problem, found):
            free |= ~np.isfinite(found)
        allowed = np.where(free, np.inf, allowed) if free.any() else allowed
    what = f"gradient of {names[target]}" if problem.given is not None else "output"
    what += f" {target}" * (problem.given is None and target > 0)
    what = "new value" if problem.given is None and -1 - target in call.leaves else what
    own = found if found.dtype.kind == "f" else found.astype(np.float64)
    return TensorCheck(phase, "", what, own, expected, allowed, problem.call(target), finite=False)


def _is_extreme(problem: Problem, found: Any) -> bool:
    if np.isfinite(found).all():
        return False
    limit = math.sqrt(PRECISIONS[problem.observed.dtype].largest)
    return not all((np.abs(x) < limit).all() for x in problem.inputs)


def _wider(check: TensorCheck, allowed: Any) -> TensorCheck:
    return replace(check, allowed=np.maximum(check.allowed, allowed))


def _scale_error(check: TensorCheck) -> float:
    read = np.isfinite(check.expected) & np.isfinite(check.found)
    expected = check.expected[read]
    return abs(float((check.found[read] - expected) @ expected) / (expected @ expected or 1))


def _is_loose(check: TensorCheck, dtype: str, largest: float) -> bool:
    """It is off by what a sharp check would fail, and is not merely noise around zero."""
    negligible = tolerance.typical(check.expected) < 10 * sharp_error(dtype) ** 1.5 * largest
    return _scale_error(check) > sharp_error(dtype) / 2 and not negligible


def _is_as_eager(call: Observed, target: int, check: TensorCheck) -> bool:
    """One ReLU that rounding flips moves all gradients before it from float64's, in both modes."""
    if not call.eager or (eager := call.eager[target]) is None:
        return False
    return bool((np.abs(check.found - eager) <= tolerance.quick(eager, call.dtype)).all())


def _drifting(call: Observed, check: TensorCheck) -> str:
    return (
        f"{call.operator} at {call.site.source} is off by {_scale_error(check):.0e}: its kernel "
        f"keeps one running sum in {call.dtype}, which can lose that much"
    )


def _is_running_sum(problem: Problem, target: int) -> bool:
    own, backward = problem.observed.running_sum, problem.given is not None
    return own if isinstance(own, bool) else backward and problem.observed.names[target] in own


def _is_lost(check: TensorCheck, dtype: str) -> bool:
    """It is off by what must fail, and is not merely what is left of terms that cancel."""
    read = np.isfinite(check.allowed) & np.isfinite(check.expected)
    parts = check.found - check.expected, check.expected, check.allowed
    error, size, noise = (np.linalg.norm(x[read]) for x in parts)
    return bool(error > sharp_error(dtype) * size and size > noise)
