"""Any built-in model but ResNet-50, from its layers."""

from collections.abc import Callable
from functools import reduce
from typing import Any

from conformance import Layer, Setup, model_layers
from conformance_oneflow._libraries import flow
from conformance_oneflow._ops_transformer import (
    F,
    attention,
    merge_heads,
    rms_norm,
    rotary,
    split_heads,
)

nn: Any = flow.nn

# Each takes a layer's inputs, its parameters and its options.
_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "linear": lambda x, *own, flatten=True: F.linear(x.flatten(1) if flatten else x, *own),
    "addmm": lambda x, weight, bias, flatten: flow.matmul(x, weight) + bias,
    "embedding": lambda ids, weight, padding_index=None: F.embedding(ids, weight, padding_index),
    "layer_norm": lambda x, *own, eps: F.layer_norm(x, x.shape[-1:], *own, eps),
    "gelu": lambda x, **options: F.gelu(x, **options),
    "swiglu": lambda x, other: F.silu(x) * other,
    "add": lambda x, other: x + other,
    "rms_norm": rms_norm,
    "split_heads": split_heads,
    "merge_heads": merge_heads,
    "rotary": rotary,
    "attention": attention,
}


class _Layer(nn.Module):
    def __init__(self, layer: Layer) -> None:
        super().__init__()
        self.function, self.options = _FUNCTIONS[layer.kind], dict(layer.options)
        for name, shape in layer.parameters.items():
            if name.startswith(f"{layer.name}."):
                setattr(self, name.rpartition(".")[2], nn.Parameter(flow.zeros(shape)))

    def forward(self, *tensors: Any) -> Any:
        return self.function(*tensors, **self.options)


class Network(nn.Module):
    def __init__(self, setup: Setup) -> None:
        super().__init__()
        self.channels_last, self.wiring = setup.channels_last, model_layers(setup)
        for layer in self.wiring:
            parent, (*path, name) = self, layer.name.split(".")
            for part in path:
                if not hasattr(parent, part):
                    parent.add_module(part, nn.Module())
                parent = getattr(parent, part)
            parent.add_module(name, _Layer(layer))

    def forward(self, x: Any, tap: Callable[[str, Any], Any], mask: Any = None) -> Any:
        def find(name: str) -> Any:
            return reduce(getattr, name.split("."), self)

        if mask is None:
            tensors = {"images": x.permute(0, 3, 1, 2) if self.channels_last else x}
        else:
            positions = x * 0 + flow.arange(x.shape[1], device=x.device)
            tensors = {"input_ids": x, "attention_mask": mask, "position_ids": positions}
        for layer in self.wiring:
            given = [tensors[k] for k in layer.inputs] + [find(k) for k in layer.parameters]
            tensors[layer.name] = tap(layer.name, find(layer.name)(*given))
        return tensors[layer.name]
