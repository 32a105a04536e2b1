"""ResNet-50 from Chainer's links and functions, with taps that a static schedule records too."""

from typing import Any

import chainer
import chainer.functions as F
import chainer.links as L

from conformance import Layer, Setup, Taps, resnet50_layers

_OWN_NAMES = {"batch_norm": ("gamma", "beta", "avg_mean", "avg_var")}


class _Tap(chainer.FunctionNode):
    """An identity that keeps a copy of what passes through it, forward or backward."""

    def __init__(self, name: str, seen: Taps, kind: str = "outputs") -> None:
        self._name, self._seen, self._kind = name, seen, kind

    def forward(self, inputs: Any) -> Any:
        getattr(self._seen, self._kind)[self._name] = inputs[0].copy()
        return (inputs[0].copy(),)

    def backward(self, indexes: Any, gradients: Any) -> Any:
        return _Tap(self._name, self._seen, "gradients").apply(gradients)


class ResNet50(chainer.Chain):
    def __init__(self, setup: Setup) -> None:
        super().__init__()
        self.layers = resnet50_layers(setup.classes)
        self.tensors: dict[str, Any] = {}
        """Parameters, and the buffers' arrays."""
        self._links = {}
        for layer in (x for x in self.layers if x.parameters):
            with chainer.using_config("dtype", setup.dtype):
                self._links[layer.name] = link = _make_link(layer, setup)
            self.add_link(layer.name, link)
            own = _OWN_NAMES.get(layer.kind, ("W", "b"))
            for name, attribute in zip((*layer.parameters, *layer.buffers), own, strict=False):
                self.tensors[name] = getattr(link, attribute)

    def forward(self, images: Any, seen: Taps | None = None) -> Any:
        outputs = {"images": images}
        for layer in self.layers:
            y = self._apply(layer, *(outputs[name] for name in layer.inputs))
            outputs[layer.name] = y = y if seen is None else _Tap(layer.name, seen).apply((y,))[0]
        return y

    def _apply(self, layer: Layer, x: Any, *others: Any) -> Any:
        match layer.kind:
            case "relu":
                return F.relu(x)
            case "add":
                return x + others[0]
            case "max_pool":
                return F.max_pooling_2d(x, layer.kernel, layer.stride, layer.padding, False)
            case "average_pool":
                return F.average_pooling_2d(x, x.shape[2:])
        return self._links[layer.name](x)


def _make_link(layer: Layer, setup: Setup) -> Any:
    shape = layer.parameters[f"{layer.name}.weight"]
    if layer.kind == "batch_norm":
        return L.BatchNormalization(shape[0], decay=1 - setup.bn_momentum, eps=setup.bn_eps)
    if layer.kind == "linear":
        return L.Linear(shape[1], shape[0], initialW=0)
    window = layer.kernel, layer.stride, layer.padding
    return L.Convolution2D(shape[1], shape[0], *window, nobias=True, initialW=0)
