"""Replaying the optimizer from the target's own weights, gradients and optimizer state."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from conformance._core.arrays import Array
from conformance._core.contract import Part, Setup, Trainer
from conformance._spec.call import Call, TensorCheck
from conformance._spec.conventions import (
    EXACT_CLIP_NORM,
    OF_UPDATES,
    Conventions,
    effective,
    subsets,
)
from conformance._spec.models.network import PARAMETERS
from conformance._spec.optimizers import bounds as update_bounds
from conformance._spec.optimizers.equations import SGD, blocks
from conformance._spec.optimizers.update import (
    Clipping,
    Optimizer,
    choose_clipping,
    optimizer_at,
    state_parts,
    sum_of_squares,
)
from conformance._worker.replay.bounds import Bounds


@dataclass(frozen=True)
class Update:
    """The reference's update as a function, with the new weight and state as its rows."""

    optimizer: Optimizer
    count: int = 0
    """The steps taken before this one."""
    clipping: Clipping | None = None
    """What the gradient has been through before `apply` gets it."""
    schedule: tuple[float, ...] = ()
    """Every step's rate, for diagnosis. This step's is the optimizer's."""

    @property
    def kept(self) -> tuple[Part, ...]:
        """SGD without momentum need not keep a velocity."""
        stateless = isinstance(self.optimizer, SGD) and not self.optimizer.momentum
        return () if stateless else state_parts(self.optimizer)

    def apply(self, *arguments: Array) -> Any:
        """From the weight, the gradient, and SGD's velocity or Adam's mean and square."""
        rows = self.optimizer.step(self.count, *(np.asarray(x, np.float64) for x in arguments))
        return np.array(rows[: 1 + len(self.kept)])


class UpdateReplay:
    """Made before a step, whose optimizer state it copies, and asked for its claims after it."""

    def __init__(self, trainer: Trainer, setup: Setup, bounds: Bounds, count: int) -> None:
        self._read, self._setup, self._bounds, self._count = trainer.read, setup, bounds, count
        parts = state_parts(optimizer_at(setup, count))
        self._state = {
            name: [np.array(trainer.read(name, part), order="C") for part in parts]
            for name in PARAMETERS
        }
        self._squares: dict[str, float] = {}
        self._doubt = self._least_norm = 0.0

    def claims(self, weights: Mapping[str, Array]) -> Iterator[list[TensorCheck]]:
        """For each parameter, the claim about its worst block; if wrong, under each convention."""
        if self._setup.clip_norm:
            self._measure_norm()
        variants = subsets(effective(OF_UPDATES, self._setup))[::-1]
        followed: Conventions = ()
        for name in PARAMETERS:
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
        gradient, bounds = partial(self._read, part="gradient"), self._bounds
        self._squares = {name: sum_of_squares(gradient(name)) for name in PARAMETERS}
        self._doubt = update_bounds.of_norm(bounds, self._squares, gradient)
        total = sum(self._squares.values())
        lost = sum(update_bounds.droppable(bounds, gradient(name), total) for name in PARAMETERS)
        self._least_norm = math.sqrt(max(total - lost, 0))

    def _worst_block(self, name: str, weight: Array, conventions: Conventions) -> TensorCheck:
        setup, norm = self._setup, math.sqrt(sum(self._squares.values()))
        clipping = choose_clipping(setup, norm, exact=EXACT_CLIP_NORM in conventions)
        optimizer = optimizer_at(setup, self._count, conventions)
        update = Update(optimizer, self._count, clipping, setup.schedule)
        # A norm that is surely below the limit scales by exactly 1.
        doubt = self._doubt if norm * (1 + self._doubt) + 1e-6 > (setup.clip_norm or 0) else 0.0
        before = (weight, self._read(name, "gradient"), *self._state[name])
        after = [self._read(name), *(self._read(name, part) for part in update.kept)]
        claims = (
            update_claim(name, update, self._bounds, *block, doubt=doubt)
            for block in blocks(*before, *after)
        )
        worst = max(claims, key=TensorCheck.excess)
        norms = {"own norm": self._squares.get(name, 0) ** 0.5, "least norm": self._least_norm}
        neighbours = {key: np.array(x) for key, x in norms.items()}
        return replace(worst, neighbours={**worst.neighbours, **neighbours})


def update_claim(
    name: str, update: Update | Optimizer, bounds: Bounds, *arrays: Array, doubt: float = 0.0
) -> TensorCheck:
    """`arrays` are the weight, the unclipped gradient and the state; then the target's results."""
    if not isinstance(update, Update):
        update = Update(update)
    optimizer, names = update.optimizer, ("weight", "gradient", *state_parts(update.optimizer))
    before, after = list(arrays[: len(names)]), arrays[len(names) :]
    if update.clipping:
        before[1] = update.clipping(before[1].astype(np.float64))
    call = Call(update, "apply", dict(zip(names, before, strict=True)))
    expected = call()
    if isinstance(optimizer, SGD):
        allowed = update_bounds.of_sgd(bounds, optimizer, update.count, doubt, *before)
    else:
        allowed = update_bounds.of_adam(bounds, optimizer, update.count, doubt, before, expected)
    what = ", ".join(("new value", *update.kept))
    return TensorCheck(
        "update",
        name,
        " and ".join(what.rsplit(", ", 1)),
        np.array(after),
        expected,
        np.array(allowed[: len(after)]),
        call,
        {"unclipped": arrays[1]},
    )
