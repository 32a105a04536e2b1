"""What a check concludes."""

from collections.abc import Iterable, Sequence
from typing import Literal

import msgspec

from conformance._core.coverage import PHASES, Coverage, best, blunt_phases, worst
from conformance._core.errors import CONFORMS, COULD_NOT_JUDGE, DIFFERS

Phase = Literal["forward", "backward", "update", "buffers", "eval"]
Word = Literal["conforms", "differs", "inconclusive"]


class Finding(msgspec.Struct, frozen=True, kw_only=True):
    """One place that is out of bounds. Steps count from 0; an eval's is the steps before it."""

    step: int
    phase: Phase
    where: str
    error: float
    allowed: float
    cause: str = ""
    context: str = ""
    """What helps to read `where`, such as how much agrees before it."""


def in_order(findings: list[Finding]) -> list[Finding]:
    """As training reaches them. Those of one phase keep their order."""
    return sorted(findings, key=lambda finding: (finding.step, PHASES.index(finding.phase)))


class Curves(msgspec.Struct, frozen=True):
    """Each step's loss, what it was held to, and the relative error allowed."""

    found: list[float]
    against: str = ""
    expected: list[float] = []
    allowed: list[float] = []


class Verdict(msgspec.Struct, kw_only=True):
    target: str
    recipe: str
    check: str
    dtype: str
    against: str
    axes: str = ""
    """Such as "2 ranks, channels-last"."""
    findings: list[Finding] = []
    """The likeliest source first."""
    summary: str = ""
    """What a pass covered, and what it did not."""
    conventions: tuple[str, ...] = ()
    divergences: list[str] = []
    notices: list[str] = []
    curves: Curves | None = None
    layers: dict[str, dict[str, float]] = {}
    """By phase and layer, the largest error as a multiple of its bound."""
    coverage: Coverage = {}
    doubt: str = ""
    """Why finding nothing is no pass: evidence was lost, or no check was sharp."""

    @property
    def differs(self) -> bool:
        return bool(self.findings)

    @property
    def conforms(self) -> bool:
        return not self.findings and not self.doubt

    @property
    def word(self) -> Word:
        return "differs" if self.findings else "inconclusive" if self.doubt else "conforms"


def word_of(verdicts: Sequence[Verdict]) -> Word:
    return worst_word(x.word for x in verdicts)


def worst_word(words: Iterable[Word]) -> Word:
    """Of none, inconclusive."""
    return max(words, key=("conforms", "inconclusive", "differs").index, default="inconclusive")


def exit_status_of(word: Word, allow_inconclusive: bool = False) -> int:
    if word == "inconclusive" and not allow_inconclusive:
        return COULD_NOT_JUDGE
    return DIFFERS if word == "differs" else CONFORMS


def coverage_of(verdicts: Iterable[Verdict]) -> Coverage:
    """Checks of one run add up. Another target or precision is another graph."""
    return worst(best(x.coverage for x in own) for own in _by_run(verdicts))


def demand_sharpness(verdicts: Iterable[Verdict]) -> None:
    """Where all checks of a run together leave a phase blunt, the last of them gets a doubt."""
    for own in _by_run(verdicts):
        coverage = best(x.coverage for x in own)
        if word_of(own) == "conforms" and (phases := blunt_phases(coverage)):
            reasons = (f"{x} was not judged sharply: {coverage[x].why}" for x in phases)
            own[-1].doubt = "; ".join(reasons)


def _by_run(verdicts: Iterable[Verdict]) -> Iterable[list[Verdict]]:
    runs: dict[tuple[str, ...], list[Verdict]] = {}
    for x in verdicts:
        runs.setdefault((x.target, x.recipe, x.dtype, x.axes), []).append(x)
    return runs.values()
