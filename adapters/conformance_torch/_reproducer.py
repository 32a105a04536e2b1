"""One operator in PyTorch. Copied whole into reproducers, so it imports nothing of ours."""

from typing import Any

import torch
import torch.nn.functional as F


def operator(name: str, settings: dict[str, Any], *x: Any) -> Any:
    if name == "Conv":
        return F.conv2d(*x, stride=settings["stride"], padding=settings["padding"])
    if name == "BatchNorm":
        inputs, weight, bias, mean, variance = x
        return F.batch_norm(
            inputs, mean, variance, weight, bias, True, settings["momentum"], settings["eps"]
        )
    if name == "FrozenBatchNorm":
        return F.batch_norm(x[0], x[3], x[4], x[1], x[2], False, eps=settings["eps"])
    if name == "MaxPool":
        return F.max_pool2d(x[0], settings["kernel"], settings["stride"], settings["padding"])
    if name == "GlobalAveragePool":
        return F.adaptive_avg_pool2d(x[0], 1)
    if name == "Linear":
        return F.linear(x[0].flatten(1), x[1], x[2])
    return {"ReLU": F.relu, "Add": torch.add, "CrossEntropy": F.cross_entropy}[name](*x)


def update(settings: dict[str, Any], weight: Any, gradient: Any, velocity: Any) -> Any:
    weight.grad = gradient
    optimizer = torch.optim.SGD([weight], lr=settings.pop("learning_rate"), **settings)
    optimizer.state[weight]["momentum_buffer"] = velocity
    optimizer.step()
    velocity = optimizer.state[weight]["momentum_buffer"]
    return torch.stack([weight, velocity] if settings["momentum"] else [weight])


def compute(case: dict[str, Any], arrays: list[Any]) -> Any:
    torch.backends.cudnn.allow_tf32 = False
    name, settings, method = case["operator"], case["settings"], case["method"]
    x = [torch.from_numpy(array).to(case["device"]) for array in arrays]
    if method == "apply":
        return update(settings, *x).cpu().numpy()
    dy = x.pop(0) if method == "backward" else None
    if name == "BatchNorm":
        spare = [torch.zeros_like(x[1]), torch.ones_like(x[1])]
        x = [x[0], *reversed(spare), *x[1:]] if method == "track" else [*x, *spare]
    run = operator
    if backend := {"static": "inductor", "aot": "aot_eager"}.get(case["mode"]):
        run = torch.compile(operator, backend=backend, fullgraph=True)
    if dy is not None:
        x[case["index"]].requires_grad_()
    result = run(name, settings, *x)
    if dy is not None:
        (result,) = torch.autograd.grad(result, x[case["index"]], dy)
    elif method == "track":
        result = x[3 + case["index"]]
    return result.detach().cpu().numpy()
