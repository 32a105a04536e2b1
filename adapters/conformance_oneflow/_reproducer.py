"""One operator in OneFlow. Copied whole into reproducers, so it imports nothing of ours."""

import ctypes
import importlib
import sys
from pathlib import Path
from typing import Any

# The wheel needs these even without a GPU.
for _pattern in ("libcublasLt.so.11", "libcublas.so.11", "libcudnn.so.8"):
    for _path in (x for entry in sys.path for x in Path(entry).glob(f"nvidia/*/lib/{_pattern}")):
        ctypes.CDLL(str(_path))
flow: Any = importlib.import_module("oneflow")
nn: Any = flow.nn


class Operator(nn.Module):
    """Its arguments are parameters, so that a graph gives their gradients."""

    def __init__(self, case: dict[str, Any], x: list[Any]) -> None:
        super().__init__()
        self.case, self.count = case, len(x)
        for i, tensor in enumerate(x):
            if tensor.is_floating_point() and i < 3 and (case["method"] != "apply" or i == 0):
                self.register_parameter(f"x{i}", nn.Parameter(tensor))
            else:
                self.register_buffer(f"x{i}", tensor)

    def forward(self) -> Any:
        name, settings, functional = self.case["operator"], self.case["settings"], nn.functional
        x = [getattr(self, f"x{i}") for i in range(self.count)]
        if name == "Conv":
            stride, padding = ([settings[key]] * 2 for key in ("stride", "padding"))
            return functional.conv2d(x[0], x[1], stride=stride, padding=padding)
        if name in ("BatchNorm", "FrozenBatchNorm"):
            options = {"momentum": settings.get("momentum", 0.1), "epsilon": settings["eps"]}
            training = name == "BatchNorm"
            return flow._C.normalization(
                x[0], x[3], x[4], x[1], x[2], axis=1, is_training=training, **options
            )
        if name == "MaxPool":
            return functional.max_pool2d(
                x[0], *(settings[k] for k in ("kernel", "stride", "padding"))
            )
        if name == "GlobalAveragePool":
            return functional.adaptive_avg_pool2d(x[0], (1, 1))
        if name == "Linear":
            return functional.linear(x[0].flatten(1), x[1], x[2])
        if name == "Update":
            return x[0] * x[1]
        return {"ReLU": flow.relu, "Add": flow.add, "CrossEntropy": functional.cross_entropy}[name](
            *x
        )


class Step(nn.Graph):
    def __init__(self, module: Any, optimizer: Any) -> None:
        super().__init__()
        self.module, self.own = module, module.parameters
        self.add_optimizer(optimizer)

    def build(self, dy: Any) -> Any:
        return step(self.module, self.own, dy)


def step(module: Any, parameters: Any, dy: Any) -> Any:
    y = module()
    (y * dy).sum().backward()
    return y, [parameter.grad for parameter in parameters()]


def compute(case: dict[str, Any], arrays: list[Any]) -> Any:
    settings, method = case["settings"], case["method"]
    x = [flow.tensor(array.reshape(array.shape or 1), device=case["device"]) for array in arrays]
    dy = x.pop(0) if method == "backward" else flow.ones(1, dtype=x[0].dtype, device=x[0].device)
    if case["operator"] == "BatchNorm":
        spare = [flow.zeros_like(x[1]), flow.ones_like(x[1])]
        x = [x[0], *reversed(spare), *x[1:]] if method == "track" else [*x, *spare]
    module = Operator(case, x)
    options = dict(settings) if method == "apply" else {"learning_rate": 0.0}
    optimizer = flow.optim.SGD(module.parameters(), lr=options.pop("learning_rate"), **options)
    moving = bool(options.get("momentum"))
    if case["mode"] == "static":
        graph = Step(module, optimizer)
        graph.load_state_dict({"module.x0-momentum": x[2]} if moving else {})
        y, gradients = graph(dy)
        velocity = graph.state_dict().get("module.x0-momentum")
    else:
        optimizer._state[module.x0].update({"momentum_buf": x[2]} if moving else {})
        y, gradients = step(module, module.parameters, dy)
        optimizer.step()
        velocity = optimizer._state[module.x0].get("momentum_buf")
    if method == "apply":
        y = flow.stack([module.x0, velocity] if moving else [module.x0])
    elif method != "forward":
        index = case["index"]
        y = gradients[index] if method == "backward" else getattr(module, f"x{3 + index}")
    return y.numpy()
