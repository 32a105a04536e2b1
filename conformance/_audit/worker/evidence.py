"""What the judge may ask about one result of a call: its tolerances, and a second opinion."""

import math
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from conformance._audit.worker.problem import Problem, is_float
from conformance._core.contract import Array
from conformance._core.coverage import sharp_error
from conformance._judge.opinion import OPINIONS, float32_error, moved
from conformance._judge.rounding import (
    SIGMAS,
    floor_of,
    is_short,
    pooled,
    quick,
    rms,
    share_of_roundings,
    simulated_roundings,
    typical,
    unit_of,
)
from conformance._judge.ruling import FAR, Evidence, Opinion, Tolerance
from conformance._spec.call import Call
from conformance._spec.precision import PRECISIONS
from conformance._spec.rounded import Rounded

RUNS = (2, 6, 16)
_RESIDUE = 1024
"""The roundings that a kernel may leave of a result that is zero. A norm of one element multiplies
them by 1 / sqrt(eps)."""
_Results = dict[int, Array]


def tabled(problem: Problem, call: Call) -> Any:
    """The operator table's bound, for an accumulator that is float32 in the shorter formats too."""
    dtype, operator = problem.dtype, call.operator
    precision = PRECISIONS["float32" if is_short(dtype) else dtype]
    if operator.selects:
        return call.bound(precision) + floor_of(dtype)
    arguments = (
        Rounded.of(x, precision.name) if is_float(x) else x for x in call.arguments.values()
    )
    if call.index is None:
        bound = operator.forward(*arguments).error
    else:
        bound = operator.gradient(call.index, *arguments).error
    weight: Any = call.arguments.get("weight")
    if hasattr(operator, "may_use_winograd") and call.index in (None, 0, 1):
        result = "y" if call.index is None else ("dx", "dweight")[call.index]
        if operator.may_use_winograd(problem.observed.device, np.shape(weight)):
            bound = bound + operator.winograd_bound(PRECISIONS[dtype], result, call.arguments)
    return bound + floor_of(dtype)


class Simulation:
    """Float64 runs of a call with rounding simulated. All its results share them."""

    def __init__(self, problem: Problem, expected: _Results) -> None:
        self.problem, self.expected = problem, expected
        self._changes: list[_Results] = []
        terms = max(map(self.terms, expected)) if problem.observed.kind == "operator" else None
        self.roundings = simulated_roundings(problem.dtype, terms) + self._places
        """How far each run moves a value."""

    @property
    def _places(self) -> float:
        """Coordinates are float32, or float64, whatever the values are."""
        dtype = self.problem.dtype
        return self.problem.observed.coordinates * PRECISIONS[dtype].unit / unit_of(dtype)

    def terms(self, target: int) -> int:
        """The most that one element of the result may be the sum of."""
        problem, size = self.problem, max(self.expected[target].size, 1)
        tensors = [x for x in (*problem.inputs, *(problem.gradients or ())) if x is not None]
        return max((n for x in tensors for n in (*x.shape, x.size // size)), default=1)

    @cached_property
    def _base(self) -> _Results | None:
        """The table may have what the framework lacks in float64."""
        with suppress(Exception):
            return self.problem.evaluate(self.problem.inputs, self.problem.gradients)
        return None

    def changes(self, target: int, runs: int) -> list[Array]:
        """The runs come in pairs, with the noise reversed, so that a value beside a jump crosses
        it in one of them."""
        while len(self._changes) < runs:
            self._changes.append(self._run(len(self._changes), self.roundings, moved))
        return [x[target] for x in self._changes[:runs] if x]

    @cached_property
    def stable(self) -> list[_Results]:
        """How one rounding of the inputs, which is all that a stable kernel costs, moves them."""
        runs = (self._run(x, 1 + self._places, _moved_by_value) for x in range(OPINIONS))
        return [x for x in runs if x]

    @cached_property
    def of_gradients(self) -> list[_Results]:
        """How one rounding of the outputs' gradients alone does."""
        runs = (self._run(x, 1, moved, keep_inputs=True) for x in range(0, OPINIONS, 2))
        return [x for x in runs if x]

    def _run(self, number: int, roundings: float, move: Any, keep_inputs: bool = False) -> _Results:
        """Empty if the noise left the operator's domain."""
        problem, seed, noise = self.problem, number // 2 + 1, roundings * (-1) ** (number + 1)
        random, share = np.random.default_rng(seed), noise * unit_of(problem.dtype)

        def each_moved(arrays: Any) -> list[Any]:
            return [np.asarray(move(x, share, random)) if is_float(x) else x for x in arrays]

        # A graph's inputs may be masks, which its own arithmetic blows up.
        keep_inputs = keep_inputs or problem.observed.kind == "graph"
        inputs = problem.inputs if keep_inputs else each_moved(problem.inputs)
        gradients = problem.gradients and each_moved(problem.gradients)
        if base := self._base:
            with suppress(Exception):
                results = problem.evaluate(inputs, gradients, noise=noise, seed=seed)
                return {
                    i: np.nan_to_num(x - base[i], posinf=0, neginf=0) for i, x in results.items()
                }
        return {}

    def is_homogeneous(self, target: int) -> bool:
        """Whether it scales with its inputs, as sums and products do, and no norm or softmax."""
        doubled = [np.asarray(2 * x) if is_float(x) else x for x in self.problem.inputs]
        with suppress(Exception):
            assert self._base
            result = self.problem.evaluate(doubled, None)[target]
            return any(np.array_equal(result, k * self._base[target]) for k in (2, 4, 8))
        return False


@dataclass(frozen=True)
class CallEvidence(Evidence):
    simulation: Simulation
    target: int
    call: Call | None
    """The operator table's."""

    @property
    def _expected(self) -> Array:
        return self.simulation.expected[self.target]

    @cached_property
    def _bound(self) -> Any:
        """The operator table's, if it has one."""
        problem, bound = self.simulation.problem, self.simulation.problem.observed.bound
        if self.call:
            return tabled(problem, self.call)
        if problem.observed.meaning and not self._expected.any():
            arrays = filter(is_float, problem.gradients or problem.inputs)
            share = max(_RESIDUE * PRECISIONS[problem.dtype].unit, unit_of(problem.dtype))
            return share * max(map(rms, arrays), default=0.0)
        return bound and bound(problem.inputs, problem.gradients, self.target)

    def tolerances(self) -> Iterator[Tolerance]:
        problem, expected = self.simulation.problem, self._expected
        observed, dtype = problem.observed, problem.dtype
        if PRECISIONS[dtype].is_float8 and observed.kind == "operator":
            return
        allowed = quick(expected, dtype)
        if self._bound is not None:
            yield Tolerance("the operator table", allowed := self._bound)
        # The table's is for float32, and a 16-bit kernel may reuse a result that it has rounded.
        if self.call and observed.bound and is_short(dtype):
            terms = observed.bound(problem.inputs, problem.gradients, self.target)
            yield Tolerance("the rounding of its terms", allowed := terms)
        for runs in RUNS if not self.call or is_short(dtype) else ():
            if changes := self.simulation.changes(self.target, runs):
                yield Tolerance("simulated rounding", allowed := self._spread(changes))
        if observed.approximates:
            size = np.maximum(np.abs(expected), typical(expected))
            yield Tolerance("a piecewise fit", sharp_error(dtype) * size)
        if problem.has_running_sum(self.target):
            count, size = self.simulation.terms(self.target), np.abs(expected) + typical(expected)
            drift = min(count * unit_of(dtype) / 2, 1) * size
            growth = 1 + math.sqrt(count) / 2 if is_short(dtype) else 1
            yield Tolerance("one running sum", growth * allowed + drift)

    def _spread(self, changes: list[Array]) -> Any:
        dtype, spread = self.simulation.problem.dtype, np.max(np.abs(changes), axis=0)
        share = share_of_roundings(dtype, self.simulation.roundings)
        size = np.abs(self._expected) + self._saturated_terms()
        return (
            SIGMAS * pooled(spread, typical(spread)) + share * size + quick(self._expected, dtype)
        )

    def _saturated_terms(self) -> Any:
        """A gradient such as dy (1 - y^2) is only as exact as dy, however small it is."""
        problem = self.simulation.problem
        dy = problem.gradients[0] if problem.gradients and problem.observed.saturates else None
        return np.abs(dy) if dy is not None and dy.shape == self._expected.shape else 0.0

    def alternatives(self) -> Iterator[Array]:
        problem = self.simulation.problem
        for runs, earlier in zip(RUNS, (0, *RUNS), strict=False):
            if problem.observed.kind != "graph" and not self.call:
                changes = self.simulation.changes(self.target, runs)[earlier:]
                yield from (self._expected + x for x in changes)

    def opinion(self) -> Opinion | None:
        simulation, problem = self.simulation, self.simulation.problem
        errors = [rms(x[self.target]) for x in simulation.stable]
        errors += float32_error(self.call, self._expected, problem.dtype) if self.call else []
        if not errors:
            return None
        unit, terms = unit_of(problem.dtype), simulation.terms(self.target)
        best = max(*errors, unit * typical(self._expected))
        if problem.observed.kind == "graph":
            return Opinion(best, terms, best if self._is_negligible() else 0.0)
        if problem.gradients is None:
            if least := max(self._residue(1.0), unit if problem.observed.saturates else 0.0):
                return Opinion(max(best, least), terms, least)
            is_sum = problem.observed.is_sum or simulation.is_homogeneous(self.target)
            return Opinion(best, terms, best if is_sum else 0.0)
        # A gradient is a sum of the output gradient's elements, each times a slope. Slopes may be
        # differences themselves, so no term counts as smaller than those elements.
        dy = max(rms(x) for x in problem.gradients if is_float(x))
        least = max(unit * dy, self._residue(dy))
        if problem.observed.saturates or rms(self._expected) <= FAR * least:
            best = max(best, least)
        of_terms = (rms(x[self.target]) for x in simulation.of_gradients)
        return Opinion(best, terms, max(least, 0.0, *of_terms))

    def _residue(self, scale: float) -> float:
        """What a rounding of its terms leaves of a result that is zero by the operator table, and
        negligible beside `scale`. A norm of equal values is, and the gradient of attention's
        queries where one key takes all the weight."""
        limit, size = sharp_error(self.simulation.problem.dtype) * scale, rms(self._expected)
        if self._bound is None or size > limit or size > (bound := rms(np.asarray(self._bound))):
            return 0.0
        return min(bound, limit) / FAR

    def _is_negligible(self) -> bool:
        """One of a graph's results, beside the largest, is no more than rounding residue."""
        sizes = map(typical, self.simulation.expected.values())
        largest = max(self.simulation.problem.largest, *sizes)
        return typical(self._expected) < math.sqrt(unit_of(self.simulation.problem.dtype)) * largest


def _moved_by_value(x: Array, share: float, random: np.random.Generator) -> Any:
    """Equal values move alike, as they round alike. So ties and masks stay what they are."""
    odd = np.uint64(random.integers(2**63)) * np.uint64(2) + np.uint64(1)
    bits = np.array(x, np.float64, ndmin=1).view(np.uint64)
    signs = ((bits ^ (bits >> np.uint64(29))) * odd >> np.uint64(63)).reshape(x.shape)
    return x * (1 + share * (1 - 2.0 * signs))
