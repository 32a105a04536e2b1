"""The second opinion on a call of the operator table: how well its precision can compute it."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from conformance._core.contract import Array
from conformance._judge.rounding import rms, typical, unit_of
from conformance._judge.ruling import Evidence, Opinion
from conformance._spec.call import Call, TensorCheck

OPINIONS = 4
"""So many evaluations, each with the inputs rounded another way."""
_REPRODUCED = 1e-9


@dataclass(frozen=True)
class Tabled(Evidence):
    check: TensorCheck
    dtype: str

    def opinion(self) -> Opinion | None:
        """None for an operator that only selects or that follows a listed convention, and for a
        result that is zero within its bound: any evaluation leaves a residue of its own there."""
        check, call = self.check, self.check.call
        if not call or not check.is_whole_call or call.operator.selects:
            return None
        if rms(check.expected) <= rms(np.asarray(check.allowed)):
            return None
        floats = _floats(call)
        if call.operator.conventions or not all(np.isfinite(x).all() for x in floats.values()):
            return None
        exact = np.asarray(call())
        if exact.shape != check.expected.shape or not np.allclose(
            exact, check.expected, _REPRODUCED, 0
        ):
            return None
        unit = unit_of(self.dtype)

        def change(names: list[str], seed: int) -> float:
            random = np.random.default_rng(seed)
            given = {k: moved(floats[k], unit, random) for k in names}
            return rms(np.asarray(call.given(given)() - exact))

        errors = [change(list(floats), seed) for seed in range(OPINIONS)]
        best = max(*errors, *float32_error(call, exact, self.dtype), unit * typical(exact))
        size = max(exact.size, 1)
        terms = max((n for x in floats.values() for n in (*x.shape, x.size // size)), default=1)
        if call.method != "backward" or (name := next(iter(call.arguments))) not in floats:
            return Opinion(best, terms)
        least = unit * rms(floats[name])
        return Opinion(max(best, least), terms, max(least, change([name], 0)))


def _floats(call: Call) -> Mapping[str, Array]:
    given = call.arguments.items()
    return {k: x for k, x in given if isinstance(x, np.ndarray) and x.dtype.kind == "f"}


def float32_error(call: Call, expected: Array, dtype: str) -> list[float]:
    """That of the table's equation in float32, unless the result has more digits."""
    if dtype == "float64":
        return []
    floats = {k: x.astype(np.float32) for k, x in _floats(call).items()}
    return [rms(np.asarray(call.given(floats)() - expected))]


def moved(x: Array, share: float, random: np.random.Generator) -> Any:
    return x * (1 + share * random.uniform(-1, 1, x.shape))
