"""Optimizers and gradient clipping, as torch defines them.

Each equation is a pure function of plain arithmetic, so it applies to arrays and to numbers that
carry their rounding error alike. `count` is the number of steps taken before this one.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np

CLIP_EPS = 1e-6
"""What PyTorch adds to the norm that it clips by."""


@dataclass(frozen=True)
class SGD:
    """velocity = momentum velocity + gradient + decay weight; weight -= rate velocity."""

    learning_rate: float
    momentum: float
    weight_decay: float
    dampening: float = 0.0
    nesterov: bool = False
    damped_first_step: bool = False

    def step(self, count: int, weight: Any, gradient: Any, velocity: Any) -> tuple[Any, ...]:
        gradient = gradient + self.weight_decay * weight
        damped = self.momentum and self.dampening and (count or self.damped_first_step)
        fresh = (1 - self.dampening) * gradient if damped else gradient
        velocity = self.momentum * velocity + fresh
        direction = gradient + self.momentum * velocity if self.nesterov else velocity
        return weight - self.learning_rate * direction, velocity


@dataclass(frozen=True)
class Adam:
    """weight -= rate mean / (sqrt(square) + eps), of the gradient's unbiased running averages."""

    learning_rate: float
    beta1: Any
    beta2: Any
    eps: float
    weight_decay: float
    decoupled: bool = False
    """AdamW: the weight shrinks by itself, and the averages never see the decay."""

    def step(
        self, count: int, weight: Any, gradient: Any, mean: Any, square: Any
    ) -> tuple[Any, ...]:
        if self.decoupled:
            weight = weight * (1 - self.learning_rate * self.weight_decay)
        else:
            gradient = gradient + self.weight_decay * weight
        mean = self.beta1 * mean + (1 - self.beta1) * gradient
        square = self.beta2 * square + (1 - self.beta2) * gradient**2
        first, second = (1 - beta ** (count + 1) for beta in (self.beta1, self.beta2))
        direction = mean / ((square / second) ** 0.5 + self.eps)
        return weight - self.learning_rate / first * direction, mean, square


def clip_factor(norm: Any, limit: float, *, exact: bool = False) -> Any:
    """What all gradients are scaled by, given their joint norm."""
    return limit / np.maximum(norm if exact else norm + CLIP_EPS, limit)


def clip_value(gradient: Any, limit: float) -> Any:
    return -np.maximum(-np.maximum(gradient, -limit), -limit)
