"""Choosing few cases that between them hold every option value alone, and every pair."""

from collections import Counter
from collections.abc import Callable, Iterator
from itertools import combinations, islice, product
from random import Random
from typing import Any

from conformance._spec.operator_spec import Case, OperatorSpec
from conformance._spec.strides import OF_STRIDES

OptionPair = tuple[tuple[str, Any], tuple[str, Any]]

_DRAWS = 400
_CANDIDATES = 12
_ATTEMPTS = 6


def singles(operator: OperatorSpec, random: Random) -> Iterator[Case]:
    """Each option value with all others at their simplest, and no size of 1 to hide a fault.

    Most programs are that near the defaults, and a case that is packed with pairs never is.
    """
    for name, value in ((k, x) for k, choices in operator.options.items() for x in choices[1:]):
        base = operator.simplest.but(**{name: value})
        base["values"] = "normal" if "normal" in operator.kinds else base["values"]
        sized = (
            base.but(**{k: random.choice(x[1:5] or x) for k, x in operator.sizes.items()})
            for _ in range(_CANDIDATES)
        )
        for case in islice(filter(operator.allows, sized), 1):
            yield case
            if name == "strides":
                # An axis of length 1 may have any stride, which misleads a test for a layout.
                lone = (case.but(batch=1, strided=x) for x in operator.options["strided"])
                yield from filter(operator.allows, lone)


class Pairs:
    """Greedy, and led by what happens: only a case that was judged covers its pairs."""

    def __init__(self, operator: OperatorSpec, random: Random) -> None:
        self._operator, self._random = operator, random
        values = [[(name, x) for x in choices] for name, choices in operator.options.items()]
        # A dictionary, for an order that does not depend on the hashes of strings.
        self.missing = dict.fromkeys(x for a, b in combinations(values, 2) for x in product(a, b))
        self.covered = 0
        self.unreachable = 0
        """Valid, but not offered by the target, or listed as failing there."""

    def cases(self, allowed: Callable[[Case], bool]) -> Iterator[Case]:
        attempts: Counter[OptionPair] = Counter()
        while self.missing:
            pair = next(iter(self.missing))
            valid = self._completions(pair)
            first = list(islice(valid, 1))
            usable = (x for group in (first, valid) for x in group if allowed(x))
            candidates = list(islice(usable, _CANDIDATES))
            attempts[pair] += 1
            if not candidates or attempts[pair] > _ATTEMPTS:
                del self.missing[pair]
                self.unreachable += bool(first)
            elif attempts[pair] == _ATTEMPTS:
                yield min(candidates, key=lambda case: len(self._operator.essentials(case)))
            else:
                yield max(candidates, key=lambda case: len(self._fresh(case)))

    def cover(self, case: Case) -> None:
        for pair in self._fresh(case):
            del self.missing[pair]
            self.covered += 1

    def _fresh(self, case: Case) -> list[OptionPair]:
        own = [(name, case[name]) for name in self._operator.options]
        return [pair for pair in combinations(own, 2) if pair in self.missing]

    def _completions(self, pair: OptionPair) -> Iterator[Case]:
        """Half of them stay near the simplest options, which every target offers."""
        operator, random = self._operator, self._random
        for draw in range(_DRAWS):
            case = Case({name: random.choice(x) for name, x in operator.choices.items()})
            if draw % 2:
                case.update({k: x[0] for k, x in operator.options.items() if random.random() < 0.8})
            if draw % 4 < 2:
                case.update({k: operator.simplest[k] for k in OF_STRIDES if k in case})
            case.update(pair)
            if operator.allows(case):
                yield case
