"""The built-in models: torchvision's ResNet-50, and any chain of layers."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from conformance import Layer, Setup, model_layers

_MODULES: dict[str, Callable[[Layer], Any]] = {
    "linear": lambda x: torch.nn.Linear(*x.parameters[f"{x.name}.weight"][::-1]),
    "gelu": lambda x: torch.nn.GELU(**x.options),
}


def make_model(setup: Setup) -> Any:
    if setup.model != "resnet50":
        return _Chain(model_layers(setup))
    import torchvision

    norm = partial(torch.nn.BatchNorm2d, eps=setup.bn_eps, momentum=setup.bn_momentum)
    return torchvision.models.resnet50(num_classes=setup.classes, norm_layer=norm)


class _Chain(torch.nn.Module):
    def __init__(self, layers: list[Layer]) -> None:
        super().__init__()
        for layer in layers:
            self.add_module(layer.name, _MODULES[layer.kind](layer))

    def forward(self, x: Any) -> Any:
        x = x.flatten(1)
        for module in self.children():
            x = module(x)
        return x
