"""How sharply each phase of training was judged."""

from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass
from typing import Literal

from conformance._core.axes import MIXED

Phase = Literal["forward", "buffers", "backward", "update", "eval"]
PHASES: tuple[Phase, ...] = ("forward", "buffers", "backward", "update", "eval")
NOT_LOOKED_AT = "no check looked at it"


@dataclass(frozen=True, kw_only=True)
class Covered:
    """One phase's tensors, counted by how they were judged."""

    sharp: int = 0
    loose: int = 0
    unjudged: int = 0
    resolution: float | None = None
    """Scaling any judged tensor by so much fails. None if that is not known."""
    check: str = ""
    why: str = ""
    """Unless all are sharp: what kept the others from it."""

    @property
    def is_sharp(self) -> bool:
        return self.sharp > 0 and not self.loose and not self.unjudged


Coverage = dict[str, Covered]
"""By phase. A check leaves out the phases that it does not look at."""


def sharp_error(dtype: str) -> float:
    """A tensor is judged sharply if a relative error of this size fails."""
    return 0.1 if dtype in MIXED or dtype.startswith("float8") else 0.001


def as_stored(check: str, coverage: Coverage) -> Coverage:
    """A stored result of these checks that has none still looked at every phase."""
    if coverage or check not in ("meaning", "precision", "replay", "modes"):
        return coverage
    why = "the release that judged it did not record its coverage"
    return dict.fromkeys(PHASES, Covered(check=check, why=why))


def best(coverages: Iterable[Coverage]) -> Coverage:
    """Of several checks of one run: each phase as the sharpest of them saw it."""
    given = list(coverages)
    return {
        phase: max((x[phase] for x in given if phase in x), key=_quality, default=_unseen())
        for phase in PHASES
    }


def worst(coverages: Iterable[Coverage]) -> Coverage:
    """Of several runs: each phase as it was seen in the run that showed the least of it."""
    given = list(coverages)
    return {
        phase: min((x.get(phase, _unseen()) for x in given), key=_quality, default=_unseen())
        for phase in PHASES
    }


def added(coverages: Iterable[Coverage]) -> Coverage:
    """Of checks that each ask something else, so that all of them must be sharp."""
    phases: dict[str, list[Covered]] = {}
    for phase, x in (pair for coverage in coverages for pair in coverage.items()):
        phases.setdefault(phase, []).append(x)
    return {
        phase: Covered(
            sharp=sum(x.sharp for x in own),
            loose=sum(x.loose for x in own),
            unjudged=sum(x.unjudged for x in own),
            resolution=_coarsest_resolution(own),
            check=own[0].check,
            why="; ".join(dict.fromkeys(x.why for x in own if x.loose or x.unjudged))
            or ("" if any(x.sharp for x in own) else own[0].why),
        )
        for phase, own in phases.items()
    }


def _coarsest_resolution(parts: Sequence[Covered]) -> float | None:
    resolutions = [x.resolution for x in parts if x.sharp]
    known = [x for x in resolutions if x is not None]
    return max(known) if known and len(known) == len(resolutions) else None


def blunt_phases(coverage: Coverage) -> list[str]:
    """Those that stand in the way of "conforms". Buffers count if the model has any."""
    buffers = coverage.get("buffers", _unseen())
    needed = {"forward", "backward", "update"} | (
        {"buffers"} if buffers.loose or buffers.unjudged else set()
    )
    return [x for x in PHASES if x in needed and not coverage.get(x, _unseen()).is_sharp]


def _unseen() -> Covered:
    return Covered(why=NOT_LOOKED_AT)


def _quality(covered: Covered) -> tuple[bool, float, float, float]:
    total = covered.sharp + covered.loose + covered.unjudged or 1
    resolution = 1.0 if covered.resolution is None else covered.resolution
    return covered.is_sharp, covered.sharp / total, covered.loose / total, -resolution


def combined(of_runs: Iterable[tuple[Hashable, Coverage]]) -> Coverage:
    """Each phase counts as in a run's sharpest check, and then as in the loosest run."""
    runs: dict[Hashable, list[Coverage]] = {}
    for run, coverage in of_runs:
        runs.setdefault(run, []).append(coverage)
    return worst(map(best, runs.values()))
