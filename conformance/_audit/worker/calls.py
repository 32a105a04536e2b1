"""Judging one call of the script's: its outputs, or the gradients that its backward gave."""

import math
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np

from conformance._audit.worker.blame import Blame
from conformance._audit.worker.evidence import CallEvidence, Simulation
from conformance._audit.worker.ledger import Ledger
from conformance._audit.worker.pieces import problems, samples
from conformance._audit.worker.problem import Problem, exact
from conformance._audit.worker.screen import Screen
from conformance._core.audit import Observed, Overwrite, Tensors
from conformance._core.contract import Array
from conformance._core.coverage import sharp_error
from conformance._core.resident import Device, device_of
from conformance._judge.derivative import Differences, Trial
from conformance._judge.idioms import Idiom, idiom_of
from conformance._judge.rounding import finest_resolution, is_plainly_right, quick, unit_of
from conformance._judge.ruling import Outcome, Ruling, describe_instability, rule
from conformance._spec.call import TensorCheck
from conformance._spec.operators import equations_of
from conformance._spec.precision import PRECISIONS

_CANCELLING = "results whose terms cancel, measured against those"
_NOT_THE_DERIVATIVE = "backward is not the derivative of forward"
_UNCONFIRMED = "has a gradient that finite differences cannot confirm"
_PROVED_AT_EACH_SHAPE_UP_TO = 2**20
"""A larger call's formula counts as proved once any call with the same options has proved it."""


class _Blunt(Exception):
    """With "loose" or "unjudged", and why."""


class _Wrong(Exception):
    """The finding has been made."""


class CallJudge:
    def __init__(self, ledger: Ledger, blame: Blame) -> None:
        self._ledger, self._blame, self._random = ledger, blame, np.random.default_rng(0)
        self._proved: set[Any] = set()
        """The formulas whose float64 gradient has met finite differences, with their shapes."""
        self._sampled: set[Any] = set()
        """The kinds of large call of which a piece has been judged on the host."""

    def judge(
        self,
        phase: str,
        call: Observed,
        outputs: Tensors,
        found: Mapping[int, Any] | None = None,
        overwrite: Overwrite | None = None,
    ) -> None:
        """With `found`, which has gradients by input, `outputs` are the outputs' gradients."""
        results = {i: x for i, x in enumerate(outputs) if x is not None} if found is None else found
        results = {i: x for i, x in results.items() if np.size(x) or x is None}
        self._ledger.work[call.dtype] += sum(np.size(x) for x in (*call.inputs, *outputs))
        for name, (error, allowed) in call.departures.items() if found is None else ():
            self._ledger.departure(name, call, error, allowed)
        corrected, resolutions = dict[int, Array](), list[float]()
        try:
            pieces = self._for_the_host(call, outputs, results, found is not None, resolutions)
            for problem in pieces:
                resolutions.append(self._judge(phase, problem, results, corrected))
        except _Blunt as reason:
            self._ledger.blunt(phase, reason.args[0], call.operator, reason.args[1], call.site)
            return
        except _Wrong:
            return
        if not corrected:
            self._ledger.passed(phase, max(resolutions, default=0.0), call.dtype)
            return
        off = f"over {_limit(call.dtype)} off"
        why = f"is ill-conditioned: rounding in {call.dtype} alone puts it {off}"
        self._ledger.add_ill_conditioned(phase, call, why, bool(overwrite))
        if overwrite:
            for i, values in corrected.items():
                overwrite(i, values)

    def _for_the_host(
        self,
        call: Observed,
        outputs: Tensors,
        results: Mapping[int, Any],
        backward: bool,
        resolutions: list[float],
    ) -> Iterator[Problem]:
        """The pieces that did not pass on their device. The others' `resolutions` are added.

        There, the framework's float64 is the reference. So one small piece of each kind of call
        also meets the operator table, or finite differences.
        """
        arguments = call, outputs, list(results), backward
        device = device_of(*call.inputs, *outputs, *results.values())
        if not device or not call.run_nearby:
            yield from problems(*arguments)
            return
        for problem in problems(*arguments, device.piece):
            passed = _screened(problem, device, results)
            resolutions += passed.values()
            if left := [i for i in problem.targets if i not in passed]:
                yield replace(problem, targets=left)
        shapes = tuple(x.shape for x in call.inputs)
        kind = call.operator, call.variant, call.dtype, shapes, backward, tuple(results)
        has_more_to_meet = call.kind != "graph" and (backward or call.equation)
        if (
            has_more_to_meet
            and not (call.meaning or call.is_independent)
            and kind not in self._sampled
        ):
            yield from samples(*arguments)
            self._sampled.add(kind)

    def _judge(
        self, phase: str, problem: Problem, results: Mapping[int, Any], corrected: dict[int, Array]
    ) -> float:
        """Returns the resolution of the results that passed.

        An ill-conditioned one is entered in `corrected`, with float64's values for this piece.
        """
        call = problem.observed
        has_slopes = problem.given is not None and call.kind != "graph"
        found = {
            i: np.zeros(problem.inputs[i].shape) if x is None else np.asarray(problem.part(x, i))
            for i in problem.targets
            for x in [results[i]]
        }
        try:
            expected = problem.expected()
        except Exception as error:
            if has_slopes:
                slopes = (self._by_differences(phase, problem, i, x) for i, x in found.items())
                return max(slopes, default=0.0)
            reason = f"{type(error).__name__}: {str(error).strip()}".splitlines()[0][:120]
            raise _Blunt("unjudged", f"cannot run in float64 ({reason})") from None
        rulings = _rulings(phase, problem, found, expected)
        resolutions = [finest_resolution(problem.dtype)] if len(rulings) < len(found) else [0.0]
        wrong = {i: x for i, x in rulings.items() if x.outcome.fails}
        # At a tie, an operator that selects may share its gradient out in another way.
        is_final = call.equation and not equations_of(call.equation[0]).selects
        if wrong and has_slopes and call.meaning:
            is_final = not all(_is_at_a_kink(problem, i, x.check) for i, x in wrong.items())
        if wrong and (not has_slopes or is_final):
            self._blame.wrong(problem, {i: x.check for i, x in wrong.items()}, _why(problem, wrong))
            raise _Wrong
        for i, ruling in wrong.items():
            resolutions.append(self._by_differences(phase, problem, i, found[i], ruling))
        for i, ruling in rulings.items():
            self._ledger.evidence[_CANCELLING] += ruling.outcome is Outcome.CANCELS
            if ruling.outcome.passes:
                resolutions.append(ruling.resolution)
            elif i in wrong or _is_as_eager(problem, i, ruling.check):
                continue
            elif ruling.outcome is Outcome.ILL_CONDITIONED and results[i] is not None:
                whole = corrected[i] = (
                    corrected[i] if i in corrected else np.array(results[i], float)
                )
                np.copyto(problem.part(whole, i), expected[i], where=np.isfinite(expected[i]))
            else:
                off = f"is over {_limit(problem.dtype)} off"
                raise _Blunt("loose", f"{off}, and could not be repeated with simulated rounding")
        for i in found.keys() - wrong.keys() if has_slopes and not call.meaning else ():
            self._prove_formula(phase, problem, i, found[i], expected[i])
        return max(resolutions)

    def _prove_formula(
        self, phase: str, problem: Problem, target: int, found: Array, expected: Array
    ) -> None:
        """The framework's float64 gradient may share a mistake with the one that was judged."""
        call, shapes = problem.observed, tuple(x.shape for x in problem.inputs)
        formula = call.operator, call.variant, target
        is_large = any(x.size > _PROVED_AT_EACH_SHAPE_UP_TO for x in problem.inputs)
        if (formula, None if is_large else shapes) in self._proved or problem.call(target):
            return
        if call.probes and not expected.any():
            # Its replay may lack a kernel outside the framework, which only the real forward has.
            self._by_differences(phase, problem, target, found)
            return
        differences = Differences(call.run, "float64", problem.inputs, _dy(problem), target)
        trial = differences.trial(expected, 1e-7 * np.abs(expected), [self._signs(expected)])
        if not trial:
            self._ledger.unproved(formula, call.operator, _UNCONFIRMED, call.site)
        elif trial.agrees:
            self._proved |= {(formula, shapes), (formula, None)}
            self._ledger.proved(formula)
        else:
            self._by_differences(phase, problem, target, found)

    def _by_differences(
        self, phase: str, problem: Problem, target: int, found: Any, wrong: Ruling | None = None
    ) -> float:
        """The last word on a gradient: ties and users' kernels can make it differ from `wrong`'s
        expectation, and still be right. Returns its resolution."""
        call, dx = problem.observed, exact(found)
        if wrong and found.shape != wrong.check.expected.shape:
            self._blame.wrong(problem, {target: wrong.check})
            raise _Wrong
        allowed, directions = quick(dx, call.dtype), [self._signs(dx)]
        if wrong:
            gap = dx - wrong.check.expected
            directions.append(np.where(np.abs(gap) > wrong.check.allowed, np.sign(gap), 0))
        refuted: Trial | None = None
        for differences in _ways(problem, target):
            trial = differences.trial(dx, allowed, directions)
            if trial and trial.agrees and trial.resolution <= sharp_error(call.dtype):
                return trial.resolution
            if trial and trial.agrees and wrong and _is_tie_break(problem, target, wrong.check):
                return finest_resolution(call.dtype)
            if trial and not trial.agrees:
                refuted = trial
                break
        if not call.meaning and (idiom := _idiom(problem, target, dx)):
            at = f" at {call.site.source}" if call.site.source else ""
            self._ledger.note(f"{call.operator}{at}: its backward is {idiom.value}")
            return finest_resolution(call.dtype)
        if wrong and call.kind == "operator" and not refuted:
            self._blame.wrong(problem, {target: wrong.check}, _why(problem, {target: wrong}))
            raise _Wrong
        if not refuted:
            raise _Blunt("loose", _UNCONFIRMED)
        shared = wrong and differences.trial(wrong.check.expected, allowed, directions)
        if wrong and shared and shared.agrees:
            why = _why(problem, {target: wrong}) if call.kind == "operator" else _NOT_THE_DERIVATIVE
            self._blame.wrong(problem, {target: wrong.check}, why)
        else:
            expected, error = differences.elements(dx, self._random)
            check = _check(phase, problem, target, found, expected)
            check = replace(check, allowed=np.where(np.isnan(expected), np.inf, allowed + error))
            self._blame.wrong(problem, {target: check}, _NOT_THE_DERIVATIVE, refuted.share)
        raise _Wrong

    def _signs(self, like: Array) -> Any:
        return self._random.choice([-1.0, 1.0], like.shape)


def _screened(problem: Problem, device: Device, results: Mapping[int, Any]) -> dict[int, float]:
    """The device may lack a float64 kernel, or the memory."""
    try:
        passed = (screen := Screen(problem, device)).passed(results)
    except Exception:
        return {}
    problem.largest = screen.largest
    return passed


def _is_at_a_kink(problem: Problem, target: int, check: TensorCheck) -> bool:
    """Finite differences cannot tell the gradient from the expected one."""
    if check.found.shape != check.expected.shape:
        return False
    differences = Differences(problem.observed.run, "float64", problem.inputs, _dy(problem), target)
    found, allowed = exact(check.found), quick(check.expected, problem.dtype)
    gap = found - check.expected
    directions = [np.where(np.abs(gap) > check.allowed, np.sign(gap), 0)]
    trials = (differences.trial(x, allowed, directions) for x in (found, check.expected))
    return all(x and x.agrees for x in trials)


def _rulings(
    phase: str, problem: Problem, found: Mapping[int, Array], expected: dict[int, Array]
) -> dict[int, Ruling]:
    """On each result that is not plainly right."""
    rest = [i for i, x in found.items() if not is_plainly_right(x, expected[i], problem.dtype)]
    simulation, rulings = rest and Simulation(problem, expected), {}
    for i in rest:
        assert simulation
        check = _check(phase, problem, i, found[i], expected[i])
        evidence = CallEvidence(simulation, i, check.call)
        rulings[i] = rule(check, problem.dtype, evidence, problem.observed.kind == "operator")
    return rulings


def _why(problem: Problem, wrong: Mapping[int, Ruling]) -> str:
    """What the rulings themselves show of the cause."""
    target, call = min(wrong), problem.observed
    if call.meaning and problem.given is not None:
        return f"backward is not the derivative of {call.meaning}"
    if call.meaning:
        return (
            f"it is {call.meaning}, but {call.slip}" if call.slip else f"it is not {call.meaning}"
        )
    if not (text := describe_instability(ruling := wrong[target], problem.dtype)):
        return ""
    arrays = [x for x in (*problem.inputs, *(problem.gradients or ())) if x is not None]
    terms = max(x.size for x in arrays) // ruling.check.found.size
    if problem.has_running_sum(target) and terms * unit_of(problem.dtype) > ruling.error:
        return f"{text}, and this kernel is known to keep one running sum in {problem.dtype}"
    return text


def _limit(dtype: str) -> str:
    return f"{100 * sharp_error(dtype):g}%"


def _dy(problem: Problem) -> Tensors:
    assert problem.gradients is not None
    return problem.gradients


def _ways(problem: Problem, target: int) -> Iterator[Differences]:
    for forward, dtype in problem.observed.probes or [(problem.observed.run, "float64")]:
        yield Differences(forward, dtype, problem.inputs, _dy(problem), target)


def _is_tie_break(problem: Problem, target: int, check: TensorCheck) -> bool:
    """An operator's gradient is float64's, but for whole shares that went to equal inputs.

    Each set of equal inputs must still get its total.
    """
    x, gap = problem.inputs[target], np.abs(check.found - check.expected)
    off = gap > quick(check.expected, problem.dtype)
    values, groups, counts = np.unique(x.ravel(), return_inverse=True, return_counts=True)
    lost = np.bincount(groups, np.ravel(check.found - check.expected))
    rounding = np.bincount(groups, np.ravel(quick(check.expected, problem.dtype)))
    is_share = gap >= np.maximum(np.abs(check.found), np.abs(check.expected)) / 8
    return bool(
        problem.observed.kind == "operator"
        and np.isin(x[off], values[counts > 1]).all()
        and (np.abs(lost) <= rounding).all()
        # Where windows overlap, the shares that an element lost and won may nearly cancel.
        and np.mean(is_share[off]) >= 0.75
    )


def _idiom(problem: Problem, target: int, dx: Array) -> Idiom | None:
    """By the first way in which the forward can be run."""
    used = [i for i, dy in enumerate(_dy(problem)) if dy is not None and dy.shape == dx.shape]
    for way in _ways(problem, target) if len(used) == 1 else ():
        with suppress(Exception):
            x, dy = problem.inputs[target], _dy(problem)[used[0]]
            return idiom_of(lambda x, way=way: way.at(x)[used[0]], x, dy, dx, problem.dtype)  # type: ignore[misc]
    return None


def _check(phase: str, problem: Problem, target: int, found: Any, expected: Any) -> TensorCheck:
    """Overflows are left to the search for the first NaN, which knows whether they matter."""
    call, is_backward = problem.observed, problem.given is not None
    allowed = quick(expected, problem.dtype)
    if found.shape == expected.shape:
        free = ~(np.abs(expected) < PRECISIONS[problem.dtype].largest)
        if is_backward or call.kind != "operator" or _is_extreme(problem, found):
            free |= ~np.isfinite(found)
        if is_backward and call.unknown_slopes:
            free |= call.unknown_slopes(problem.inputs)
        allowed = np.where(free, np.inf, allowed) if free.any() else allowed
    if is_backward:
        what = f"gradient of {call.names[target]}"
    elif -1 - target in call.leaves:
        what = "new value"
    else:
        what = f"output {target}" if target else "output"
    found = found if found.dtype.kind == "f" else found.astype(np.float64)
    check = TensorCheck(phase, "", what, found, expected, allowed, problem.call(target))
    return replace(check, finite=False, origin=problem.origin(target))


def _is_extreme(problem: Problem, found: Any) -> bool:
    if np.isfinite(found).all():
        return False
    limit = math.sqrt(PRECISIONS[problem.dtype].largest)
    return not all((np.abs(x) < limit).all() for x in problem.inputs)


def _is_as_eager(problem: Problem, target: int, check: TensorCheck) -> bool:
    """One ReLU that rounding flips moves all gradients before it from float64's, in both modes."""
    call = problem.observed
    if problem.given is None or not call.eager or (eager := call.eager[target]) is None:
        return False
    return bool((np.abs(check.found - eager) <= quick(eager, call.dtype)).all())
