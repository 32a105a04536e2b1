"""Learning-rate schedules, in closed form."""

import math
from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class Schedule:
    """A linear warm-up, and then `name`'s curve, whose steps count from the warm-up's end."""

    learning_rate: float
    name: str = "constant"
    """Or "step": times `factor` every `period` steps; or "cosine": to `minimum` in `period`."""
    period: int = 1
    factor: float = 0.1
    minimum: float = 0.0
    warm_up_steps: int = 0
    warm_up_start: float = 0.1
    """The first step's share of the learning rate."""

    def rate(self, step: int) -> float:
        if step < self.warm_up_steps:
            rise = (1 - self.warm_up_start) * step / self.warm_up_steps
            return self.learning_rate * (self.warm_up_start + rise)
        step -= self.warm_up_steps
        if self.name == "step":
            return self.learning_rate * self.factor ** (step // self.period)
        if self.name == "cosine":
            share = (1 + math.cos(math.pi * step / self.period)) / 2
            return self.minimum + (self.learning_rate - self.minimum) * share
        return self.learning_rate
