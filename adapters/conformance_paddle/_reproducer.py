"""One operator in Paddle. Copied whole into reproducers, so it imports nothing of ours."""

from typing import Any

import paddle
import paddle.nn.functional as F


def operator(name: str, settings: dict[str, Any], x: list[Any]) -> Any:
    if name == "Conv":
        return F.conv2d(x[0], x[1], stride=settings["stride"], padding=settings["padding"])
    if name in ("BatchNorm", "FrozenBatchNorm"):
        keep = 1 - settings.get("momentum", 0.1)
        return F.batch_norm(
            x[0], x[3], x[4], x[1], x[2], name == "BatchNorm", keep, settings["eps"]
        )
    if name == "MaxPool":
        return F.max_pool2d(x[0], settings["kernel"], settings["stride"], settings["padding"])
    if name == "GlobalAveragePool":
        return F.adaptive_avg_pool2d(x[0], 1)
    if name == "Linear":
        return F.linear(x[0].flatten(1), x[1].t(), x[2])
    return {"ReLU": F.relu, "Add": paddle.add, "CrossEntropy": F.cross_entropy}[name](*x)


def update(settings: dict[str, Any], value: Any, gradient: Any, velocity: Any) -> Any:
    weight = paddle.create_parameter(value.shape, value.dtype)
    optimizer = paddle.optimizer.Momentum(
        learning_rate=settings["learning_rate"],
        momentum=settings["momentum"],
        parameters=[weight],
        weight_decay=paddle.regularizer.L2Decay(settings["weight_decay"]),
    )
    (weight * gradient).sum().backward()
    optimizer.step()  # Creates the velocity.
    weight.set_value(value)
    optimizer._get_accumulator("velocity", weight).set_value(velocity)
    optimizer.step()
    velocity = optimizer._get_accumulator("velocity", weight)
    return paddle.stack([weight, velocity] if settings["momentum"] else [weight])


def compute(case: dict[str, Any], arrays: list[Any]) -> Any:
    paddle.set_device(case["device"].replace("cuda", "gpu"))
    name, settings, method, mode = (case[key] for key in ("operator", "settings", "method", "mode"))
    x = [paddle.to_tensor(array) for array in arrays]
    if method == "apply":
        return update(settings, *x).numpy()
    dy = x.pop(0) if method == "backward" else None
    if name == "BatchNorm":
        spare = [paddle.zeros_like(x[1]), paddle.ones_like(x[1])]
        x = [x[0], *reversed(spare), *x[1:]] if method == "track" else [*x, *spare]
    run = operator
    if mode != "dynamic":
        paddle.base.core._set_prim_all_enabled("prim" in mode)
        backend = "CINN" if "cinn" in mode else None
        run = paddle.jit.to_static(operator, full_graph=True, backend=backend)
    for tensor in x[:3]:
        tensor.stop_gradient = not tensor.is_floating_point()
    result = run(name, settings, x)
    if dy is not None:
        (result * dy).sum().backward()
        result = x[case["index"]].grad
    elif method == "track":
        result = x[3 + case["index"]]
    return result.numpy()
