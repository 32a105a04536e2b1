"""The built-in models: torchvision's ResNet-50, and any other from its layers."""

from collections.abc import Callable
from functools import partial
from typing import Any
from unittest.mock import patch

import torch
import torch.nn.functional as F

from conformance import Layer, Setup, model_layers
from conformance_torch._ops_transformer import (
    addmm,
    attention,
    merge_heads,
    next_token_loss,
    rotary,
    split_heads,
)

# Each takes a layer's inputs, its parameters and its options.
_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "linear": lambda x, *own, flatten=True: F.linear(x.flatten(1) if flatten else x, *own),
    "addmm": lambda *tensors, flatten: addmm(*tensors),
    "embedding": lambda ids, weight, padding_index=None: F.embedding(ids, weight, padding_index),
    "layer_norm": lambda x, *own, eps: F.layer_norm(x, x.shape[-1:], *own, eps),
    "rms_norm": lambda x, weight, eps: F.rms_norm(x, x.shape[-1:], weight, eps),
    "gelu": lambda x, **options: F.gelu(x, **options),
    "swiglu": lambda x, other: F.silu(x) * other,
    "add": lambda x, other: x + other,
    "split_heads": split_heads,
    "merge_heads": merge_heads,
    "rotary": rotary,
    "attention": attention,
}


def make_model(setup: Setup) -> Any:
    if setup.model != "resnet50":
        return Network(model_layers(setup))
    import torchvision

    norm = partial(torch.nn.BatchNorm2d, eps=setup.bn_eps, momentum=setup.bn_momentum)
    # Every weight is loaded next, and drawing them takes as long as a step.
    with patch.multiple(torch.nn.init, kaiming_normal_=_zeros, kaiming_uniform_=_zeros):
        return torchvision.models.resnet50(num_classes=setup.classes, norm_layer=norm)


def _zeros(weight: Any, **_: Any) -> Any:
    return torch.nn.init.zeros_(weight)


class _Layer(torch.nn.Module):
    def __init__(self, layer: Layer) -> None:
        super().__init__()
        self.function, self.options = _FUNCTIONS[layer.kind], dict(layer.options)
        for name, shape in layer.parameters.items():
            if name.startswith(f"{layer.name}."):
                setattr(self, name.rpartition(".")[2], torch.nn.Parameter(torch.zeros(shape)))

    def forward(self, *tensors: Any) -> Any:
        return self.function(*tensors, **self.options)


class Network(torch.nn.Module):
    def __init__(self, layers: list[Layer]) -> None:
        super().__init__()
        self._wiring = [(x.name, x.inputs, tuple(x.parameters)) for x in layers]
        for layer in layers:
            parent, (*path, name) = self, layer.name.split(".")
            for part in path:
                if not hasattr(parent, part):
                    parent.add_module(part, torch.nn.Module())
                parent = getattr(parent, part)
            parent.add_module(name, _Layer(layer))

    def forward(self, x: Any, mask: Any = None) -> Any:
        tensors = {"images": x}
        if mask is not None:
            positions = torch.arange(x.shape[1], device=x.device).expand_as(x)
            tensors = {"input_ids": x, "attention_mask": mask, "position_ids": positions}
        for name, inputs, parameters in self._wiring:
            given = [tensors[k] for k in inputs] + [self._find(k) for k in parameters]
            tensors[name] = self._find(name)(*given)
        return tensors[name]

    def _find(self, name: str) -> Any:
        found = self
        for part in name.split("."):
            found = getattr(found, part)
        return found


def loss_and_accuracy(logits: Any, labels: Any, counted: Any, training: bool) -> tuple[Any, Any]:
    """`counted` is what a language model's sums are divided by."""
    # On CUDA, autocast would leave the log-softmax inside the cross entropy in 16 bits.
    logits = logits.to(torch.promote_types(logits.dtype, torch.float32))
    if counted is None:
        loss, rows = F.cross_entropy(logits, labels), logits
    else:
        loss = next_token_loss(logits, labels, counted)
        rows, labels = logits[:, :-1], labels[:, 1:]
    if training:
        return loss, []
    hits = rows.topk(min(5, rows.shape[-1])).indices == labels[..., None]
    total = len(labels) if counted is None else counted
    return loss, [hits[..., :k].sum() / total for k in (1, 5)]


def fused_kernels(model: Any, inputs: tuple[Any, ...]) -> list[str]:
    """Those of attention and the norms that torch dispatches to for these inputs."""
    from torch.utils._python_dispatch import TorchDispatchMode

    names = set()

    class Noting(TorchDispatchMode):
        def __torch_dispatch__(self, function: Any, _: Any, args: Any, kwargs: Any = None) -> Any:
            names.add(function.overloadpacket.__name__)
            return function(*args, **kwargs or {})

    with Noting():
        model(*inputs)
    return sorted(x for x in names if "attention" in x or "norm" in x)
