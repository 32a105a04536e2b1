"""ONNX models for an evaluation, for the gradients and for the update."""

from collections.abc import Iterable, Mapping
from copy import deepcopy
from typing import Any

import onnx
from onnx import TensorProto, helper, numpy_helper
from onnxruntime.capi import _pybind_state as runtime

from conformance import Setup, resnet50_layers

_OPSET, _IR_VERSION = 17, 8


def evaluation(nodes: list[Any], setup: Setup, constants: Mapping[str, Any] | None) -> Any:
    """Tapped, unless the weights are given as constants, which most optimisations need."""
    model = _forward(nodes, setup, training=False, tapped=constants is None)
    if constants:
        fed = [x for x in model.graph.input if x.name not in constants]
        del model.graph.input[:]
        model.graph.input.extend(fed)
        model.graph.initializer.extend(numpy_helper.from_array(x, k) for k, x in constants.items())
    return model


def gradients(nodes: list[Any], setup: Setup, tapped: bool) -> Any:
    """It gives ``<parameter>_grad`` and ``<buffer>_new``; and if tapped, ``<layer>_tap``."""
    forward = _forward(nodes, setup, training=True, tapped=tapped)
    sources = {name for layer in resnet50_layers(setup.classes) for name in layer.parameters}
    # This swaps in the forms of batch norm and of the loss that have a gradient.
    prepared = runtime.get_optimized_model(
        forward.SerializeToString(), sources, runtime.SessionOptions()
    )
    builder = runtime.GradientGraphBuilder(prepared, {"loss"}, sources, "loss")
    builder.build()
    model = onnx.load_from_string(builder.get_model())
    if tapped:
        # Copies: ONNX Runtime 1.19 crashes if all the gradients themselves are outputs.
        copies = [helper.make_node("Sum", [f"{x.name}_grad"], [f"{x.name}_tap"]) for x in nodes]
        model.graph.node.extend(copies)
        model.graph.output.extend(_declare({node.output[0]: None for node in copies}))
    return model


def update(setup: Setup) -> Any:
    """SGD for one tensor of any shape. ONNX Runtime's own has neither momentum nor decay."""
    nodes: list[Any] = []

    def add_scaled(name: str, base: str, scale: str, other: str, operator: str = "Add") -> None:
        nodes.append(helper.make_node("Mul", [scale, other], [f"{name}_term"]))
        nodes.append(helper.make_node(operator, [base, f"{name}_term"], [name]))

    add_scaled("decayed", "gradient", "decay", "weight")
    nodes.append(helper.make_node("Mul", ["undamped", "decayed"], ["fresh"]))
    add_scaled("velocity_new", "fresh", "momentum", "velocity")
    if setup.nesterov:
        add_scaled("ahead", "decayed", "momentum", "velocity_new")
    add_scaled("weight_new", "weight", "rate", "ahead" if setup.nesterov else "velocity_new", "Sub")
    tensors = dict.fromkeys(("weight", "gradient", "velocity"))
    scalars = dict.fromkeys(("rate", "momentum", "decay", "undamped"), ())
    return _model(nodes, _declare(tensors | scalars), ["weight_new", "velocity_new"])


def _forward(nodes: list[Any], setup: Setup, training: bool, tapped: bool) -> Any:
    layers, size = resnet50_layers(setup.classes), setup.image_size
    shapes: dict[str, Any] = {"images": ("N", 3, size, size)}
    made, outputs = [], ["loss", "fc"]
    for layer, node in zip(layers, deepcopy(nodes), strict=True):
        shapes |= layer.parameters | layer.buffers
        if layer.kind == "linear":
            made.append(helper.make_node("Flatten", [node.input[0]], ["features"]))
            node.input[0] = "features"
        if training and layer.buffers:
            node.attribute.append(helper.make_attribute("training_mode", 1))
            node.output.extend(f"{name}_new" for name in layer.buffers)
            outputs += node.output[1:]
        made.append(node)
        if tapped and layer.name not in outputs:
            outputs.append(layer.name)
    scores = ["fc", "labels"]
    made.append(helper.make_node("SoftmaxCrossEntropyLoss", scores, ["loss", "log_p"], "loss"))
    labels = helper.make_tensor_value_info("labels", TensorProto.INT64, ["N"])
    return _model(made, [*_declare(shapes), labels], outputs)


def _declare(shapes: Mapping[str, Any]) -> list[Any]:
    return [helper.make_tensor_value_info(k, TensorProto.FLOAT, x) for k, x in shapes.items()]


def _model(nodes: list[Any], inputs: list[Any], outputs: Iterable[str]) -> Any:
    graph = helper.make_graph(nodes, "resnet50", inputs, _declare(dict.fromkeys(outputs)))
    opsets = [helper.make_opsetid("", _OPSET)]
    return helper.make_model(graph, opset_imports=opsets, ir_version=_IR_VERSION)
