"""Relax modules for an evaluation, a rehearsal and a training step."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from tvm import relax
from tvm.relax import op

from conformance import Layer, Setup, resnet50_layers

Key = tuple[str, str]
"""A kind of tensor and a name: ("value", "fc.bias"), ("output", "relu"), ("batch", "labels")."""
LOSS, LOGITS, IMAGES, LABELS = (
    ("result", "loss"),
    ("result", "logits"),
    ("batch", "images"),
    ("batch", "labels"),
)


@dataclass
class Graph:
    """Its function "main" takes `inputs`, and returns `outputs` as one tuple."""

    module: Any
    inputs: dict[Key, Any]
    outputs: list[Key]


def evaluation(setup: Setup, size: int, tapped: bool) -> Graph:
    graph = _forward(setup, size, "main", training=False, tapped=tapped)
    graph.module = relax.transform.DecomposeOpsForInference()(graph.module)
    return graph


def training(setup: Setup, size: int, optimizer: Any | None) -> Graph:
    """Without an optimizer, a tapped rehearsal."""
    forward = _forward(setup, size, "forward", training=True, tapped=optimizer is None)
    parameters = [name for x in resnet50_layers(setup.classes) for name in x.parameters]
    sources = {("gradient", name): ("value", name) for name in parameters}
    sources |= {("output gradient", x[1]): x for x in forward.inputs if x[0] == "probe"}
    module = relax.transform.DecomposeOpsForTraining()(forward.module)
    own = dict(zip(forward.inputs, module["forward"].params, strict=True))
    module = relax.transform.Gradient("forward", [own[x] for x in sources.values()])(module)

    builder = relax.BlockBuilder()
    adjoint = builder.add_func(module["forward_adjoint"].without_attr("global_symbol"), "adjoint")
    inputs = {key: relax.Var(x.name, x.ty) for key, x in own.items()}
    weights = [inputs["value", name] for name in parameters]
    state = optimizer.variables(dict(zip(parameters, weights, strict=True))) if optimizer else {}
    with builder.function("main", [*inputs.values(), *state.values()]):
        with builder.dataflow():
            results = _unpack(builder, adjoint(*inputs.values()), forward.outputs, list(sources))
            if optimizer:
                update = builder.add_func(optimizer.function(), "update")
                gradients = [results["gradient", name] for name in parameters]
                call = update(*map(relax.Tuple, (weights, gradients, list(state.values()))))
                results |= _unpack(builder, call, [("value", x) for x in parameters], list(state))
            output = builder.emit_output(relax.Tuple(list(results.values())))
        builder.emit_func_output(output)
    module = relax.transform.InlinePrivateFunctions()(builder.get())
    return Graph(module, inputs | state, list(results))


def _unpack(builder: Any, call: Any, *groups: list[Key]) -> dict[Key, Any]:
    """The call returns a tuple for each group."""
    result, found = builder.emit(call), dict[Key, Any]()
    for position, keys in enumerate(groups):
        group = builder.emit(result[position])
        found |= {key: builder.emit(group[index]) for index, key in enumerate(keys)}
    return found


def _forward(setup: Setup, size: int, name: str, training: bool, tapped: bool) -> Graph:
    builder, layers = relax.BlockBuilder(), resnet50_layers(setup.classes)
    inputs: dict[Key, Any] = {}

    def declare(key: Key, shape: Any, dtype: str = setup.dtype) -> Any:
        inputs[key] = relax.Var("_".join(key).replace(".", "_"), relax.TensorType(shape, dtype))
        return inputs[key]

    with builder.function(name):
        with builder.dataflow():
            tensors = {"images": declare(IMAGES, (size, 3, setup.image_size, setup.image_size))}
            labels, results = declare(LABELS, (size,), "int64"), {}
            for layer in layers:
                own = [
                    declare(("value", k), x) for k, x in (layer.parameters | layer.buffers).items()
                ]
                arguments = [*(tensors[x] for x in layer.inputs), *own]
                y = builder.emit(_operator(layer, setup, training)(*arguments))
                if layer.buffers:
                    for index, buffer in enumerate(layer.buffers if training else (), 1):
                        results["value", buffer] = builder.emit(y[index])
                    y = builder.emit(y[0])
                if tapped:
                    results["output", layer.name] = y
                if tapped and training:
                    # A zero added to an output: its gradient is that output's.
                    y = builder.emit(op.add(y, declare(("probe", layer.name), y.ty.shape)))
                tensors[layer.name] = y
            loss = builder.emit(op.nn.nll_loss(op.nn.log_softmax(y), labels))
            results = {LOSS: loss, LOGITS: y, **results}
            outputs = [builder.emit_output(x) for x in results.values()]
        builder.emit_func_output(outputs, list(inputs.values()))
    return Graph(builder.get(), inputs, list(results))


def _operator(layer: Layer, setup: Setup, training: bool) -> Callable[..., Any]:
    window = {"strides": layer.stride, "padding": layer.padding}
    norm = {"axis": 1, "epsilon": setup.bn_eps, "momentum": setup.bn_momentum, "training": training}
    operators: dict[str, Callable[..., Any]] = {
        "conv": lambda x, weight: op.nn.conv2d(x, weight, **window),
        "batch_norm": lambda *arguments: op.nn.batch_norm(*arguments, **norm),
        "relu": op.nn.relu,
        "add": op.add,
        "max_pool": lambda x: op.nn.max_pool2d(x, layer.kernel, **window),
        "average_pool": lambda x: op.mean(x, [2, 3], keepdims=True),
        "linear": lambda x, weight, bias: op.linear(op.reshape(x, (0, -1)), weight, bias),
    }
    return operators[layer.kind]
