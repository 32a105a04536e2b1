"""What comparing recorded steps concludes, and the arithmetic that both comparisons need."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Literal

import numpy as np

from conformance._audit.worker.record import Arrays, Step
from conformance._core.contract import Array
from conformance._core.coverage import Coverage, Covered
from conformance._core.text import some
from conformance._core.verdict import AuditFinding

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
    _counts: Counter[tuple[str, str]] = field(default_factory=Counter)
    _reasons: dict[tuple[str, str], dict[str, None]] = field(default_factory=dict)

    def passed(self, phase: str) -> None:
        self._counts[phase, "sharp"] += 1

    def blunt(self, phase: str, how: str, why: str, name: str = "") -> None:
        """`how` is "loose" or "unjudged"."""
        self._counts[phase, how] += 1
        self._reasons.setdefault((phase, why), {})[name] = None

    @property
    def coverage(self) -> Coverage:
        found = {}
        for phase in dict.fromkeys(phase for phase, _ in self._counts):
            reasons = (
                why + f" ({some(names, 2)})" * any(names)
                for (own, why), names in self._reasons.items()
                if own == phase
            )
            counts = (self._counts[phase, how] for how in ("sharp", "loose", "unjudged"))
            sharp, loose, unjudged = counts
            why = some(reasons, 3, "; ")
            found[phase] = Covered(
                sharp=sharp, loose=loose, unjudged=unjudged, check="audit", why=why
            )
        return found


def norm(values: Array | float) -> float:
    """Infinite if any is not finite."""
    size = float(np.linalg.norm(np.asarray(values, np.float64)))
    return size if np.isfinite(size) else np.inf


def share(part: float, size: float) -> float:
    return part / size if 0 < size < np.inf else np.inf if part else 0.0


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


def how_many(wrong: Sequence[str], names: Iterable[str]) -> str:
    """In a backward pass, the last one is the nearest to the source."""
    count = len(list(names))
    if len(wrong) == count:
        return f"all {count} parameters differ" * (count > 1)
    last = f", up to {wrong[-1]}" * (len(wrong) > 1)
    return f"{len(wrong)} of {count} parameters differ{'s' * (len(wrong) == 1)}{last}"
