"""ResNet-50's layers, each with the reference's operator."""

from dataclasses import dataclass, field

from conformance._core.contract import Setup
from conformance._core.layers import LOGITS, Shapes, resnet50_layers
from conformance._spec.conventions import (
    BIASED_RUNNING_VARIANCE,
    FLOAT32_POOL_GRADIENT,
    Conventions,
)
from conformance._spec.reference import operators


@dataclass(frozen=True)
class Node:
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


def resnet50(setup: Setup, *, training: bool, conventions: Conventions = ()) -> list[Node]:
    """The layers in forward order.

    The mean of equal shards' mean losses is the batch's mean loss, and so with gradients. Only
    batch norm can tell that a batch was split over ranks and micro-batches.
    """
    settings = setup.bn_eps, setup.bn_momentum, BIASED_RUNNING_VARIANCE in conventions
    norm: operators.Operator = operators.BatchNorm(*settings)
    if not training:
        norm = operators.FrozenBatchNorm(setup.bn_eps)
    elif (shards := setup.ranks * setup.accumulation) > 1:
        norm = operators.ShardedBatchNorm(*settings, shards, setup.accumulation)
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


def _layers(classes: int, norm: operators.Operator, pool: operators.Operator) -> list[Node]:
    layers = []
    for x in resnet50_layers(classes):
        kinds: dict[str, operators.Operator] = {
            "conv": operators.Conv(x.stride, x.padding),
            "batch_norm": norm,
            "relu": operators.ReLU(),
            "add": operators.Add(),
            "max_pool": operators.MaxPool(x.kernel, x.stride, x.padding),
            "average_pool": pool,
            "linear": operators.Linear(),
        }
        layers.append(Node(x.name, kinds[x.kind], x.inputs, x.parameters, x.buffers))
    return layers


PARAMETERS = _names(buffers=False)
BUFFERS = _names(buffers=True)
LAYERS = (*(x.name for x in resnet50_layers(1)), "loss")
