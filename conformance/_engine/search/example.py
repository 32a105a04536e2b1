"""One example: its inputs, the call that an adapter gets, and what the reference expects."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from conformance._core.arrays import Array
from conformance._core.expectation import Expectation
from conformance._engine.search.winograd import winograd_allowances
from conformance._spec.rounded import Rounded
from conformance._spec.search_space import Case, SearchSpace
from conformance._spec.values import Draw


@dataclass(frozen=True)
class Example:
    operator: SearchSpace
    case: Case

    @cached_property
    def inputs(self) -> dict[str, Array]:
        case = self.case
        return self.operator.inputs(case, Draw(case.dtype, case["values"], case.seed))

    @property
    def gradients(self) -> list[str]:
        """The inputs whose gradients are asked for."""
        asked = self.case.get("gradients", "all")
        return [x for x in self.operator.differentiable if x in self.inputs and asked in ("all", x)]

    def call(self, mode: str, device: str) -> dict[str, Any]:
        """All but the values, so that examples which share a call can share a compiled graph."""
        return {
            "operator": self.operator.name,
            "mode": mode,
            "device": device,
            "options": {k: x for k, x in self.case.items() if k not in ("values", "seed")},
            "gradients": self.gradients,
            "buffers": self.operator.buffers,
        }

    def expected(
        self, conventions: tuple[str, ...] = (), device: str = "cpu"
    ) -> dict[str, Expectation]:
        case = self.case.but()
        case.conventions = conventions
        dtypes = {"float64": case.dtype, "float32": "float32"}
        with np.errstate(all="ignore"):
            inputs = {
                name: Rounded.of(x, dtypes[x.dtype.name]) if x.dtype.kind == "f" else x
                for name, x in self.inputs.items()
            }
            results = self.operator.expect(case, **inputs)
            if self.operator.name == "conv2d":
                for key, more in winograd_allowances(case, self.inputs, device).items():
                    if isinstance(direct := results[key], Rounded):
                        results[key] = direct.widened(more)
        unasked = {
            f"d{name}" for name in self.operator.differentiable if name not in self.gradients
        }
        return {
            key: self._expectation(result)
            for key, result in results.items()
            if key.partition(" ")[0] not in unasked
        }

    def _expectation(self, result: Rounded | Expectation) -> Expectation:
        if isinstance(result, Expectation):
            return result
        usual = np.isfinite(result.value) | np.isinf(result.error)
        lenient = not self.operator.exact_infinities
        return Expectation(result.value, np.where(usual, result.error, float(lenient)))
