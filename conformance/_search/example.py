"""One example: its inputs, the call that an adapter gets, and what the reference expects."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from conformance._core.contract import Array, Arrays
from conformance._core.expectation import Expectation, describe, result_of, viewed
from conformance._judge.judge import Explain, Judge
from conformance._spec.call import Call, TensorCheck
from conformance._spec.causes.explain import find_cause
from conformance._spec.causes.fit import Cause, Kind
from conformance._spec.conventions import Conventions
from conformance._spec.operator_spec import Case, Draw, OperatorSpec
from conformance._spec.rounded import Rounded
from conformance._spec.strides import laid_out, strides_of

_UNSOUGHT = Cause(Kind.UNKNOWN, "")


@dataclass(frozen=True)
class Example:
    operator: OperatorSpec
    case: Case

    @cached_property
    def inputs(self) -> dict[str, Array]:
        case = self.case
        inputs = self.operator.inputs(case, Draw(case.dtype, case["values"], case.seed))
        return inputs | {k: laid_out(inputs[k], x) for k, x in strides_of(case, inputs).items()}

    @property
    def gradients(self) -> list[str]:
        """The inputs whose gradients are asked for."""
        asked = self.case.get("gradients", "all")
        names = self.operator.differentiable if asked == "all" else (asked,)
        return [x for x in names if x in self.inputs]

    def call(self, mode: str, device: str) -> dict[str, Any]:
        """All but the values, so that examples which share a call can share a compiled graph."""
        return {
            "operator": self.operator.name,
            "mode": mode,
            "device": device,
            "options": {k: x for k, x in self.case.items() if k not in ("values", "seed")},
            "gradients": self.gradients,
            "buffers": self.operator.buffers,
        } | ({"strides": x} if (x := strides_of(self.case, self.inputs)) else {})

    def expected(
        self, conventions: Conventions = (), device: str = "cpu"
    ) -> dict[str, Expectation]:
        case = self.case.but()
        case.conventions, case.device = conventions, device
        dtypes = {"float64": case.dtype, "float32": "float32"}
        with np.errstate(all="ignore"):
            inputs = {
                name: Rounded.of(x, dtypes[x.dtype.name]) if x.dtype.kind == "f" else x
                for name, x in self.inputs.items()
            }
            results = self.operator.results(case, **inputs)
        sources = self.operator.differentiable + self.operator.only_when_named
        unasked = {f"d{x}" for x in sources if x not in self.gradients}
        return {
            key: self._expectation(result)
            for key, result in results.items()
            if key.partition(" ")[0] not in unasked
        }

    def held_to(
        self, found: Arrays, conventions: Conventions, device: str
    ) -> dict[str, Expectation]:
        """As `expected`, with a second opinion's tolerance where a result failed by that."""
        expected = self.expected(conventions, device)
        for x in self._wrong(expected, found, bool(conventions)):
            if x.what == x.where:
                expected[x.what] = Expectation(x.expected, x.allowed)
        return expected

    def _wrong(
        self, expected: Mapping[str, Expectation], found: Arrays, by_convention: bool
    ) -> list[TensorCheck]:
        """Each with the tolerance that it is beyond."""
        judge = self._judged(expected, found, lambda checks: (checks[0], _UNSOUGHT), by_convention)
        return [check for check, _ in judge.explained]

    def faults(
        self, expected: Mapping[str, Expectation], found: Arrays, by_convention: bool = False
    ) -> dict[str, str]:
        """Say of each wrong result what is wrong with it."""
        names = (key.partition(" ")[0] for key in expected)
        wrong = {name: f"{name} is missing" for name in names if result_of(name, found) is None}
        for x in self._wrong(expected, found, by_convention):
            wrong.setdefault(x.where, describe(x.what, x.found, x.expected, x.allowed))
        return wrong

    def cause(self, expected: Mapping[str, Expectation], found: Arrays) -> str:
        """Of the first wrong result, if a known one fits."""
        causes = (x for _, x in self._judged(expected, found, find_cause, False).explained[:1])
        return next((x.text for x in causes if x.kind is not Kind.UNKNOWN), "")

    def _judged(
        self,
        expected: Mapping[str, Expectation],
        found: Arrays,
        explain: Explain,
        by_convention: bool,
    ) -> Judge:
        """A listed convention says how rough the kernel is, so no second opinion is asked."""
        judge = Judge(self.case.dtype, explain=explain)
        for key, expectation in expected.items():
            if (result := result_of(name := key.partition(" ")[0], found)) is not None:
                phase = "backward" if name[1:] in self.gradients else "forward"
                given = *viewed(key, expectation, result), self._call_behind(key)
                check = TensorCheck(
                    phase, name, key, *given, finite=False, is_whole_call=not by_convention
                )
                with np.errstate(all="ignore"):
                    judge.enter(0, [check])
        return judge

    def _call_behind(self, result: str) -> Call | None:
        if not self.operator.equations:
            return None
        operator, inputs = self.operator.equations.for_case(self.case), self.inputs
        arguments = {name: inputs.get(name) for name in operator.arguments}
        if result[1:] in self.gradients:
            index = operator.arguments.index(result[1:])
            return Call(operator, "backward", {"dy": inputs["dy"]} | arguments, index)
        return Call(operator, "forward", arguments) if result == "y" else None

    def _expectation(self, result: Rounded | Expectation) -> Expectation:
        if isinstance(result, Expectation):
            return result
        usual = np.isfinite(result.value) | np.isinf(result.error)
        lenient = not self.operator.exact_infinities
        return Expectation(result.value, np.where(usual, result.error, float(lenient)))
