"""Trains a recipe's steps as a user would, with nothing of the suite's.

``python bare.py TARGET DTYPE INPUTS [FACTORY]``, where the folder has ``weights.npz``,
``batches.npz`` and ``setup.json``. The model is ResNet-50, unless a factory makes another with
weights of its own. It prints each step's loss and seconds as JSON.
"""

import importlib
import json
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

Step = Callable[[Any, Any], float]
TARGETS = ("torch_dynamic", "paddle_dynamic", "paddle_static")


def made_by(factory: str) -> Any:
    source, _, name = factory.rpartition(":")
    if source.endswith(".py"):
        sys.path.insert(0, str(Path(source).parent))
        source = Path(source).stem
    return getattr(importlib.import_module(source), name)()


def torch_step(weights: Any, dtype: str, setup: dict[str, Any], factory: str) -> Step:
    import torch
    import torchvision

    if factory:
        model = made_by(factory)
    else:
        model = torchvision.models.resnet50(num_classes=setup["classes"]).to(getattr(torch, dtype))
        model.load_state_dict({k: torch.from_numpy(weights[k]) for k in weights}, strict=False)
    rate, momentum, decay = (setup[x] for x in ("learning_rate", "momentum", "weight_decay"))
    optimizer = torch.optim.SGD(model.parameters(), rate, momentum, weight_decay=decay)

    def step(images: Any, labels: Any) -> float:
        optimizer.zero_grad()
        logits = model(torch.from_numpy(images))
        loss = torch.nn.functional.cross_entropy(logits, torch.from_numpy(labels % logits.shape[1]))
        loss.backward()
        optimizer.step()
        return float(loss.detach())

    return step


def paddle_step(
    weights: Any, dtype: str, setup: dict[str, Any], factory: str, static: bool
) -> Step:
    import paddle

    paddle.set_default_dtype(dtype)
    model = (
        made_by(factory) if factory else paddle.vision.models.resnet50(num_classes=setup["classes"])
    )
    for name, tensor in () if factory else model.named_parameters():
        array = weights[
            name.replace("._mean", ".running_mean").replace("._variance", ".running_var")
        ]
        tensor.set_value(np.ascontiguousarray(array.T if name == "fc.weight" else array, dtype))
    rate, momentum, decay = (setup[x] for x in ("learning_rate", "momentum", "weight_decay"))
    optimizer = paddle.optimizer.Momentum(rate, momentum, model.parameters(), weight_decay=decay)
    forward = paddle.jit.to_static(model, full_graph=True, backend=None) if static else model

    def step(images: Any, labels: Any) -> float:
        optimizer.clear_grad(set_to_zero=False)
        logits = forward(paddle.to_tensor(images))
        loss = paddle.nn.functional.cross_entropy(
            logits, paddle.to_tensor(labels % logits.shape[1])
        )
        loss.backward()
        optimizer.step()
        return float(loss)

    return step


def main(target: str, dtype: str, folder: str, factory: str = "") -> None:
    setup = json.loads(Path(folder, "setup.json").read_text())
    with np.load(Path(folder, "weights.npz")) as weights:
        if target == "torch_dynamic":
            step = torch_step(weights, dtype, setup, factory)
        else:
            step = paddle_step(weights, dtype, setup, factory, target == "paddle_static")
    losses, seconds = [], []
    with np.load(Path(folder, "batches.npz")) as batches:
        for images, labels in zip(batches["images"], batches["labels"], strict=True):
            start = time.perf_counter()
            losses.append(step(images.astype(dtype), labels))
            seconds.append(time.perf_counter() - start)
    print(json.dumps({"losses": losses, "seconds": seconds}))


if __name__ == "__main__":
    main(*sys.argv[1:])
