"""Counting how sharply the tensors or calls of each phase were judged."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field

from conformance._core.coverage import PHASES, Coverage, Covered, sharp_error
from conformance._core.text import some

_MOST_NAMED, _MOST_REASONS = 2, 5


@dataclass
class _Phase:
    counts: Counter[str] = field(default_factory=Counter)
    resolution: float = 0.0
    """The coarsest."""
    reasons: dict[str, dict[str, None]] = field(default_factory=dict)
    """Each with the names that it holds for."""
    names: dict[str, None] = field(default_factory=dict)


class Tally:
    def __init__(self, dtype: str = "float32") -> None:
        self.dtype, self._phases = dtype, dict[str, _Phase]()

    @property
    def names(self) -> dict[str, list[str]]:
        """By phase, all that were entered."""
        return {phase: list(x.names) for phase, x in self._phases.items()}

    def judged(
        self, phase: str, resolution: float, why: str = "", name: str = "", dtype: str = ""
    ) -> bool:
        """Returns whether that is sharp. `why` says what may have kept it from that."""
        is_sharp = 0 <= resolution <= sharp_error(dtype or self.dtype)
        own = self._enter(phase, "sharp" if is_sharp else "loose", why, name)
        own.resolution = max(own.resolution, resolution if resolution >= 0 else 1.0)
        return is_sharp

    def missed(self, phase: str, why: str, name: str = "") -> None:
        self._enter(phase, "unjudged", why, name)

    def complete(self, phase: str, names: Iterable[str], why: str) -> None:
        """Those of `names` that have not been entered were missed."""
        for name in names:
            if phase not in self._phases or name not in self._phases[phase].names:
                self.missed(phase, why, name)

    def _enter(self, phase: str, how: str, why: str, name: str) -> _Phase:
        own, names = self._phases.setdefault(phase, _Phase()), {name: None} if name else {}
        own.counts[how] += 1
        own.names |= names
        if how != "sharp":
            own.reasons.setdefault(why, {}).update(names)
        return own

    def coverage(self, check: str, phases: Iterable[str] = ()) -> Coverage:
        """Of the phases with an entry, and of `phases` in any case."""
        found, wanted = dict[str, Covered](), set(phases)
        for phase in PHASES:
            if own := self._phases.get(phase):
                found[phase] = _covered(own, check)
            elif phase in wanted:
                found[phase] = Covered(check=check, why="the model has none")
        return found


def _covered(own: _Phase, check: str) -> Covered:
    reasons = (
        f"{why} ({some(names, _MOST_NAMED)})" if names else why
        for why, names in own.reasons.items()
    )
    is_known = own.resolution < 1 and own.counts["sharp"] + own.counts["loose"]
    return Covered(
        sharp=own.counts["sharp"],
        loose=own.counts["loose"],
        unjudged=own.counts["unjudged"],
        resolution=float(f"{own.resolution:.2g}") if is_known else None,
        check=check,
        why=some(reasons, _MOST_REASONS, "; "),
    )
