"""What a side of a comparison may be: a run, a recipe's golden, or a loss log."""

from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from conformance._core.arrays import Array
from conformance._core.verdict import Verdict
from conformance._io.logs.history import History
from conformance._io.recipes.schema import Recipe
from conformance._io.runs.run import RunInfo
from conformance._spec.conventions import Conventions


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
        return bool(self.verdicts)

    @property
    def conventions(self) -> Conventions:
        return max((verdict.conventions for verdict in self.verdicts), key=len, default=())
