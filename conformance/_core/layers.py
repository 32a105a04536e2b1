"""ResNet-50 v1.5 as data, for the reference and for adapters whose framework has no model."""

from dataclasses import dataclass, field
from typing import Literal

IMAGES = "images"
LOGITS = "fc"
STAGES = ((64, 3), (128, 4), (256, 6), (512, 3))

Shapes = dict[str, tuple[int, ...]]


@dataclass(frozen=True)
class Layer:
    """One layer, with torchvision's names and layouts. Its name is also its tap's."""

    name: str
    kind: Literal["conv", "batch_norm", "relu", "add", "max_pool", "average_pool", "linear"]
    """The average pool is global and gives [N, C, 1, 1], which the linear layer flattens."""
    inputs: tuple[str, ...]
    """Earlier layers, or "images"."""
    parameters: Shapes = field(default_factory=dict)
    """The weight, then any bias."""
    buffers: Shapes = field(default_factory=dict)
    """The running mean, then the running variance."""
    kernel: int = 1
    stride: int = 1
    padding: int = 0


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
