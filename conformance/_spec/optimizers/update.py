"""What a setup asks of each step's update: which equations, at what rate, after what clipping."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from conformance._core.arrays import blocks, wide_blocks
from conformance._core.contract import Array, Part, Setup
from conformance._spec.conventions import (
    DAMPED_FIRST_STEP,
    EXACT_CLIP_NORM,
    FLOAT32_ADAM_SCALARS,
    Conventions,
)
from conformance._spec.optimizers.equations import SGD, Adam, clip_factor


class Float32ScalarAdam(Adam):
    """Adam with every number that depends on the settings alone worked out in float32."""

    def step(
        self, count: int, weight: Any, gradient: Any, mean: Any, square: Any
    ) -> tuple[Any, ...]:
        _, mean, square = super().step(count, weight, gradient, mean, square)
        first, second = (np.float32(1 - beta ** (count + 1)) for beta in (self.beta1, self.beta2))
        rate = np.float32(self.learning_rate)
        shrink = float(rate * np.float32(self.weight_decay)) if self.decoupled else 0.0
        direction = mean / (square**0.5 / float(np.sqrt(second)) + self.eps)
        return weight - float(rate / first) * direction - shrink * weight, mean, square


@dataclass(frozen=True)
class NormClipping:
    limit: float
    norm: float
    """Of all gradients together."""
    exact: bool = False

    def __call__(self, gradient: Array) -> Any:
        return float(clip_factor(self.norm, self.limit, exact=self.exact)) * gradient


@dataclass(frozen=True)
class ValueClipping:
    limit: float

    def __call__(self, gradient: Array) -> Any:
        return gradient.clip(-self.limit, self.limit)


Optimizer = SGD | Adam
Clipping = NormClipping | ValueClipping


def optimizer_at(
    setup: Setup, count: int, conventions: Conventions = (), parameter: str = ""
) -> Optimizer:
    rate, decay = setup.rate(count), 0.0 if parameter in setup.no_decay else setup.weight_decay
    if setup.optimizer == "sgd":
        damped = DAMPED_FIRST_STEP in conventions
        return SGD(rate, setup.momentum, decay, setup.dampening, setup.nesterov, damped)
    adam = Float32ScalarAdam if FLOAT32_ADAM_SCALARS in conventions else Adam
    return adam(rate, setup.beta1, setup.beta2, setup.eps, decay, setup.optimizer == "adamw")


def state_parts(optimizer: Optimizer) -> tuple[Part, ...]:
    """What it keeps for each parameter, in the order in which `step` takes and returns it."""
    return ("velocity",) if isinstance(optimizer, SGD) else ("mean", "square")


def choose_clipping(setup: Setup, norm: float, *, exact: bool) -> Clipping | None:
    if setup.clip_norm:
        return NormClipping(setup.clip_norm, norm, exact)
    return ValueClipping(setup.clip_value) if setup.clip_value else None


def sum_of_squares(gradient: Array) -> float:
    return sum(float((block * block).sum()) for block in wide_blocks(gradient))


def update_in_place(
    setup: Setup,
    count: int,
    gradients: Mapping[str, Array],
    kept: Mapping[str, Sequence[Array]],
    conventions: Conventions = (),
) -> None:
    """For each name in `gradients`, `kept` has the weight and then its `state_parts`."""
    norm = math.sqrt(sum(map(sum_of_squares, gradients.values()))) if setup.clip_norm else 0.0
    clip = choose_clipping(setup, norm, exact=EXACT_CLIP_NORM in conventions)
    for name, gradient in gradients.items():
        optimizer = optimizer_at(setup, count, conventions, name)
        for g, *old in blocks(gradient, *kept[name]):
            new = optimizer.step(count, old[0], clip(g) if clip else g, *old[1:])
            for block, result in zip(old, new, strict=True):
                block[:] = result
