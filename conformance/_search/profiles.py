"""How long a search goes on."""

import math
from dataclasses import dataclass

from conformance._contract import Target

DEEP_SECONDS = 120.0


@dataclass(frozen=True)
class Profile:
    name: str
    seed: int
    seconds: float = 0.0
    """Of random search for each operator, after every pair of options has been tried."""

    def most_planned(self, target: Target) -> float:
        """How many graphs may be compiled for the pairs of one operator."""
        return 2 if target.slow and self.name == "quick" else math.inf

    def least_random(self, target: Target) -> int:
        return 0 if target.static else 60

    def shrink_seconds(self, target: Target) -> float:
        return 300.0 if target.slow else 90.0
