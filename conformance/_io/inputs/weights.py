"""The weights that training starts from: drawn from the seed, or the user's."""

import msgspec
import numpy as np

from conformance._core.contract import Arrays
from conformance._io.recipes import Recipe
from conformance._io.weights import load_weights


def make_weights(recipe: Recipe) -> Arrays:
    model, random = recipe.architecture, np.random.RandomState([recipe.seed, 0])
    shapes = model.shapes(recipe.model.classes, recipe.data.image_size)
    weights = model.draw_weights(shapes, random, msgspec.structs.asdict(recipe.init))
    if recipe.init.weights:
        weights |= load_weights(recipe.init.weights, model, shapes, recipe.init.new_head)
    return weights
