"""The two sides of a comparison, and what it found."""

from __future__ import annotations

from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

import msgspec
import numpy as np

from conformance._core.contract import Array
from conformance._core.coverage import Coverage, Phase
from conformance._core.verdict import Finding, Verdict, Word, worst_word
from conformance._io.logs.history import History, NotFinite
from conformance._io.logs.names import is_validation
from conformance._io.logs.steps import Series
from conformance._io.recipes.schema import Recipe
from conformance._io.runs.run import RunInfo
from conformance._judge.steps import NOT_FINITE
from conformance._spec.conventions import Conventions
from conformance._training.checks import first_loss


@dataclass(frozen=True)
class GoldenLosses:
    """A golden's losses and their envelopes."""

    name: str
    digests: tuple[str, str]
    losses: dict[Conventions, list[float]]
    bounds: dict[str, list[float]]
    recipe: Recipe | None

    def expected(self, conventions: Conventions) -> Array:
        return np.array(self.losses.get(conventions, self.losses[()]))


@dataclass
class Side:
    history: History
    folder: Path | None = None
    info: RunInfo | None = None
    golden_losses: GoldenLosses | None = None
    verdicts: list[Verdict] = field(default_factory=list)

    @property
    def judged(self) -> bool:
        """Whether its tensors were."""
        return any(verdict.check != first_loss.CHECK for verdict in self.verdicts)

    @property
    def conventions(self) -> Conventions:
        return max((verdict.conventions for verdict in self.verdicts), key=len, default=())


class Tolerance(msgspec.Struct, kw_only=True, omit_defaults=True):
    """A recipe's envelope, or else `rtol` and `atol`."""

    recipe: str = ""
    dtype: str = ""
    rtol: float = -1.0
    atol: float = -1.0

    def __str__(self) -> str:
        if self.recipe:
            return f"the {self.dtype} envelope of {self.recipe}"
        return f"rtol {self.rtol:g} and atol {self.atol:g}"


@dataclass(frozen=True)
class SeriesPair:
    """One figure of both sides, at the same steps."""

    a: Series
    b: Series
    allowed: Array
    """Without the rounding of printed digits. Infinite where only a NaN would count."""

    @classmethod
    def unjudged(cls, a: Series, b: Series) -> SeriesPair:
        return cls(a, b, np.full(len(a), np.inf))

    @cached_property
    def difference(self) -> Array:
        with np.errstate(all="ignore"):
            return np.asarray(np.abs(self.a.values - self.b.values))

    @property
    def rounding(self) -> Array:
        return np.asarray(self.a.rounding + self.b.rounding)

    @cached_property
    def bound(self) -> Array:
        # Reading a decimal rounds once more, and must not tip an exact half digit.
        return np.asarray(self.allowed + self.rounding * (1 + 1e-6))

    @cached_property
    def outside(self) -> Array:
        return np.asarray(~np.isfinite(self.difference) | ~(self.difference <= self.bound))

    def take(self, rows: slice) -> SeriesPair:
        return SeriesPair(self.a.take(rows), self.b.take(rows), self.allowed[rows])

    def finding(self, where: str, phase: Phase) -> Finding | None:
        if not self.outside.any():
            return None
        first = int(self.outside.argmax())
        finite = np.isfinite(self.difference[first])
        values = f"A has {self.a.values[first]:.9g}, B has {self.b.values[first]:.9g}"
        return Finding(
            step=int(self.a.steps[first]),
            phase=phase,
            where=where,
            error=float(self.difference[first]) if finite else np.inf,
            allowed=float(self.bound[first]) if finite else 0.0,
            cause="" if finite else NOT_FINITE,
            context=f"{values}; {self.outside.sum():,} of {len(self.a):,} are out of bounds",
        )


def _elsewhere(side: str, found: NotFinite) -> Finding:
    """A NaN counts even in a loss that is not compared."""
    held_out = is_validation(found.name)
    return Finding(
        step=found.step,
        phase="eval" if held_out else "forward",
        where="validation loss" if held_out else "passed-over loss",
        error=np.inf,
        allowed=0.0,
        cause=NOT_FINITE,
        context=f"`{found.name}` in {side}, {found.place}",
    )


@dataclass(frozen=True, kw_only=True)
class Comparison:
    histories: tuple[History, History]
    infos: tuple[RunInfo | None, RunInfo | None]
    tolerance: Tolerance
    losses: SeriesPair
    tracks: dict[str, SeriesPair]
    """The other figures that both sides have."""
    parameter_difference: Series | None
    verdicts: list[Verdict]
    """Of the sides that are runs, on their tensors."""
    notes: list[str]
    coverage: Coverage

    @cached_property
    def findings(self) -> list[Finding]:
        found = [self.losses.finding("loss", "forward")]
        if held_out := self.tracks.get("validation loss"):
            found.append(held_out.finding("validation loss", "eval"))
        findings = [finding for finding in found if finding]
        if not any(finding.cause == NOT_FINITE for finding in findings):
            sides = zip("AB", self.histories, strict=True)
            findings += [_elsewhere(side, x.not_finite) for side, x in sides if x.not_finite]
        return findings

    @property
    def looks_like_drift(self) -> bool:
        """Both runs had the same settings and inputs, started alike, and pass replay."""
        a, b = self.infos
        if not a or not b or self.tolerance.recipe or self.losses.outside[0]:
            return False
        replayed = all(any(x.check == "replay" for x in info.verdicts) for info in (a, b))
        same = (a.recipe_digest, a.inputs_digest) == (b.recipe_digest, b.inputs_digest)
        return (
            same and replayed and a.finite and b.finite and all(x.conforms for x in self.verdicts)
        )

    @property
    def word(self) -> Word:
        own: Word = "differs" if self.findings else "conforms"
        return worst_word([own, *(verdict.word for verdict in self.verdicts)])

    @property
    def conforms(self) -> bool:
        return self.word == "conforms"
