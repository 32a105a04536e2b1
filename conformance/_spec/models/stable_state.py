"""ResNet-50's stable state: weights and images with which no ReLU and no max pool is near a tie."""

import math
from typing import Any

import numpy as np

from conformance._core.contract import IMAGES, Array, Batch, Setup
from conformance._spec.models.network import Network, Node, winograd_layers
from conformance._spec.operators.batch_norm import per_channel
from conformance._spec.operators.conv2d import Conv
from conformance._spec.operators.pooling import MaxPool
from conformance._spec.operators.relu import ReLU
from conformance._spec.precision import in_short_format
from conformance._spec.windows import pair

_BRANCH_SCALE = 0.2
"""Of each block's last batch norm. A smaller one hides the branch; a larger one adds noise."""
_PIXEL_RANGE = 2
_POOL_MARGIN = 1e-4
_MOST_REDRAWS, _MOST_FILTER_REDRAWS = 1000, 30
_FLAT = 0.25
"""Of its layer's mean variance: a channel with less is drawn again."""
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
_WINOGRAD_MARGINS = (0.06, 0.1)
"""In a short format, for the ReLU after a convolution that may magnify its rounding."""


def stable_state(setup: Setup, size: int, seed: int) -> tuple[dict[str, Array], Batch]:
    """Every parameter and buffer, and a batch of `size` images, all in float32."""
    draft = _Draft(setup, size, seed)
    # In a short format the pool's ties are too many. They add noise to the first layer's gradient.
    if not setup.precision:
        draft.part_pool_ties()
    draft.tensors[IMAGES] = draft.images.astype(np.float64)
    draft.network.forward(draft.tensors, draft.settle)
    return draft.values, Batch(draft.images, draft.random.integers(0, setup.classes, size))


class _Draft:
    """Drawn values, which are then mended in place, a layer at a time."""

    def __init__(self, setup: Setup, size: int, seed: int) -> None:
        self._setup, self.random = setup, np.random.default_rng(seed)
        self.network = Network.of(setup, training=True)
        self.layers = self.network.nodes
        self._by_name = {layer.name: layer for layer in self.layers}
        self._feeders = {x.inputs[0] for x in self.layers if isinstance(x.operator, ReLU)}
        self._noisy = winograd_layers(setup) if setup.precision else []
        self.values = {k: x for layer in self.layers for k, x in self._draw(layer).items()}
        # Not photographs: their flat regions give equal values, which no shift can part.
        images = self._uniform(_PIXEL_RANGE, size, 3, setup.image_size, setup.image_size)
        self.images = self._storable(images + self._uniform(0.5, size, 3, 1, 1))
        self.tensors = dict(self.values)

    def part_pool_ties(self) -> None:
        """Draw the centre pixel of each window again, until none has a near tie.

        Batch norm and ReLU keep the order of a window's values, so the first layer decides it.
        """
        conv = next(x.operator for x in self.layers if isinstance(x.operator, Conv))
        pool = next(x.operator for x in self.layers if isinstance(x.operator, MaxPool))
        step = pair(conv.stride)[0] * pair(pool.stride)[0]
        for image in self.images:
            for _ in range(_MOST_REDRAWS):
                windows = pool.unfold(conv.forward(image[None], self.values["conv1.weight"]))
                near = windows > windows.max(axis=1, keepdims=True) - _POOL_MARGIN
                rows, columns = np.nonzero((near.sum(axis=1) > 1).any(axis=(0, 1)))
                if not rows.size:
                    break
                image[:, step * rows, step * columns] = self._uniform(_PIXEL_RANGE, 3, rows.size)
            else:
                raise RuntimeError("the max pool's ties could not be parted")

    def settle(self, layer: Node, y: Array) -> Array:
        if isinstance(layer.operator, Conv) and layer.inputs != (IMAGES,):
            self._redraw_flat_channels(layer, y)
        if layer.buffers:
            # So that an eval neither explodes nor dies out.
            square = float(np.square(self.tensors[layer.inputs[0]]).mean())
            for name, factor in zip(layer.buffers, (math.sqrt(square), square), strict=True):
                self.values[name] *= factor
        if layer.name in self._feeders:
            norm = layer if layer.parameters else self._by_name[layer.inputs[0]]
            bias = self.values[f"{norm.name}.bias"]
            before = bias.astype(np.float64)
            usual = _RELU_MARGINS[self._setup.precision]
            bias += _clearing_shift(
                y, _WINOGRAD_MARGINS if norm.inputs[0] in self._noisy else usual
            )
            y = y + per_channel(bias - before, y)
        return y

    def _redraw_flat_channels(self, layer: Node, y: Array) -> None:
        """A few values may happen to lie together, and batch norm would magnify their errors."""
        x, weight = (self.tensors[name] for name in layer.arguments)
        shards = self._setup.ranks * self._setup.accumulation
        by_shard = y.reshape(shards, -1, *y.shape[1:])
        least = _FLAT * by_shard.var(axis=(1, 3, 4)).mean()
        for _ in range(_MOST_FILTER_REDRAWS):
            (flat,) = np.nonzero((by_shard.var(axis=(1, 3, 4)) < least).any(axis=0))
            if not flat.size:
                break
            weight[flat] = self._filters(layer, flat.size, *weight.shape[1:])
            y[:, flat] = layer.operator.forward(x, weight[flat])
            by_shard = y.reshape(by_shard.shape)

    def _draw(self, layer: Node) -> dict[str, Array]:
        shapes = layer.parameters | layer.buffers
        if not layer.buffers:
            return {
                name: self._filters(layer, *shape) if shape[1:] else self._uniform(0.1, *shape)
                for name, shape in shapes.items()
            }
        # Scales of 1 and biases of 0 would hide a kernel that leaves them out.
        weight, bias, mean, variance = (self._uniform(1, *shape) for shape in shapes.values())
        scale = _BRANCH_SCALE if layer.name.endswith("bn3") else 1.0
        arrays = scale * (1 + 0.3 * weight), 0.2 * scale * bias, 0.3 * mean, 1 + 0.3 * variance
        return dict(zip(shapes, arrays, strict=True))

    def _filters(self, layer: Node, *shape: int) -> Array:
        """Each is about 1 long."""
        x = self._uniform(math.sqrt(3 / math.prod(shape[1:])), *shape)
        if layer.inputs != (IMAGES,):
            # A ReLU's outputs are all positive. Their common part would cost batch norm digits.
            x -= x.mean(axis=1, keepdims=True)
        return self._storable(x)

    def _uniform(self, limit: float, *shape: int) -> Array:
        x = self.random.random(shape, np.float32)
        x -= 0.5
        x *= 2 * limit
        return x

    def _storable(self, x: Array) -> Array:
        return in_short_format(x, self._setup.precision)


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
