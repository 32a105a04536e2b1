"""Replaying the optimizer from the target's own weights, gradients and optimizer state."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import partial

import numpy as np

from conformance._core.arrays import blocks
from conformance._core.contract import Array, Setup, Trainer
from conformance._spec.call import TensorCheck
from conformance._spec.conventions import (
    EXACT_CLIP_NORM,
    MOST_NORM_ERROR,
    ONE_RUNNING_NORM,
    Conventions,
    of_update,
    subsets,
)
from conformance._spec.models import model_of
from conformance._spec.optimizers.check import Update, droppable, of_norm, update_check
from conformance._spec.optimizers.equations import CLIP_EPS
from conformance._spec.optimizers.update import (
    choose_clipping,
    optimizer_at,
    state_parts,
    sum_of_squares,
)
from conformance._spec.precision import PRECISIONS


class UpdateReplay:
    """Made before a step, whose optimizer state it copies, and asked for its checks after it."""

    def __init__(self, trainer: Trainer, setup: Setup, count: int) -> None:
        precision = PRECISIONS[setup.dtype]
        self._read, self._setup, self._precision, self._count = (
            trainer.read,
            setup,
            precision,
            count,
        )
        parts = state_parts(optimizer_at(setup, count))
        self._names = model_of(setup).parameters
        self._state = {
            name: [np.array(trainer.read(name, part), order="C") for part in parts]
            for name in self._names
        }
        self._squares: dict[str, float] = {}
        self._doubt = self._running_doubt = self._least_norm = 0.0

    def checks(self, weights: Mapping[str, Array]) -> Iterator[list[TensorCheck]]:
        """For each parameter, the check about its worst block; if wrong, under each convention."""
        if self._setup.clip_norm:
            self._measure_norm()
        running = (ONE_RUNNING_NORM,) * bool(self._setup.clip_norm)
        variants = subsets(of_update(self._setup) + running)[::-1]
        followed: Conventions = ()
        for name in self._names:
            rivals = [self._worst_block(name, weights[name], followed)]
            for variant in (x for x in variants if x != followed and rivals[0].excess() > 1):
                rivals.append(self._worst_block(name, weights[name], variant))
                # A convention, once seen, must hold for the parameters that follow.
                if set(followed) < set(variant) and rivals[-1].excess() <= 1:
                    added = tuple(x for x in variant if x not in followed)
                    rivals, followed = [replace(rivals[0], right_under=added)], variant
                    break
            yield rivals

    def _measure_norm(self) -> None:
        gradient, precision = partial(self._read, part="gradient"), self._precision
        self._squares = {name: sum_of_squares(gradient(name)) for name in self._names}
        self._doubt = of_norm(precision, self._squares, gradient)
        total = sum(self._squares.values())
        lost = sum(droppable(precision, gradient(name), total) for name in self._names)
        self._least_norm = math.sqrt(max(total - lost, 0))
        of_all = precision.of_sum(sum(gradient(name).size for name in self._names))
        self._running_doubt = min((of_all + lost / (total or 1)) / 2, MOST_NORM_ERROR)

    def _worst_block(self, name: str, weight: Array, conventions: Conventions) -> TensorCheck:
        setup, norm = self._setup, math.sqrt(sum(self._squares.values()))
        clipping = choose_clipping(setup, norm, exact=EXACT_CLIP_NORM in conventions)
        optimizer = optimizer_at(setup, self._count, conventions, name)
        others = setup.weight_decay - optimizer.weight_decay
        update = Update(optimizer, self._count, clipping, setup.schedule, others)
        doubt = max(self._doubt, self._running_doubt * (ONE_RUNNING_NORM in conventions))
        # A norm that is surely below the limit scales by exactly 1.
        doubt *= norm * (1 + doubt) + CLIP_EPS > (setup.clip_norm or 0)
        before = (weight, self._read(name, "gradient"), *self._state[name])
        after = [self._read(name), *(self._read(name, part) for part in update.kept)]
        checks = (
            update_check(name, update, self._precision, *block, doubt=doubt)
            for block in blocks(*before, *after)
        )
        worst = max(checks, key=TensorCheck.excess)
        norms = {"own norm": self._squares.get(name, 0) ** 0.5, "least norm": self._least_norm}
        neighbours = {key: np.array(x) for key, x in norms.items()}
        return replace(worst, neighbours={**worst.neighbours, **neighbours})
