"""What a check concludes."""

from typing import Literal

import msgspec

Phase = Literal["forward", "backward", "update", "buffers", "eval"]
_ORDER = ("forward", "buffers", "backward", "update", "eval")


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
    return sorted(findings, key=lambda finding: (finding.step, _ORDER.index(finding.phase)))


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

    @property
    def conforms(self) -> bool:
        return not self.findings
