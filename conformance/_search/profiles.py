"""How long a search goes on."""

import math
import secrets
from dataclasses import dataclass

from conformance._core.contract import Target
from conformance._core.errors import CannotJudge

DEEP_SECONDS = 120.0


@dataclass(frozen=True)
class Profile:
    name: str
    seed: int
    seconds: float = 0.0
    """Of random search for each operator, after every pair of options has been tried."""

    def most_planned(self, target: Target) -> float:
        """How many graphs may be compiled for the pairs of an operator that needs one for each."""
        return 2 if target.slow and self.name == "quick" else math.inf

    def least_random(self, target: Target) -> int:
        return 0 if target.static else 60

    def shrink_seconds(self, target: Target) -> float:
        """For all the failures of one operator together."""
        return (120.0 if target.slow else 60.0) * (1 if self.name == "quick" else 5)


def make_profile(name: str, seed: int | None, seconds: float | None) -> Profile:
    deep = name == "deep"
    if seconds is not None and not 0 <= seconds < math.inf:
        raise CannotJudge("--ops-seconds must be a finite number, and not below zero.")
    return Profile(
        name,
        secrets.randbelow(10**6) * deep if seed is None else seed,
        DEEP_SECONDS * deep if seconds is None else seconds,
    )
