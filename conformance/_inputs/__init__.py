"""Turns a recipe into inputs that are the same bytes on every machine.

Only `RandomState`'s frozen integer and uniform streams and exactly rounded arithmetic are used:
no `log` or `exp`, whose last bit depends on the C library.
"""

from __future__ import annotations

import hashlib
import math
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from conformance._contract import Setup
from conformance._inputs.pictures import crop_batches
from conformance._recipes import Recipe
from conformance._reference.network import tensor_shapes
from conformance._reference.schedule import Schedule

if TYPE_CHECKING:
    from conformance._contract import Array


@dataclass(frozen=True)
class Inputs:
    weights: dict[str, Array]
    batches: dict[str, Array]
    """``images`` and ``labels`` with a leading step axis; ``eval_images`` and ``eval_labels``."""

    def digest(self) -> str:
        digest = hashlib.sha256()
        for name, array in (self.weights | self.batches).items():
            digest.update(f"{name}{array.shape}".encode())
            digest.update(np.ascontiguousarray(array, array.dtype.newbyteorder("<")).data)
        return digest.hexdigest()[:16]

    def save(self, folder: Path) -> None:
        """In a form that a worker reads with NumPy alone."""
        for name, arrays in (("weights", self.weights), ("batches", self.batches)):
            np.savez(folder / f"{name}.npz", **arrays)  # type: ignore[arg-type]


def make_inputs(recipe: Recipe) -> Inputs:
    return Inputs(_initial_weights(recipe), crop_batches(recipe))


def make_setup(recipe: Recipe, *, mode: str, dtype: str, device: str, threads: int) -> Setup:
    """Round each scalar to float32, because some frameworks store them so."""
    optimizer = recipe.optimizer
    return Setup(
        mode=mode,
        dtype=dtype,
        device=device,
        threads=threads,
        classes=recipe.model.classes,
        image_size=recipe.data.image_size,
        bn_eps=_float32(recipe.model.bn_eps),
        bn_momentum=_share(recipe.model.bn_momentum),
        learning_rate=_float32(optimizer.learning_rate),
        momentum=_float32(optimizer.momentum),
        weight_decay=_float32(optimizer.weight_decay),
        optimizer=optimizer.name,
        dampening=_share(optimizer.dampening),
        nesterov=optimizer.nesterov,
        beta1=_share(optimizer.beta1),
        beta2=_share(optimizer.beta2),
        eps=_float32(optimizer.eps),
        implementation=optimizer.implementation,
        clip_norm=optimizer.clip_norm and _float32(optimizer.clip_norm),
        clip_value=optimizer.clip_value and _float32(optimizer.clip_value),
        schedule=scheduled_rates(recipe),
    )


def scheduled_rates(recipe: Recipe) -> tuple[float, ...]:
    """Each step's learning rate, or nothing if the recipe has no schedule."""
    if not (settings := recipe.schedule.choices()):
        return ()
    given: dict[str, Any] = {"period": recipe.steps - recipe.schedule.warm_up_steps, **settings}
    schedule = Schedule(learning_rate=recipe.optimizer.learning_rate, **given)
    return tuple(_float32(schedule.rate(step)) for step in range(recipe.steps))


def _float32(value: float) -> float:
    return float(np.float32(value))


def _share(value: float) -> float:
    """Some store a share and some its complement: this value makes both exact in float32."""
    return 1 - _float32(1 - _float32(value))


def _initial_weights(recipe: Recipe) -> dict[str, Array]:
    """torchvision's scales (He by fan-out, 1/sqrt(fan-in) for `fc`), drawn uniformly."""
    random = np.random.RandomState([recipe.seed, 0])
    shapes = tensor_shapes(recipe.model.classes)
    weights: dict[str, Array] = {}
    for name, shape in shapes.items():
        if len(shape) == 4 or name.startswith("fc."):
            fan_out = shape[0] * math.prod(shape[2:])
            limit = math.sqrt(6 / fan_out if len(shape) == 4 else 1 / shapes["fc.weight"][1])
            steps = random.randint(-(2**23), 2**23, shape, dtype=np.int32)
            weights[name] = steps.astype(np.float32) * np.float32(limit / 2**23)
        elif name.endswith("bn3.weight"):
            weights[name] = np.full(shape, recipe.init.last_bn_scale, np.float32)
        else:
            weights[name] = np.full(shape, name.endswith(("weight", "running_var")), np.float32)
    return weights
