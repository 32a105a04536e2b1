"""ResNet-50 v1.5 as a list of layers, with torchvision's names."""

from dataclasses import dataclass, field

from conformance._contract import Setup
from conformance._reference import operators
from conformance._reference.conventions import (
    BIASED_RUNNING_VARIANCE,
    FLOAT32_POOL_GRADIENT,
    Conventions,
)

IMAGES = "images"
LOGITS = "fc"
STAGES = ((64, 3), (128, 4), (256, 6), (512, 3))

Shapes = dict[str, tuple[int, ...]]


@dataclass(frozen=True)
class Layer:
    name: str
    operator: operators.Operator
    inputs: tuple[str, ...]
    parameters: Shapes = field(default_factory=dict)
    buffers: Shapes = field(default_factory=dict)

    @property
    def arguments(self) -> tuple[str, ...]:
        """The tensors that the operator takes, in order."""
        frozen = isinstance(self.operator, operators.FrozenBatchNorm)
        return (*self.inputs, *self.parameters, *(self.buffers if frozen else ()))


def resnet50(setup: Setup, *, training: bool, conventions: Conventions = ()) -> list[Layer]:
    """The layers in forward order."""
    biased = BIASED_RUNNING_VARIANCE in conventions
    norm: operators.Operator = (
        operators.BatchNorm(setup.bn_eps, setup.bn_momentum, biased)
        if training
        else operators.FrozenBatchNorm(setup.bn_eps)
    )
    pool = operators.GlobalAveragePool(FLOAT32_POOL_GRADIENT in conventions)
    return _layers(setup.classes, norm, pool)


def tensor_shapes(classes: int) -> Shapes:
    """Every parameter and buffer, in forward order."""
    layers = _layers(classes, operators.FrozenBatchNorm(0), operators.GlobalAveragePool())
    return {k: v for layer in layers for k, v in (layer.parameters | layer.buffers).items()}


def layer_of(name: str) -> str:
    """The layer that a tensor belongs to. A layer's own name stays as it is."""
    layer, _, last = name.rpartition(".")
    owned = last in ("weight", "bias", "running_mean", "running_var")
    return layer if owned else LOGITS if name == "logits" else name


def _names(buffers: bool) -> tuple[str, ...]:
    return tuple(name for name in tensor_shapes(1) if (".running_" in name) == buffers)


def _layers(classes: int, norm: operators.Operator, pool: operators.Operator) -> list[Layer]:
    layers: list[Layer] = []

    def apply(name: str, operator: operators.Operator, *inputs: str) -> str:
        layers.append(Layer(name, operator, inputs))
        return name

    def conv_bn(conv: str, bn: str, x: str, wide: int, out: int, size: int, stride: int) -> str:
        kernel: Shapes = {f"{conv}.weight": (out, wide, size, size)}
        affine: Shapes = {f"{bn}.weight": (out,), f"{bn}.bias": (out,)}
        running: Shapes = {f"{bn}.running_mean": (out,), f"{bn}.running_var": (out,)}
        layers.append(Layer(conv, operators.Conv(stride, size // 2), (x,), kernel))
        layers.append(Layer(bn, norm, (conv,), affine, running))
        return bn

    def bottleneck(at: str, x: str, wide: int, narrow: int, stride: int) -> str:
        y = conv_bn(f"{at}.conv1", f"{at}.bn1", x, wide, narrow, 1, 1)
        y = apply(f"{at}.relu1", operators.ReLU(), y)
        y = conv_bn(f"{at}.conv2", f"{at}.bn2", y, narrow, narrow, 3, stride)
        y = apply(f"{at}.relu2", operators.ReLU(), y)
        y = conv_bn(f"{at}.conv3", f"{at}.bn3", y, narrow, 4 * narrow, 1, 1)
        if wide != 4 * narrow:
            x = conv_bn(f"{at}.downsample.0", f"{at}.downsample.1", x, wide, 4 * narrow, 1, stride)
        return apply(f"{at}.relu3", operators.ReLU(), apply(f"{at}.add", operators.Add(), y, x))

    x = apply("relu", operators.ReLU(), conv_bn("conv1", "bn1", IMAGES, 3, 64, 7, 2))
    x, wide = apply("maxpool", operators.MaxPool(3, 2, 1), x), 64
    for stage, (narrow, blocks) in enumerate(STAGES, start=1):
        for block in range(blocks):
            stride = 2 if stage > 1 and block == 0 else 1
            x, wide = bottleneck(f"layer{stage}.{block}", x, wide, narrow, stride), 4 * narrow
    x = apply("avgpool", pool, x)
    head: Shapes = {"fc.weight": (classes, wide), "fc.bias": (classes,)}
    return [*layers, Layer(LOGITS, operators.Linear(), (x,), head)]


PARAMETERS = _names(buffers=False)
BUFFERS = _names(buffers=True)
LAYERS = (*(x.name for x in _layers(1, operators.ReLU(), operators.ReLU())), "loss")
