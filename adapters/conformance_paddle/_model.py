"""Paddle's model and loss, and the translation of its conventions."""

from collections.abc import Callable
from typing import Any

import numpy as np
import paddle
from numpy.typing import NDArray

from conformance import Batch, Layer, Setup, model_layers
from conformance_paddle._precision import widened

_DEFAULT_BN = {"_epsilon": 1e-5, "_momentum": 0.9}
_CHANNELS_LAST = {"_data_format": "NHWC", "data_format": "NHWC", "_channel_dim": 3}


_LAYERS: dict[str, Callable[[Layer], Any]] = {
    "linear": lambda x: paddle.nn.Linear(*x.parameters[f"{x.name}.weight"][::-1]),
    "gelu": lambda x: paddle.nn.GELU(x.options.get("approximate") == "tanh"),
}


class _Chain(paddle.nn.Layer):
    def __init__(self, setup: Setup) -> None:
        super().__init__()
        self._channels_last = setup.channels_last
        for layer in model_layers(setup):
            self.add_sublayer(layer.name, _LAYERS[layer.kind](layer))

    def forward(self, x: Any) -> Any:
        x = (x.transpose([0, 3, 1, 2]) if self._channels_last else x).flatten(1)
        for layer in self.children():
            x = layer(x)
        return x


def make_model(setup: Setup) -> Any:
    if setup.model != "resnet50":
        return _Chain(setup)
    model = paddle.vision.models.resnet50(num_classes=setup.classes)
    # The model takes no batch-norm settings. Where the recipe asks for Paddle's documented
    # defaults the layers are left alone, so that a build with other defaults is noticed.
    wanted = {"_epsilon": setup.bn_eps, "_momentum": 1 - setup.bn_momentum}
    for key, value in wanted.items():
        if np.float32(value) != np.float32(_DEFAULT_BN[key]):
            for layer in model.sublayers():
                if isinstance(layer, paddle.nn.BatchNorm2D):
                    setattr(layer, key, value)
    if setup.channels_last:
        _use_channels_last(model)
    return model


def _use_channels_last(model: Any) -> None:
    """Its layers have the setting, but the model does not pass it on."""
    for layer in model.sublayers():
        for key, value in _CHANNELS_LAST.items():
            if hasattr(layer, key):
                setattr(layer, key, value)


def to_own_layout(batch: Batch, setup: Setup) -> Batch:
    images = batch.images.transpose(0, 2, 3, 1) if setup.channels_last else batch.images
    return Batch(np.ascontiguousarray(images), batch.labels)


def from_own_layout(taps: dict[str, NDArray[Any]], setup: Setup) -> dict[str, NDArray[Any]]:
    last = setup.channels_last
    return {k: x.transpose(0, 3, 1, 2) if last and x.ndim == 4 else x for k, x in taps.items()}


def named_tensors(model: Any) -> dict[str, Any]:
    """Parameters and buffers, under torchvision's names."""
    return {
        name.replace("._mean", ".running_mean").replace("._variance", ".running_var"): tensor
        for name, tensor in model.named_parameters()
    }


def relayout(array: NDArray[Any]) -> NDArray[Any]:
    """Between torchvision's layout and Paddle's, either way."""
    return array.T if array.ndim == 2 else array


def loss_and_accuracy(logits: Any, labels: Any, training: bool) -> tuple[Any, list[Any]]:
    logits = widened(logits)
    loss = paddle.nn.functional.cross_entropy(logits, labels)
    if training:
        return loss, []
    column = labels.reshape([-1, 1])
    return loss, [paddle.metric.accuracy(logits, column, k=min(k, logits.shape[1])) for k in (1, 5)]
