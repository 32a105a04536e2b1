"""ResNet-50 on Autograd, the library that differentiates NumPy code. It runs in a worker."""

from collections.abc import Mapping
from importlib.metadata import version
from typing import Any

import autograd.numpy as np
from autograd import value_and_grad
from autograd.tracer import getval

from conformance import Batch, Environment, Evaluation, Layer, Part, Setup, Taps, Unavailable
from conformance import resnet50_layers as layers


def environment(mode: str, device: str) -> Environment:
    if device != "cpu":
        raise Unavailable("Autograd runs only on the CPU.")
    return Environment(versions={"autograd": version("autograd")})


def build(setup: Setup) -> "Trainer":
    extras = setup.nesterov, setup.dampening, setup.clip_norm, setup.clip_value, setup.schedule
    if (setup.optimizer, setup.implementation) != ("sgd", "default") or any(extras):
        raise Unavailable("this adapter has only SGD with momentum and weight decay.")
    return Trainer(setup)


def windows(x: Any, layer: Layer, fill: float) -> Any:
    """[N, C, H, W] to [kernel * kernel, N, C, rows, columns]."""
    edges = [(0, 0), (0, 0), *[(layer.padding, layer.padding)] * 2]
    x = np.pad(x, edges, "constant", constant_values=fill)
    ends = x.shape[2] - layer.kernel + 1
    cuts = [slice(start, start + ends, layer.stride) for start in range(layer.kernel)]
    return np.stack([x[:, :, rows, columns] for rows in cuts for columns in cuts])


class Trainer:
    def __init__(self, setup: Setup) -> None:
        self.setup, self.layers = setup, layers(setup.classes)
        self.state: dict[Part, dict[str, Any]] = {"value": {}, "gradient": {}, "velocity": {}}

    def load(self, values: Mapping[str, Any], velocities: Mapping[str, Any]) -> None:
        self.state["value"] |= {k: x.astype(self.setup.dtype) for k, x in values.items()}
        self.state["velocity"] |= {k: x.astype(self.setup.dtype) for k, x in velocities.items()}

    def read(self, name: str, part: Part = "value") -> Any:
        return self.state[part].get(name, np.zeros_like(self.state["value"][name]))

    def train_step(self, batch: Batch, taps: Taps | None = None) -> float:
        taps, setup = taps or Taps(), self.setup
        weights = {name: self.read(name) for x in self.layers for name in x.parameters}
        # A zero is added to each layer's output, and its gradient is that output's.
        self.forward(batch, weights, {}, taps)
        zeros = {name: np.zeros_like(x) for name, x in taps.outputs.items()}
        loss, found = value_and_grad(lambda x: self.forward(batch, x, x, taps))(weights | zeros)
        taps.gradients = {name: found[name].astype(setup.dtype) for name in zeros}
        for name, weight in weights.items():
            self.state["gradient"][name] = gradient = found[name].astype(setup.dtype)
            velocity = setup.momentum * self.read(name, "velocity") + gradient
            velocity += setup.weight_decay * weight
            self.load({name: weight - setup.learning_rate * velocity}, {name: velocity})
        return float(loss)

    def evaluate(self, batch: Batch, taps: Taps | None = None) -> Evaluation:
        loss = self.forward(batch, self.state["value"], {}, taps := taps or Taps())
        hits = np.argsort(-taps.outputs["fc"])[:, :5] == batch.labels[:, None]
        top1, top5 = (float(hits[:, :k].any(axis=1).mean()) for k in (1, 5))
        return Evaluation(float(loss), taps.outputs["fc"], top1, top5)

    def evidence(self) -> str:
        return "eager"

    def forward(self, batch: Batch, weights: Any, zeros: Any, taps: Taps) -> Any:
        """Return the loss. It trains if there are `zeros`."""
        tensors = {"images": batch.images, **weights}
        for layer in self.layers:
            y = self.apply(
                layer, bool(zeros), *map(tensors.get, (*layer.inputs, *layer.parameters))
            )
            taps.outputs[layer.name] = getval(y)
            tensors[layer.name] = y + zeros[layer.name] if zeros else y
        logits = tensors["fc"] - getval(tensors["fc"]).max(axis=1, keepdims=True)
        chosen = logits[np.arange(len(logits)), batch.labels]
        return np.mean(np.log(np.exp(logits).sum(axis=1)) - chosen)

    def apply(self, layer: Layer, training: bool, x: Any, *rest: Any) -> Any:
        match layer.kind:
            case "conv":
                kernel = rest[0].reshape(*rest[0].shape[:2], -1)
                return np.tensordot(kernel, windows(x, layer, 0), ([2, 1], [0, 2])).swapaxes(0, 1)
            case "batch_norm":
                mean, variance = self.statistics(layer, training, x)
                scale = rest[0] / np.sqrt(variance + self.setup.bn_eps)
                return (x - mean[:, None, None]) * scale[:, None, None] + rest[1][:, None, None]
            case "relu":
                return x * (x > 0)
            case "add":
                return x + rest[0]
            case "max_pool":
                return np.max(windows(x, layer, -np.inf), axis=0)
            case "average_pool":
                return np.mean(x, axis=(2, 3), keepdims=True)
        return np.dot(x.reshape(len(x), -1), rest[0].T) + rest[1]

    def statistics(self, layer: Layer, training: bool, x: Any) -> Any:
        if not training:
            return map(self.read, layer.buffers)
        mean, variance, count = np.mean(x, (0, 2, 3)), np.var(x, (0, 2, 3)), x[:, 0].size
        share, unbiased = self.setup.bn_momentum, variance * count / (count - 1)
        for name, new in zip(layer.buffers, (mean, unbiased), strict=True):
            self.load({name: (1 - share) * self.read(name) + share * getval(new)}, {})
        return mean, variance
