"""Paddle's model and loss, and the translation of its conventions."""

import re
from collections.abc import Iterable
from typing import Any

import numpy as np
import paddle
from numpy.typing import NDArray

from conformance import Batch, Setup, TokenBatch, model_layers
from conformance_paddle._network import Network
from conformance_paddle._ops_transformer import next_token_loss
from conformance_paddle._precision import widened

_DEFAULT_BN = {"_epsilon": 1e-5, "_momentum": 0.9}
_CHANNELS_LAST = {"_data_format": "NHWC", "data_format": "NHWC", "_channel_dim": 3}


def make_model(setup: Setup) -> Any:
    if setup.model != "resnet50":
        return Network(setup)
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


def own_arrays(part: Batch | TokenBatch, whole: Batch | TokenBatch, setup: Setup) -> dict[str, Any]:
    """A batch's fields, and for text this part's share of the labels that count."""
    if isinstance(part, TokenBatch):
        share = whole.counted * len(part.labels) / len(whole.labels)
        return part._asdict() | {"counted": np.array(share, setup.dtype)}
    images = part.images.transpose(0, 2, 3, 1) if setup.channels_last else part.images
    return {"images": np.ascontiguousarray(images), "labels": part.labels}


def split_inputs(tensors: dict[str, Any]) -> tuple[list[Any], Any, Any]:
    """Into what the model takes, the labels, and what a language model's sums are divided by."""
    inputs = [x for name, x in tensors.items() if name not in ("labels", "counted")]
    return inputs, tensors["labels"], tensors.get("counted")


def from_own_layout(taps: dict[str, NDArray[Any]], setup: Setup) -> dict[str, NDArray[Any]]:
    last = setup.channels_last
    return {k: x.transpose(0, 3, 1, 2) if last and x.ndim == 4 else x for k, x in taps.items()}


def named_tensors(model: Any) -> dict[str, Any]:
    """Parameters and buffers, under torchvision's names."""
    return {
        name.replace("._mean", ".running_mean").replace("._variance", ".running_var"): tensor
        for name, tensor in model.named_parameters()
    }


class Layouts:
    """Paddle keeps a linear layer's weight transposed."""

    def __init__(self, setup: Setup) -> None:
        self._transposed = {f"{x.name}.weight" for x in model_layers(setup) if x.kind == "linear"}

    def convert(self, name: str, array: NDArray[Any]) -> NDArray[Any]:
        """Between the contract's layout and Paddle's, either way."""
        return array.T if name in self._transposed else array


def loss_and_accuracy(logits: Any, labels: Any, counted: Any, training: bool) -> tuple[Any, Any]:
    logits, ks = widened(logits), () if training else (1, min(5, logits.shape[-1]))
    if counted is None:
        loss = paddle.nn.functional.cross_entropy(logits, labels)
        return loss, [paddle.metric.accuracy(logits, labels.reshape([-1, 1]), k) for k in ks]
    hits = (logits[:, :-1].topk(k)[1] == labels[:, 1:].unsqueeze(2) for k in ks)
    top = [x.astype(counted.dtype).sum() / counted for x in hits]
    return next_token_loss(logits, labels, counted), top


def fused_kernels(setup: Setup, names: Iterable[str]) -> str:
    """What the evidence says of a language model that ran the operators with these names."""
    own = {x.rpartition(".")[2] for x in names if re.search("attn|attention|norm$|swiglu$", x)}
    own -= {"squared_l2_norm"}
    return f"; fused kernels: {', '.join(sorted(own)) or 'none'}" * bool(setup.config)
