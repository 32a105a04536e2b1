"""Judging a piece of a large call on its device. What does not pass there goes to the host."""

from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any

from conformance._audit.worker.evidence import RUNS
from conformance._audit.worker.problem import Problem
from conformance._core.coverage import sharp_error
from conformance._core.resident import Device
from conformance._judge.nearby import FOLDED_GROWTH, GROUP, Gap, folded, plainly_right
from conformance._judge.rounding import (
    few_roundings,
    finest_resolution,
    simulated_roundings,
    unit_of,
)
from conformance._spec.precision import PRECISIONS


class Screen:
    def __init__(self, problem: Problem, device: Device) -> None:
        self._problem, self._device, self._call = problem, device, problem.observed
        self._inputs = [self._read(x, i) for i, x in enumerate(self._call.inputs)]
        self._gradients = problem.given and [
            self._read(x, i) for i, x in enumerate(problem.given, len(self._inputs))
        ]
        self.largest = 0.0
        """The typical size of its largest result."""

    def passed(self, results: Mapping[int, Any]) -> dict[int, float]:
        """The resolution of each result that passes."""
        problem, xp, dtype = self._problem, self._device.xp, self._problem.dtype
        if self._call.checksums and self._are_right_checksums(results):
            return dict.fromkeys(problem.targets, sharp_error(dtype))
        expected = self._run(self._inputs, self._gradients)
        growth = FOLDED_GROWTH if self._letter else 1.0
        passed, gaps = dict[int, float](), dict[int, Gap]()
        for i in problem.targets:
            if results[i] is None or expected[i] is None:
                passed |= {i: 0.0} if results[i] is expected[i] else {}
                continue
            whole = self._device.wide(problem.part(results[i], i))
            found = self._fold(whole, problem.position(i), self._weights)
            if found.shape != expected[i].shape:
                continue
            finest = min(growth * finest_resolution(dtype), sharp_error(dtype))
            if (typical := plainly_right(xp, found, expected[i], dtype)) is not None:
                passed[i], self.largest = finest, max(self.largest, typical)
                continue
            gap = Gap(xp, found, expected[i], dtype)
            self.largest = max(self.largest, gap.typical)
            if gap.is_plainly_right() or (self._letter and self._is_right_sum(gap, whole, i)):
                passed[i] = finest
            elif (bound := self._bound(i)) is not None and gap.is_tolerated(bound, growth=growth):
                passed[i] = sharp_error(dtype)
            else:
                gaps[i] = gap
        # In float8 one rounding is all that is allowed.
        return passed | ({} if "float8" in dtype else self._explained(gaps, expected, growth))

    def _are_right_checksums(self, results: Mapping[int, Any]) -> bool:
        assert self._call.checksums
        problem, xp, weights = self._problem, self._device.xp, self._weights

        def fold(x: Any, weights: Any = weights) -> Any:
            return folded(xp, x, x.ndim - 1, weights)

        expected = self._call.checksums(self._inputs, self._gradients, fold)
        for i in problem.targets:
            if results[i] is None or i not in expected:
                return False
            whole = self._device.wide(problem.part(results[i], i))
            # The errors of a sum's terms add up in squares.
            allowed = self._bound(i) + few_roundings(problem.dtype) * abs(whole)
            gap = Gap(xp, fold(whole), expected[i], problem.dtype)
            if not gap.is_tolerated(fold(allowed**2, weights**2) ** 0.5, growth=FOLDED_GROWTH):
                return False
        return True

    def _bound(self, target: int) -> Any:
        """The call's own or, for a product, the operator table's: a share of its terms' sizes."""
        if self._call.bound:
            return self._call.bound(self._inputs, self._gradients, target)
        if not self._call.linear:
            return None
        inputs, gradients = (
            [abs(x) for x in own] if own else None for own in (self._inputs, self._gradients)
        )
        sizes = self._run(inputs, gradients)[target]
        return PRECISIONS[self._problem.dtype].of_sum(self._terms) * abs(sizes)

    @property
    def _terms(self) -> int:
        return max((n for x in self._inputs for n in x.shape), default=1)

    def _is_right_sum(self, gap: Gap, whole: Any, target: int) -> bool:
        squares = self._fold(whole**2, self._problem.position(target), self._weights**2)
        return gap.is_right_checksum(squares**0.5)

    def _explained(
        self, gaps: dict[int, Gap], expected: Mapping[int, Any], growth: float
    ) -> dict[int, float]:
        """Those of `gaps` that simulated rounding explains."""
        xp, dtype, is_kernel = self._device.xp, self._problem.dtype, self._call.kind == "operator"
        roundings = simulated_roundings(dtype, self._terms if is_kernel else None)
        spreads, passed = dict[int, Any](), {}
        for count, results in enumerate(self._simulated(roundings) if gaps else (), 1):
            for i in gaps:
                change = abs(results[i] - expected[i])
                spreads[i] = xp.fmax(spreads[i], change) if i in spreads else change
            for i in list(gaps) if count in RUNS else ():
                if gaps[i].is_explained(spreads[i], roundings, is_kernel, growth):
                    passed[i] = sharp_error(dtype)
                    del gaps[i]
            if not gaps:
                break
        return passed

    def _simulated(self, roundings: float) -> Iterator[dict[int, Any]]:
        """As in `Simulation`: pairs of runs, with the noise reversed."""
        for number in range(RUNS[1]):
            seed, noise = number // 2 + 1, roundings * (-1) ** (number + 1)
            inputs = self._inputs
            if self._call.kind != "graph":
                inputs = self._moved(inputs, noise, seed)
            gradients = self._gradients and self._moved(self._gradients, noise, -seed)
            yield self._run(inputs, gradients, noise=noise, seed=seed)

    def _moved(self, arrays: Sequence[Any], noise: float, seed: int) -> list[Any]:
        share, device = noise * unit_of(self._problem.dtype), self._device
        return [
            x * (1 + share * device.uniform(tuple(x.shape), hash((seed, i)) % 2**31))
            if x is not None and x.dtype == device.xp.float64
            else x
            for i, x in enumerate(arrays)
        ]

    def _run(self, inputs: Any, gradients: Any, **noise: Any) -> dict[int, Any]:
        return self._problem.results(self._call.run_nearby, inputs, gradients, **noise)

    def _read(self, values: Any, position: int) -> Any:
        if values is None:
            return None
        part, xp = self._problem.cut(values, position), self._device.xp
        if self._letter and self._problem.given and self._problem.targets == [position]:
            # A factor's gradient does not depend on that factor.
            pairs = zip(self._call.axes[position], part.shape, strict=True)
            shape = [n // GROUP + n % GROUP if k == self._letter else n for k, n in pairs]
            return xp.broadcast_to(0 * self._weights[0], shape)
        own = self._device.wide(part)
        return self._fold(own, position, self._weights)

    def _fold(self, x: Any, position: int, weights: Any) -> Any:
        if not self._letter or self._letter not in (letters := self._call.axes[position]):
            return x
        return folded(self._device.xp, x, letters.index(self._letter), weights)

    @cached_property
    def _letter(self) -> str:
        """The one along which checksums are taken, if any."""
        problem, call = self._problem, self._call
        if not call.linear or not call.axes:
            return ""
        target = problem.targets[0]
        sizes = dict(zip(call.axes[problem.position(target)], problem.shapes[target], strict=True))
        return next((x for x in call.linear if sizes.get(x, 0) >= 2 * GROUP), "")

    @cached_property
    def _weights(self) -> Any:
        """Of either sign, and no two alike, so that equal errors do not cancel."""
        drawn = self._device.uniform((GROUP,), 0)
        return drawn + self._device.xp.sign(drawn) / 2
