"""What the judges of ranks share: holding the copies of each parameter to each other."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from conformance._audit.steps.assembly import whole
from conformance._audit.steps.comparison import StepComparison
from conformance._audit.worker.recording.record import Step
from conformance._core.coverage import Phase
from conformance._judge.steps import Gap, first_wrong, norm, share
from conformance._spec.precision import PRECISIONS

EQUAL = 4 * PRECISIONS["float32"].unit
"""Replicas do the same arithmetic, but perhaps on other processors."""


class Wrong(NamedTuple):
    gap: Gap
    cause: str


class RanksJudge:
    def __init__(
        self, ranks: Sequence[Step], found: StepComparison, copies: Mapping[str, list[list[int]]]
    ) -> None:
        """`copies` has, for each parameter, the groups of ranks on which it is to be equal."""
        self._ranks, self._found, self._whole, self._copies = ranks, found, whole(ranks), copies

    def _weights_part(self, names: Sequence[str]) -> bool:
        cause = "the replicas are unequal before this step: broadcast the initial weights"
        return self._report("forward", {k: self._unequal("weights", k, cause) for k in names})

    def _updates_part(self, names: Sequence[str]) -> bool:
        cause = "the replicas part although their gradients are equal: compare their optimizers"
        return self._report("update", {k: self._unequal("updated", k, cause) for k in names})

    def _report(self, phase: Phase, results: dict[str, Wrong | None]) -> bool:
        gaps = {k: x.gap if x else Gap(0.0, EQUAL) for k, x in results.items()}
        for _ in gaps:
            self._found.tally.judged(phase, 2 * EQUAL)
        if first := first_wrong(self._whole.number, phase, gaps, "parameters"):
            wrong = results[first.where]
            self._found.add(first, wrong.cause if wrong else "", self._whole)
        return bool(first)

    def _apart(self, key: str, name: str) -> float:
        """The largest relative difference between replicas, or zero if they count as equal."""
        worst, values = 0.0, [getattr(x, key).get(name, np.zeros(1)) for x in self._ranks]
        for first, *others in self._copies.get(name, ()):
            for x in (values[i] for i in others):
                if not np.array_equal(x, values[first], equal_nan=True):
                    size = max(norm(x), norm(values[first]))
                    worst = max(worst, share(norm(x - values[first]), size))
        return worst if worst > EQUAL else 0.0

    def _unequal(self, key: str, name: str, cause: str) -> Wrong | None:
        error = self._apart(key, name)
        return Wrong(Gap(error, EQUAL), cause) if error else None
