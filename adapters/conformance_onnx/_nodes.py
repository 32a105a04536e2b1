"""The model as one ONNX node for each layer. Tensors have torchvision's names."""

from typing import Any

from onnx.helper import make_node

from conformance import Layer, Setup, resnet50_layers

OPERATORS = {
    "conv": "Conv",
    "batch_norm": "BatchNormalization",
    "relu": "Relu",
    "add": "Add",
    "max_pool": "MaxPool",
    "average_pool": "GlobalAveragePool",
    "linear": "Gemm",
}


def own_nodes(setup: Setup) -> list[Any]:
    return [node_for(x, **_attributes(x, setup)) for x in resnet50_layers(setup.classes)]


def node_for(layer: Layer, **attributes: Any) -> Any:
    inputs = [*layer.inputs, *layer.parameters, *layer.buffers]
    return make_node(OPERATORS[layer.kind], inputs, [layer.name], layer.name, **attributes)


def _attributes(layer: Layer, setup: Setup) -> dict[str, Any]:
    window = {
        "kernel_shape": [layer.kernel] * 2,
        "strides": [layer.stride] * 2,
        "pads": [layer.padding] * 4,
    }
    kinds: dict[str, dict[str, Any]] = {
        "conv": window,
        "max_pool": window,
        "batch_norm": {"epsilon": setup.bn_eps, "momentum": 1 - setup.bn_momentum},
        "linear": {"transB": 1},
    }
    return kinds.get(layer.kind, {})
