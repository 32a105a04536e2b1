"""A linear layer on the flattened image, GELU, and a linear head."""

import math

import numpy as np

from conformance._core.contract import IMAGES, Arrays, Batch, Layer, Setup, Shapes, owner
from conformance._spec.conventions import FLOAT32_GELU_GRADIENT
from conformance._spec.models.model import Model, uniform

_WIDTH = 64


def _layers(classes: int, image_size: int) -> list[Layer]:
    def linear(name: str, x: str, inputs: int, outputs: int) -> Layer:
        shapes = {f"{name}.weight": (outputs, inputs), f"{name}.bias": (outputs,)}
        return Layer(name, "linear", (x,), shapes)

    return [
        linear("hidden", IMAGES, 3 * image_size**2, _WIDTH),
        Layer("gelu", "gelu", ("hidden",)),
        linear("fc", "gelu", _WIDTH, classes),
    ]


def _draw_weights(shapes: Shapes, random: np.random.RandomState, _: object = None) -> Arrays:
    """Each layer keeps its input's variance, so that GELU is met where it bends."""
    fan_in = {name: shapes[f"{owner(name)}.weight"][1] for name in shapes}
    return {name: uniform(random, math.sqrt(3 / fan_in[name]), x) for name, x in shapes.items()}


def _stable_state(setup: Setup, size: int, seed: int) -> tuple[Arrays, Batch]:
    """It is differentiable everywhere, so any state will do."""
    random, side = np.random.RandomState(seed), setup.image_size
    batch = Batch(
        uniform(random, 2, (size, 3, side, side)), random.randint(setup.classes, size=size)
    )
    return _draw_weights(MLP.shapes(setup.classes, side), random), batch


MLP = Model(
    name="mlp",
    title="multi-layer perceptron",
    layers=_layers,
    draw_weights=_draw_weights,
    stable_state=_stable_state,
    conventions=lambda _: [FLOAT32_GELU_GRADIENT],
)
