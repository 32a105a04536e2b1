"""Any built-in model but ResNet-50, from its layers."""

from collections.abc import Callable
from functools import reduce
from typing import Any

import paddle
import paddle.nn.functional as F

from conformance import Layer, Setup, model_layers
from conformance_paddle._ops_transformer import (
    causal_attention,
    merge_heads,
    rms_norm,
    rotary,
    split_heads,
    swiglu,
)


def _embedding(ids: Any, weight: Any, padding_index: int | None = None) -> Any:
    """Paddle gives zeros at the padding index, so that row is put back, without a gradient."""
    rows = F.embedding(ids, weight, padding_index)
    if padding_index is None:
        return rows
    padded = (ids == padding_index).astype(rows.dtype).unsqueeze(-1)
    return rows + padded * weight[padding_index].detach()


# Each takes a layer's inputs, its parameters and its options.
_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "linear": lambda x, *own, flatten=True: F.linear(x.flatten(1) if flatten else x, *own),
    "tied": lambda x, weight, flatten: paddle.matmul(x, weight, transpose_y=True),
    "addmm": lambda *tensors, flatten: F.linear(*tensors),
    "embedding": _embedding,
    "layer_norm": lambda x, *own, eps: F.layer_norm(x, x.shape[-1], *own, eps),
    "gelu": lambda x, approximate="none": F.gelu(x, approximate == "tanh"),
    "add": lambda x, other: x + other,
    "rms_norm": rms_norm,
    "swiglu": swiglu,
    "split_heads": split_heads,
    "merge_heads": merge_heads,
    "rotary": rotary,
    "attention": causal_attention,
}


class _Layer(paddle.nn.Layer):
    def __init__(self, layer: Layer) -> None:
        super().__init__()
        own = {k: x for k, x in layer.parameters.items() if k.startswith(f"{layer.name}.")}
        self.function = _FUNCTIONS[layer.kind if own == layer.parameters else "tied"]
        self.options = dict(layer.options)
        for name, shape in own.items():
            shape = shape[::-1] if layer.kind == "linear" else shape
            setattr(
                self,
                name.rpartition(".")[2],
                self.create_parameter(shape, dtype=paddle.get_default_dtype()),
            )

    def forward(self, *tensors: Any) -> Any:
        return self.function(*tensors, **self.options)


class Network(paddle.nn.Layer):
    def __init__(self, setup: Setup) -> None:
        super().__init__()
        self._channels_last, self._layers = setup.channels_last, model_layers(setup)
        for layer in self._layers:
            parent, (*path, name) = self, layer.name.split(".")
            for part in path:
                if not hasattr(parent, part):
                    parent.add_sublayer(part, paddle.nn.Layer())
                parent = getattr(parent, part)
            parent.add_sublayer(name, _Layer(layer))

    def forward(self, x: Any, mask: Any = None) -> Any:
        if mask is None:
            tensors = {"images": x.transpose([0, 3, 1, 2]) if self._channels_last else x}
        else:
            positions = paddle.zeros_like(x) + paddle.arange(x.shape[1])
            tensors = {"input_ids": x, "attention_mask": mask, "position_ids": positions}
        for layer in self._layers:
            given = [tensors[k] for k in layer.inputs] + [self._find(k) for k in layer.parameters]
            tensors[layer.name] = self._find(layer.name)(*given)
        return tensors[self._layers[-1].name]

    def _find(self, name: str) -> Any:
        return reduce(getattr, name.split("."), self)
