"""The weights that training starts from: drawn from the seed, or the user's."""

from __future__ import annotations

import math

import numpy as np

from conformance._core.arrays import Array
from conformance._io.recipes import Recipe
from conformance._io.weights import load_weights
from conformance._spec.models.network import tensor_shapes


def make_weights(recipe: Recipe) -> dict[str, Array]:
    weights = _drawn_weights(recipe)
    if recipe.init.weights:
        kept = {
            k: x.shape for k, x in weights.items() if not recipe.init.new_head or k[:3] != "fc."
        }
        weights |= load_weights(recipe.init.weights, kept)
    return weights


def _drawn_weights(recipe: Recipe) -> dict[str, Array]:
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
