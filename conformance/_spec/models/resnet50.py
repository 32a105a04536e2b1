"""ResNet-50 v1.5, with torchvision's names and layouts."""

import math
import re
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from conformance._core.contract import IMAGES, Arrays, Layer, Setup, Shapes
from conformance._spec.conventions import BIASED_RUNNING_VARIANCE, FLOAT32_POOL_GRADIENT
from conformance._spec.models.model import IMAGE_KEYS, Model, uniform
from conformance._spec.models.stable_state import stable_state

LOGITS = "fc"
STAGES = ((64, 3), (128, 4), (256, 6), (512, 3))


def resnet50_layers(classes: int) -> list[Layer]:
    """The layers in forward order. The last gives the logits."""
    layers: list[Layer] = []

    def apply(layer: Layer) -> str:
        layers.append(layer)
        return layer.name

    def conv_bn(conv: str, bn: str, x: str, wide: int, out: int, size: int, stride: int) -> str:
        kernel: Shapes = {f"{conv}.weight": (out, wide, size, size)}
        affine: Shapes = {f"{bn}.weight": (out,), f"{bn}.bias": (out,)}
        running: Shapes = {f"{bn}.running_mean": (out,), f"{bn}.running_var": (out,)}
        apply(Layer(conv, "conv", (x,), kernel, {}, size, stride, size // 2))
        return apply(Layer(bn, "batch_norm", (conv,), affine, running))

    def relu(name: str, x: str) -> str:
        return apply(Layer(name, "relu", (x,)))

    def bottleneck(at: str, x: str, wide: int, narrow: int, stride: int) -> str:
        y = relu(f"{at}.relu1", conv_bn(f"{at}.conv1", f"{at}.bn1", x, wide, narrow, 1, 1))
        y = relu(f"{at}.relu2", conv_bn(f"{at}.conv2", f"{at}.bn2", y, narrow, narrow, 3, stride))
        y = conv_bn(f"{at}.conv3", f"{at}.bn3", y, narrow, 4 * narrow, 1, 1)
        if wide != 4 * narrow:
            x = conv_bn(f"{at}.downsample.0", f"{at}.downsample.1", x, wide, 4 * narrow, 1, stride)
        return relu(f"{at}.relu3", apply(Layer(f"{at}.add", "add", (y, x))))

    x = relu("relu", conv_bn("conv1", "bn1", IMAGES, 3, 64, 7, 2))
    x, wide = apply(Layer("maxpool", "max_pool", (x,), kernel=3, stride=2, padding=1)), 64
    for stage, (narrow, blocks) in enumerate(STAGES, start=1):
        for block in range(blocks):
            stride = 2 if stage > 1 and block == 0 else 1
            x, wide = bottleneck(f"layer{stage}.{block}", x, wide, narrow, stride), 4 * narrow
    x = apply(Layer("avgpool", "average_pool", (x,)))
    head: Shapes = {"fc.weight": (classes, wide), "fc.bias": (classes,)}
    return [*layers, Layer(LOGITS, "linear", (x,), head)]


def _draw_weights(shapes: Shapes, random: np.random.RandomState, init: Mapping[str, Any]) -> Arrays:
    """torchvision's scales (He by fan-out, 1/sqrt(fan-in) for `fc`), drawn uniformly."""
    weights = {}
    for name, shape in shapes.items():
        if len(shape) == 4 or name.startswith("fc."):
            fan_out = shape[0] * math.prod(shape[2:])
            limit = math.sqrt(6 / fan_out if len(shape) == 4 else 1 / shapes["fc.weight"][1])
            weights[name] = uniform(random, limit, shape)
        elif name.endswith("bn3.weight"):
            weights[name] = np.full(shape, init["last_bn_scale"], np.float32)
        else:
            weights[name] = np.full(shape, name.endswith(("weight", "running_var")), np.float32)
    return weights


def _shard_problem(images: int, size: int) -> str:
    lone = (images, size) == (1, 32)
    return "one image of 32 px leaves the last batch norms a single value" * lone


def _conventions(setup: Setup) -> Iterator[str]:
    yield BIASED_RUNNING_VARIANCE
    if (-(-setup.image_size // 32)).bit_count() > 1:
        yield FLOAT32_POOL_GRADIENT


def _block(match: re.Match[str]) -> str:
    return f"layer{int(match[1]) + 1}.{match[2]}."


_BLOCK = r"resnet\.encoder\.stages\.(\d)\.layers\.(\d+)\."


_TRANSFORMERS = {
    r"resnet\.embedder\.embedder\.convolution\.": lambda _: "conv1.",
    r"resnet\.embedder\.embedder\.normalization\.": lambda _: "bn1.",
    _BLOCK + r"layer\.(\d)\.convolution\.": lambda x: f"{_block(x)}conv{int(x[3]) + 1}.",
    _BLOCK + r"layer\.(\d)\.normalization\.": lambda x: f"{_block(x)}bn{int(x[3]) + 1}.",
    _BLOCK + r"shortcut\.convolution\.": lambda x: f"{_block(x)}downsample.0.",
    _BLOCK + r"shortcut\.normalization\.": lambda x: f"{_block(x)}downsample.1.",
    r"classifier\.1\.": lambda _: "fc.",
}

RESNET50 = Model(
    name="resnet50",
    title="ResNet-50",
    layers=lambda classes, _: resnet50_layers(classes),
    draw_weights=_draw_weights,
    stable_state=stable_state,
    recipe_keys=(*IMAGE_KEYS, "model.bn_eps", "model.bn_momentum", "init.last_bn_scale"),
    shard_problem=_shard_problem,
    conventions=_conventions,
    other_names=_TRANSFORMERS,
)
