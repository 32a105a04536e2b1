"""The search of one operator on one target. It goes on after a failure, to find the next."""

import contextlib
import math
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import chain, product
from random import Random
from typing import Any

import hypothesis
from hypothesis import strategies
from hypothesis.configuration import set_hypothesis_home_dir
from hypothesis.errors import Unsatisfiable

from conformance._io.goldens.divergences import Divergence
from conformance._search.excuses import CRASH, minimal_case
from conformance._search.pairs import Pairs, singles
from conformance._search.profiles import Profile
from conformance._search.shrink import shrink
from conformance._search.trial import TrialOutcome, Trials
from conformance._spec.operator_spec import Case
from conformance._spec.strides import OF_STRIDES, is_strided

MOST_FAILURES = 40
_BATCH = 60
_IN_ONE_GRAPH = 48
_REFUSALS = 12
"""A dtype that is refused this often, and has never run, is not offered."""


@dataclass(frozen=True)
class Failure:
    case: Case
    outcome: TrialOutcome
    repeats: bool
    """In a new worker."""
    cause: str


@dataclass
class Search:
    failures: list[Failure] = field(default_factory=list)
    shown: list[Divergence] = field(default_factory=list)
    gone: list[Divergence] = field(default_factory=list)
    """Listed, but their minimal cases are right."""
    lacks: dict[str, None] = field(default_factory=dict)
    examples: int = 0
    seconds: float = 0.0
    pairs: tuple[int, int, int] = (0, 0, 0)
    """Covered, not tried, and unreachable."""


class Searcher:
    def __init__(self, trials: Trials, profile: Profile, show: Callable[[str], None]) -> None:
        self._trials, self._profile, self._show = trials, profile, show
        self._operator, self._target = trials.operator, trials.worker.target.spec
        self._random = Random(f"{profile.seed} {self._operator.name}")
        self._pairs = Pairs(self._operator, self._random)
        self._banned: list[dict[str, Any]] = []
        self._refusals: dict[str, float] = {}
        self._search = Search()
        self._shrink_seconds = profile.shrink_seconds(self._target)
        """What is left of them."""

    def search(self) -> Search:
        start, search, pairs = time.monotonic(), self._search, self._pairs
        if self._target.slow and self._operator.name in self._trials.worker.joinable:
            self._try_together()
        else:
            self._try_pairs()
            self._try_singles()
        self._try_fixed_sizes()
        self._try_at_random()
        self._try_listed()
        search.examples, search.seconds = self._trials.judged, time.monotonic() - start
        search.pairs = (pairs.covered, len(pairs.missing), pairs.unreachable)
        return search

    def _try_pairs(self) -> None:
        left = self._profile.most_planned(self._target)
        for case in self._pairs.cases(self._usable):
            left -= self._try_all_values(case)
            if not left:
                break

    def _try_together(self) -> None:
        """Pairs and single options, many in each graph of a slow compiler."""
        groups: dict[Any, list[Case]] = {}
        for case in chain(self._pairs.cases(self._usable), singles(self._operator, self._random)):
            if lack := self._trials.lack(case):
                self._note_lack(case, lack)
            elif self._usable(case):
                self._refusals[case.dtype] = -math.inf
                self._pairs.cover(case)
                key = case.get("fused"), case.get("gradients") == "none"
                groups.setdefault(key, []).append(case)
        for cases in groups.values():
            for start in range(0, len(cases), _IN_ONE_GRAPH):
                self._show(f"compiling; {self._trials.judged} examples")
                own = cases[start : start + _IN_ONE_GRAPH]
                self._trials.run_together([self._with_each_kind(case) for case in own])
                for case in own:
                    self._try_all_values(case)

    def _usable(self, case: Case) -> bool:
        return self._offered(case) and not self._trials.is_blocked(case)

    def _with_each_kind(self, case: Case) -> list[Case]:
        """Strides are about where the values lie, so two kinds will do."""
        kinds = self._operator.kinds
        return [case.but(values=kind) for kind in (kinds[:2] if is_strided(case) else kinds)]

    def _try_singles(self) -> None:
        if self._profile.most_planned(self._target) == math.inf:
            for case in singles(self._operator, self._random):
                if self._usable(case):
                    self._try(case)

    def _try_fixed_sizes(self) -> None:
        """Every combination of the options; in the quick profile, fused and unfused."""
        operator = self._operator
        varied = [x for x in operator.options if x == "fused" or self._profile.name != "quick"]
        for values in product(*map(operator.options.__getitem__, varied)) if operator.fixed else ():
            options = dict(zip(varied, values, strict=True))
            kind = "normal" if "normal" in operator.kinds else operator.kinds[0]
            if operator.allows(
                case := operator.simplest.but(**operator.fixed, **options, values=kind)
            ):
                self._try(case)

    def _try_at_random(self) -> None:
        choices = {k: strategies.sampled_from(x) for k, x in self._operator.choices.items()}
        choices["seed"] = strategies.integers(0, 2**16)
        # Half are contiguous, as most tensors are.
        usual = {k: strategies.just(self._operator.simplest[k]) for k in choices if k in OF_STRIDES}
        either = [strategies.fixed_dictionaries(x) for x in (choices | usual, choices)]
        cases = strategies.one_of(either).map(Case)
        deadline = time.monotonic() + self._profile.seconds
        left = self._profile.least_random(self._target)

        def unfinished() -> bool:
            return left > 0 or time.monotonic() < deadline

        def attempt(case: Case) -> None:
            nonlocal left
            hypothesis.assume(self._operator.allows(case) and self._offered(case))
            # After an error a static target needs a new worker, which a listed one is not worth.
            if unfinished() and not (self._target.static and self._trials.is_blocked(case)):
                left -= 1
                # Compiling costs more than running, so a static target gets every kind of values.
                (self._try_all_values if self._target.static else self._try)(case)

        settings = hypothesis.settings(
            max_examples=_BATCH,
            phases=[hypothesis.Phase.generate],
            database=None,
            deadline=None,
            derandomize=False,
            suppress_health_check=list(hypothesis.HealthCheck),
        )
        # Hypothesis keeps caches, by default in the user's folder.
        set_hypothesis_home_dir(self._trials.worker.folder)
        while unfinished() and self._trials.judged:
            seeded = hypothesis.seed(self._random.getrandbits(64))
            with contextlib.suppress(Unsatisfiable):
                seeded(settings(hypothesis.given(cases)(attempt)))()

    def _try_listed(self) -> None:
        for entry in self._trials.listed:
            if entry.operators[0] == self._operator.name:
                outcome = self._trials.run(minimal_case(entry), without=entry)
                if outcome.faults or (outcome.judged and not entry.varies):
                    (self._search.shown if outcome.faults else self._search.gone).append(entry)
                if CRASH in entry.excuses:
                    self._trials.worker.close()
            elif self._trials.excused[entry.name]:
                self._search.shown.append(entry)

    def _try_all_values(self, case: Case) -> bool:
        for number, own in enumerate(self._with_each_kind(case)):
            outcome = self._try(own)
            if not outcome.judged and not number:
                return bool(outcome.faults)
        return True

    def _try(self, case: Case) -> TrialOutcome:
        self._show(f"{self._trials.judged} examples, {len(self._search.failures)} failures")
        outcome = self._trials.run(case)
        if outcome.lack:
            self._note_lack(case, outcome)
        if outcome.judged or outcome.faults:
            self._pairs.cover(case)
            self._refusals[case.dtype] = -float("inf")
        for mark in sorted(outcome.marks):
            failures = self._search.failures
            known = any(self._resembles(case, mark, failure) for failure in failures)
            # Without shrinking, another case that fails in the same way would tell nothing new.
            known |= self._shrink_seconds <= 0 and any(mark in x.outcome.marks for x in failures)
            if not known and len(failures) < MOST_FAILURES:
                self._pursue(case, mark, outcome)
        return outcome

    def _pursue(self, case: Case, mark: str, outcome: TrialOutcome) -> None:
        failures, last, start = self._search.failures, outcome, time.monotonic()

        def fails(candidate: Case) -> bool:
            nonlocal last
            self._show(f"shrinking failure {len(failures) + 1}")
            result = self._trials.run(candidate)
            last = result if mark in result.marks else last
            return last is result

        case = shrink(self._operator, case, fails, self._shrink_seconds)
        if not any(self._resembles(case, mark, failure) for failure in failures):
            self._trials.worker.close()
            repeats = fails(case)
            failures.append(Failure(case, last, repeats, self._trials.cause(case, last)))
        self._shrink_seconds -= time.monotonic() - start

    def _resembles(self, case: Case, mark: str, failure: Failure) -> bool:
        """It fails in the same way, and has every option that the minimal case needs."""
        own, needed = (self._operator.essentials(x) for x in (case, failure.case))
        return mark in failure.outcome.marks and all(
            name in own and (own[name] == value or not isinstance(value, str))
            for name, value in needed.items()
            if name in self._operator.options or name == "values"
        )

    def _note_lack(self, case: Case, outcome: TrialOutcome) -> None:
        self._search.lacks[outcome.lack] = None
        self._refusals[case.dtype] = self._refusals.get(case.dtype, 0) + (not outcome.blamed)
        if outcome.blamed:
            self._banned.append({name: case[name] for name in outcome.blamed})
        elif self._refusals[case.dtype] >= _REFUSALS:
            self._banned.append({"dtype": case.dtype})

    def _offered(self, case: Case) -> bool:
        return not any(ban.items() <= case.items() for ban in self._banned)
