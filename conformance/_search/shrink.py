"""Making a failing case as simple as it can be.

Hypothesis's own shrinker takes hundreds of attempts, and here an attempt may cost a compilation or
a new worker. A case is a flat table of choices, so a few dozen greedy ones reach a minimum.
"""

import time
from collections.abc import Callable, Iterator
from itertools import combinations
from typing import Any

from conformance._spec.operator_spec import Case, OperatorSpec


def shrink(
    operator: OperatorSpec, case: Case, fails: Callable[[Case], bool], seconds: float
) -> Case:
    """In the end no single choice can be simpler, unless the time has run out."""
    deadline, seen = time.monotonic() + seconds, [case]

    def adopt(changes: dict[str, Any]) -> bool:
        nonlocal case
        candidate = case.but(**changes)
        if candidate in seen or time.monotonic() > deadline or not operator.allows(candidate):
            return False
        seen.append(candidate)
        if fails(candidate):
            case = candidate
        return case is candidate

    def reset(names: list[str]) -> None:
        """Many at once, and by halves where that loses the failure."""
        if not adopt({name: operator.simplest[name] for name in names}) and len(names) > 1:
            reset(names[: len(names) // 2])
            reset(names[len(names) // 2 :])

    before = None
    while before != case:
        before = case
        reset(list(operator.essentials(case)))
        for name in operator.essentials(case):
            any(adopt({name: value}) for value in _simpler(operator.choices[name], case[name]))
        # A failure may need two sizes to be equal.
        for a, b in combinations(operator.sizes, 2):
            shared = [x for x in _simpler(operator.sizes[a], case[a]) if x in operator.sizes[b]]
            any(adopt({a: value, b: value}) for value in shared if case[a] == case[b])
    return case


def _simpler(choices: tuple[Any, ...], value: Any) -> Iterator[Any]:
    return iter(choices[: choices.index(value)] if value in choices else choices)
