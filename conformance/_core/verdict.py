"""What a check concludes."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Literal

from conformance._core.coverage import PHASES, Coverage, Phase, best, blunt_phases, combined
from conformance._core.errors import CONFORMS, COULD_NOT_JUDGE, DIFFERS

Word = Literal["conforms", "differs", "inconclusive"]
THE_GOLDEN = "the golden"
MOVED, BROKEN = "moved, still conforms", "no longer conforms"
"""What the pin check says of a library upgrade."""


@dataclass(frozen=True, kw_only=True)
class Finding:
    """One place that is out of bounds. Steps count from 0; an eval's is the steps before it."""

    step: int
    phase: Phase
    where: str
    error: float
    allowed: float
    cause: str = ""
    context: str = ""
    """What helps to read `where`, such as how much agrees before it."""


@dataclass(frozen=True, kw_only=True)
class UntappedFinding(Finding):
    """It shows only in the graph that trains, where no tap can place it."""


@dataclass(frozen=True, kw_only=True)
class AuditFinding(Finding):
    operator: str = ""
    source: str = ""
    """The user's file and line."""
    accept: str = ""
    """The flag with which it would not fail."""
    needs_strides: bool = False
    """The call is right on contiguous tensors."""


def in_order(findings: list[Finding]) -> list[Finding]:
    """As training reaches them. Those of one phase keep their order."""
    return sorted(findings, key=lambda finding: (finding.step, PHASES.index(finding.phase)))


@dataclass(frozen=True)
class Curves:
    """Each step's loss, what it was held to, and the relative error allowed."""

    found: list[float]
    against: str = ""
    expected: list[float] = field(default_factory=list)
    allowed: list[float] = field(default_factory=list)


@dataclass(kw_only=True)
class Verdict:
    target: str
    recipe: str
    check: str
    dtype: str
    against: str
    axes: str = ""
    """Such as "2 ranks, channels-last"."""
    findings: list[Finding] = field(default_factory=list)
    """The likeliest source first."""
    summary: str = ""
    """What a pass covered, and what it did not."""
    conventions: tuple[str, ...] = ()
    divergences: list[str] = field(default_factory=list)
    notices: list[str] = field(default_factory=list)
    curves: Curves | None = None
    layers: dict[str, dict[str, float]] = field(default_factory=dict)
    """By phase and layer, the largest error as a multiple of its bound."""
    coverage: Coverage = field(default_factory=dict)
    doubt: str = ""
    """Why finding nothing is no pass: evidence was lost, or no check was sharp."""

    @property
    def run(self) -> tuple[str, ...]:
        """Another target or precision is another graph."""
        return self.target, self.recipe, self.dtype, self.axes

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
    return combined((x.run, x.coverage) for x in verdicts)


def demand_sharpness(verdicts: Sequence[Verdict]) -> None:
    """Where all checks of a run together leave a phase blunt, the last of them gets a doubt."""
    for run in {x.run for x in verdicts}:
        own = [x for x in verdicts if x.run == run]
        coverage = best(x.coverage for x in own)
        if word_of(own) == "conforms" and (phases := blunt_phases(coverage)):
            reasons = (f"{x} was not judged sharply: {coverage[x].why}" for x in phases)
            own[-1].doubt = "; ".join(reasons)
