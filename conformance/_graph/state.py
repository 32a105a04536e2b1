"""The stable state: weights and images with which no ReLU and no max pool is near a tie."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Any

import numpy as np

from conformance._contract import Batch, Setup
from conformance._layers import IMAGES, LOGITS
from conformance._reference import operators as ops
from conformance._reference import passes
from conformance._reference.network import Layer, resnet50
from conformance._reference.rounding import DROPPED_BITS, shorten

if TYPE_CHECKING:
    from conformance._contract import Array

_BRANCH_SCALE = 0.2
"""Of each block's last batch norm. A smaller one hides the branch; a larger one adds noise."""
_PIXEL_RANGE = 2
_POOL_MARGIN = 1e-4
_MOST_REDRAWS = 1000
_RELU_MARGINS = {
    "": (5e-4, 0.01),
    "tf32": (0.02, 0.03),
    "float16": (0.02, 0.03),
    "bfloat16": (0.08, 0.2),
}
"""By precision, the least distance of a ReLU's input from zero, as a share of its size.

The first is for channels with many values. The second is for the last layers', which have few
values and the most rounding error.
"""


def stable_state(setup: Setup, size: int, seed: int) -> tuple[dict[str, Array], Batch]:
    """Every parameter and buffer, and a batch of `size` images, all in float32."""
    random, layers = np.random.default_rng(seed), resnet50(setup, training=True)
    values = {k: x for layer in layers for k, x in _draw_layer(layer, random).items()}
    # Not photographs: their flat regions give equal values, which no shift can part.
    images = _uniform(random, _PIXEL_RANGE, (size, 3, setup.image_size, setup.image_size))
    images += _uniform(random, 0.5, (size, 3, 1, 1))
    if setup.precision:
        # The pool's ties are too many to part. They add noise to the first layer's gradient.
        for x in (images, *(x for x in values.values() if x.ndim > 1)):
            x[...] = shorten(x, DROPPED_BITS[setup.precision], nearest=True)
    else:
        _part_pool_ties(layers, values["conv1.weight"], images, random)
    _settle(layers, values, images, _RELU_MARGINS[setup.precision])
    return values, Batch(images, random.integers(0, setup.classes, size))


def _uniform(random: np.random.Generator, limit: float, shape: tuple[int, ...]) -> Array:
    x = random.random(shape, np.float32)
    x -= 0.5
    x *= 2 * limit
    return x


def _draw_layer(layer: Layer, random: np.random.Generator) -> dict[str, Array]:
    shapes = layer.parameters | layer.buffers
    drawn = {name: _uniform(random, 1, shape) for name, shape in shapes.items()}
    if isinstance(layer.operator, ops.BatchNorm):
        # Scales of 1 and biases of 0 would hide a kernel that leaves them out.
        weight, bias, mean, variance = drawn.values()
        scale = _BRANCH_SCALE if layer.name.endswith("bn3") else 1.0
        arrays = scale * (1 + 0.3 * weight), 0.2 * scale * bias, 0.3 * mean, 1 + 0.3 * variance
        return dict(zip(drawn, arrays, strict=True))
    for x in drawn.values():
        if x.ndim > 1 and layer.inputs != (IMAGES,):
            # A ReLU's outputs are all positive. Their common part would cost batch norm digits.
            x -= x.mean(axis=1, keepdims=True)
        x /= math.sqrt(np.square(x[0]).sum()) if x.ndim > 1 else 10
    return drawn


def _part_pool_ties(
    layers: list[Layer], weight: Array, images: Array, random: np.random.Generator
) -> None:
    """Draw the centre pixel of each window again, in place, until none has a near tie.

    Batch norm and ReLU keep the order of a window's values, so the first convolution decides it.
    """
    conv = next(x.operator for x in layers if isinstance(x.operator, ops.Conv))
    pool = next(x.operator for x in layers if isinstance(x.operator, ops.MaxPool))
    step = conv.stride * pool.stride
    for image in images:
        for _ in range(_MOST_REDRAWS):
            windows = pool.windows(conv.forward(image[None], weight))
            near = windows > windows.max(axis=1, keepdims=True) - _POOL_MARGIN
            rows, columns = np.nonzero((near.sum(axis=1) > 1).any(axis=(0, 1)))
            if not rows.size:
                break
            image[:, step * rows, step * columns] = _uniform(random, _PIXEL_RANGE, (3, rows.size))
        else:
            raise RuntimeError("the max pool's ties could not be parted")


def _settle(
    layers: list[Layer], values: dict[str, Array], images: Array, margins: tuple[float, float]
) -> None:
    """Shift the bias before each ReLU, and fit the running statistics to their inputs' size."""
    by_name = {layer.name: layer for layer in layers}
    feeders = {x.inputs[0] for x in layers if isinstance(x.operator, ops.ReLU)}
    tensors = {IMAGES: images.astype(np.float64), **values}

    def settle(layer: Layer, y: Array) -> Array:
        if layer.buffers:
            square = float(np.square(tensors[layer.inputs[0]]).mean())
            for name, factor in zip(layer.buffers, (math.sqrt(square), square), strict=True):
                values[name] *= factor
        if layer.name in feeders:
            norm = layer if layer.parameters else by_name[layer.inputs[0]]
            bias = values[f"{norm.name}.bias"]
            before = bias.astype(np.float64)
            bias += _clearing_shift(y, margins)
            y += ops.channels(bias - before)
        return y

    passes.forward([x for x in layers if x.name != LOGITS], tensors, settle)


def _clearing_shift(x: Array, margins: tuple[float, float]) -> Any:
    """For each channel, the least shift after which no value is within the margin of zero.

    Where values are dense, the nearest gap that is wide enough lies in a tail, or beyond it.
    """
    values = np.sort(x.swapaxes(0, 1).reshape(x.shape[1], -1), axis=1)
    squares = np.square(values).mean(axis=1, keepdims=True)
    share = np.clip(4 / values.shape[1], *margins)
    margin = share * np.sqrt(np.maximum(squares, squares.mean()))
    far = np.full_like(margin, np.inf)
    low, high = np.hstack([-far, values + margin]), np.hstack([values - margin, far])
    zeros = np.where(low <= high, np.clip(0.0, low, high), np.inf)
    # Not the gap above all values, which would switch the channel off.
    nearest = np.abs(zeros[:, :-1]).argmin(axis=1)
    return -zeros[np.arange(len(zeros)), nearest]
