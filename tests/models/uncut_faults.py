"""Faults of 0.1% that only a compiled, uncut graph has, as a wrong fusion would be."""

import importlib.util

if importlib.util.find_spec("paddle"):
    import paddle as framework
    from small_paddle import Net

    Conv, Module = framework.nn.Conv2D, framework.nn.Layer
else:
    from small_torch import Net
    from small_torch import torch as framework

    Conv, Module = framework.nn.Conv2d, framework.nn.Module

F = framework.nn.functional


def is_compiled(x):
    if framework.__name__ == "paddle":
        return not framework.in_dynamic_mode()
    return x.is_lazy if framework.__name__ == "oneflow" else framework.compiler.is_compiling()


def steeper(x):
    return x + 0.001 * (x - x.detach())


class Fused(Conv):
    """A cut replaces its argument, and leaves the keyword alone."""

    def forward(self, x, uncut=None):
        weight = self.weight * 1
        if x is uncut and is_compiled(x):
            weight = steeper(weight) if self.wrong == "weight" else weight
            x = steeper(x) if self.wrong == "input" else x
        return F.conv2d(x, weight, self.bias, padding=1)


def planted(wrong):
    model = Net()
    model.second.conv = Fusing(8, wrong)
    return model


def weight_gradient():
    return planted("weight")


def input_gradient():
    return planted("input")


class Fusing(Module):
    def __init__(self, channels, wrong, **options):
        super().__init__()
        self.conv = Fused(channels, channels, 3, padding=1, **options)
        self.conv.wrong = wrong

    def forward(self, x):
        return self.conv(x, uncut=x)


def paddle_resnet50():
    model = framework.vision.models.resnet50()
    model.layer3[1].conv2 = Fusing(256, "weight", bias_attr=False)
    return model
