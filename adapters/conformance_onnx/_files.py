"""Reading a user's ``.onnx`` ResNet-50. Its layers are found by their wiring, not by name."""

from collections import defaultdict
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray
from onnx import helper, numpy_helper

from conformance import Layer, Refused, Setup, resnet50_layers
from conformance_onnx._nodes import OPERATORS, node_for, own_nodes

_MOST_BYTES = 2**30
_RESHAPES = ("Flatten", "Reshape", "Squeeze", "Identity", "Dropout")
_FORMS = {
    "average_pool": ("GlobalAveragePool", "ReduceMean", "AveragePool"),
    "linear": ("Gemm", "MatMul"),
}
_DEFAULT_EPS = 1e-5


@dataclass
class Model:
    path: Path
    attributes: dict[str, dict[str, Any]] = field(default_factory=dict)
    """By layer. A batch norm that was folded into its convolution has none."""
    weights: dict[str, NDArray[Any]] = field(default_factory=dict)

    @property
    def summary(self) -> str:
        folded = sum(layer.name not in self.attributes for layer in resnet50_layers(1))
        return f"the graph of {self.path.name}" + f", {folded} batch norms unfolded" * bool(folded)

    def nodes(self, setup: Setup) -> list[Any]:
        if (classes := len(self.weights["fc.bias"])) != setup.classes:
            raise Refused(
                f"{self.path} has {classes} classes, but the recipe has {setup.classes}. "
                f"Pass --classes {classes}."
            )
        return [
            node_for(layer, **self.attributes[layer.name]) if layer.name in self.attributes else own
            for layer, own in zip(resnet50_layers(classes), own_nodes(setup), strict=True)
        ]


def read_model(path: Path) -> Model:
    if not path.is_file():
        raise Refused(f"there is no file {path}. Name an .onnx file.")
    if path.stat().st_size > _MOST_BYTES:
        raise Refused(f"{path} is over the limit of {_MOST_BYTES // 2**30} GiB for a ResNet-50.")
    try:
        graph = onnx.load(path, format="protobuf").graph
        reader = _Reader(graph, Model(path))
    except Exception as error:
        raise Refused(
            f"{path} is truncated or not an ONNX model, or its data file is missing ({error}). "
            "Export or copy it again."
        ) from None
    return reader.read()


class _Reader:
    def __init__(self, graph: Any, model: Model) -> None:
        self._model = model
        self._constants = {x.name: numpy_helper.to_array(x) for x in graph.initializer}
        self._users = defaultdict(list)
        for node in graph.node:
            if node.op_type == "Constant" and node.attribute[0].name == "value":
                self._constants[node.output[0]] = numpy_helper.to_array(node.attribute[0].t)
            elif node.op_type == "Identity" and node.input[0] in self._constants:
                self._constants[node.output[0]] = self._constants[node.input[0]]
            for name in node.input:
                self._users[name].append(node)
        fed = [x.name for x in graph.input if x.name not in self._constants]
        if not fed or not graph.output:
            raise ValueError("it has no input or no output")
        self._tensors = {"images": fed[0]}
        """By layer, the file's name for its output."""
        self._results = {x.name for x in graph.output}
        self._bias: Any = None
        """The last convolution's."""

    def read(self) -> Model:
        for layer in resnet50_layers(1):
            source = self._tensors[layer.inputs[0]]
            node = next((x for x in self._next_nodes(source) if self._is(layer, x)), None)
            if node is None and layer.kind == "batch_norm" and self._bias is not None:
                self._unfold(layer)
                self._tensors[layer.name] = source
            elif node is None:
                raise self._mismatch(layer, source)
            else:
                self._tensors[layer.name] = node.output[0]
                self._take(layer, node)
        if (last := self._tensors["fc"]) not in self._results:
            for node in self._next_nodes(last):
                raise Refused(
                    f"{self._model.path} goes on after its logits, with {node.op_type}. Export "
                    "the model without it."
                )
        return self._model

    def _next_nodes(self, tensor: str) -> list[Any]:
        found = []
        for node in (x for x in self._users[tensor] if x.op_type != "Shape"):
            found += self._next_nodes(node.output[0]) if node.op_type in _RESHAPES else [node]
        return found

    def _is(self, layer: Layer, node: Any) -> bool:
        if node.op_type not in _FORMS.get(layer.kind, (OPERATORS[layer.kind],)):
            return False
        if layer.kind == "add":
            return node in self._next_nodes(self._tensors[layer.inputs[1]])
        if layer.kind == "average_pool":
            return self._is_global(node)
        shapes = [np.shape(x) for x in self._given(node)]
        if layer.kind == "linear":
            return bool(shapes) and len(shapes[0]) == 2 and 2048 in shapes[0]
        wanted = list((layer.parameters | layer.buffers).values())
        return shapes[: len(wanted)] == wanted

    def _is_global(self, node: Any) -> bool:
        """A window without padding is taken for the whole of the size that it was exported at."""
        attributes = _attributes(node)
        if node.op_type == "ReduceMean":
            axes = attributes.get("axes", np.ravel(self._given(node)))
            return {int(axis) % 4 for axis in axes} == {2, 3}
        return not any(attributes.get("pads", ()))

    def _take(self, layer: Layer, node: Any) -> None:
        attributes, given = _attributes(node), self._given(node)
        if layer.kind == "conv":
            self._bias = given.pop() if len(given) > 1 else None
        elif layer.kind == "batch_norm":
            attributes = {k: x for k, x in attributes.items() if k in ("epsilon", "momentum")}
            given[2] = given[2] - (0 if self._bias is None else self._bias)
        elif layer.kind == "average_pool":
            attributes, given = {}, []
        elif layer.kind == "linear":
            given[0] = given[0] if attributes.get("transB") else given[0].T
            attributes["transB"] = 1
            for add in self._next_nodes(node.output[0]):
                if add.op_type == "Add" and len(given) == 1:
                    given, self._tensors[layer.name] = given + self._given(add), add.output[0]
            given = [given[0], np.ravel(given[1]) if given[1:] else np.zeros(len(given[0]))]
        self._model.attributes[layer.name] = attributes
        self._keep(layer, given)

    def _unfold(self, layer: Layer) -> None:
        """A batch norm that in eval only adds the convolution's bias."""
        ones = np.ones_like(self._bias)
        self._keep(layer, [ones, self._bias, 0 * ones, ones - _DEFAULT_EPS])

    def _keep(self, layer: Layer, arrays: list[Any]) -> None:
        names = (*layer.parameters, *layer.buffers)
        for name, array in zip(names, arrays, strict=False):
            self._model.weights[name] = np.array(array, np.float32, order="C")

    def _given(self, node: Any) -> list[Any]:
        return [self._constants[name] for name in node.input if name in self._constants]

    def _mismatch(self, layer: Layer, source: str) -> Refused:
        def describe(operator: str, shapes: Any) -> str:
            return operator + "".join(f" with weights {list(x)}" for x in list(shapes)[:1])

        found = (
            describe(x.op_type, map(np.shape, self._given(x))) for x in self._next_nodes(source)
        )
        wanted = describe(
            OPERATORS[layer.kind], layer.parameters.values() if layer.name != "fc" else ()
        )
        return Refused(
            f"{self._model.path} is not a ResNet-50: `{source}` should go on to {layer.name} "
            f"({wanted}), but goes to {', '.join(found) or 'nothing'}. Export a float ResNet-50 "
            "with its weights, in NCHW and without preprocessing."
        )


def _attributes(node: Any) -> dict[str, Any]:
    return {x.name: helper.get_attribute_value(x) for x in node.attribute}
