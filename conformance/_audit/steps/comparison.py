"""What comparing recorded steps concludes, and the arithmetic that both comparisons need."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Literal

import numpy as np

from conformance._audit.worker.record import Arrays, Step
from conformance._core.contract import Array
from conformance._core.coverage import Coverage
from conformance._core.verdict import AuditFinding, Finding
from conformance._judge.steps import norm, share
from conformance._judge.tally import Tally

_ARRAYS = (
    *("weights", "stale", "earlier", "summed", "ready", "unclipped", "applied", "updated"),
    *("old", "gradient", "new", "settled"),
)


@dataclass
class StepComparison:
    against: str
    dtype: str = ""
    summary: str = ""
    findings: list[AuditFinding] = field(default_factory=list)
    notices: dict[str, None] = field(default_factory=dict)
    wanted: Literal["", "rounding", "draws"] = ""
    """More runs of the trusted command, with noise of this kind, may change the verdict."""
    tally: Tally = field(init=False)

    def __post_init__(self) -> None:
        self.tally = Tally(self.dtype or "float32")

    def doubt(self, phase: str, why: str, name: str = "") -> None:
        """It was compared, and that decided nothing."""
        self.tally.judged(phase, math.inf, why, name)

    def add(self, found: Finding, cause: str, step: Step) -> None:
        source = step.sources.get(found.phase, "")
        self.findings.append(AuditFinding(**vars(replace(found, cause=cause)), source=source))

    @property
    def coverage(self) -> Coverage:
        return self.tally.coverage("audit")


def scale_between(found: Array, expected: Array) -> float:
    """By their norms, which noise biases less than a projection."""
    return float(np.copysign(share(norm(found), norm(expected)), np.sum(found * expected)))


def replicas(ranks: Sequence[Step], name: str) -> list[list[int]]:
    """The ranks that hold each shard of a parameter."""
    groups: dict[tuple[int, ...], list[int]] = {}
    for rank, step in enumerate(ranks):
        groups.setdefault(tuple(step.starts.get(name, ())), []).append(rank)
    return list(groups.values())


def whole(ranks: Sequence[Step]) -> Step:
    """Shards are put together. Of replicas, the first stands for all."""
    step = replace(ranks[0], parts=[x for own in ranks for x in own.parts])
    step.draws = [x for own in ranks for x in own.draws]
    for key in _ARRAYS if len(ranks) > 1 else ():
        tables = [getattr(x, key) for x in ranks]
        joined = {
            name: sum(tables[first].get(name, 0) for first, *_ in replicas(ranks, name))
            for name in tables[0]
        }
        setattr(step, key, joined)
    return step


def renamed(step: Step, aliases: dict[str, str]) -> Step:
    """The trusted command's, under the script's names."""
    own = replace(step, parts=[_renamed(x, aliases) for x in step.parts])
    for key in (*_ARRAYS, "buffers", "sizes", "dtypes", "settings"):
        setattr(own, key, _renamed(getattr(step, key), aliases))
    return own


def _renamed(table: Arrays, aliases: dict[str, str]) -> Arrays:
    return {name: table[alias] for name, alias in aliases.items() if alias in table}
