"""Replaying the optimizer from the target's own weights, gradients and velocities."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from conformance._contract import Trainer
from conformance._reference.network import PARAMETERS
from conformance._reference.optimizer import SGD, blocks
from conformance._replay.bounds import Bounds
from conformance._replay.claim import Call, Claim

if TYPE_CHECKING:
    from conformance._contract import Array


@dataclass(frozen=True)
class Update:
    """The reference's update as a function, with the new weight and velocity as its two rows."""

    optimizer: SGD

    def apply(self, weight: Array, gradient: Array, velocity: Array) -> Any:
        result = np.array([weight, velocity], np.float64)
        self.optimizer.update(result[0], gradient, result[1])
        return result if self.optimizer.momentum else result[:1]


def replay_update(
    trainer: Trainer,
    optimizer: SGD,
    bounds: Bounds,
    weights: Mapping[str, Array],
    velocities: Mapping[str, Array],
) -> Iterator[Claim]:
    """For each parameter, the claim about its worst block."""
    for name in PARAMETERS:
        after = [trainer.read(name)]
        after += [trainer.read(name, "velocity")] if optimizer.momentum else []
        before = (weights[name], trainer.read(name, "gradient"), velocities[name])
        claims = (
            update_claim(name, optimizer, bounds, *block) for block in blocks(*before, *after)
        )
        yield max(claims, key=Claim.excess)


def update_claim(
    name: str, sgd: SGD, bounds: Bounds, w: Array, g: Array, v: Array, *after: Array
) -> Claim:
    call = Call(Update(sgd), "apply", {"weight": w, "gradient": g, "velocity": v})
    size = np.abs(w)
    velocity = np.abs(g) + sgd.momentum * np.abs(v) + sgd.weight_decay * size
    velocity = bounds.few * velocity + bounds.tiny
    allowed = [3 * bounds.unit * size + 2 * sgd.learning_rate * velocity + bounds.tiny, velocity]
    what = "new value and velocity" if sgd.momentum else "new value"
    return Claim(
        "update", name, what, np.array(after), call(), np.array(allowed[: len(after)]), call
    )
