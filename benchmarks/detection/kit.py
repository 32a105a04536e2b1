"""Ways to tamper with a framework underneath its adapter, the same in all three."""

import dataclasses
import importlib
import itertools
from collections.abc import Callable
from functools import partial, reduce
from typing import Any

Edit = Callable[[Any], None]


def patch(owner: Any, name: str, replacement: Callable[..., Any]) -> None:
    """`replacement` gets the original as its first argument."""
    original = getattr(owner, name)
    setattr(owner, name, lambda *args, **kwargs: replacement(original, *args, **kwargs))


def with_gradient(x: Any, factor: float) -> Any:
    """The same value, with its gradient scaled."""
    return x + (factor - 1) * (x - x.detach())


class Kit:
    """PyTorch's. The others override what is spelled differently."""

    module = "torch"
    running = ("running_mean", "running_var")
    network = "conformance_torch._model"
    """Where the adapter builds a model from its layers."""
    loss_user = "conformance_torch._model"

    def __init__(self) -> None:
        self.fw: Any = importlib.import_module(self.module)
        self.functional = self.fw.nn.functional
        self.model: Any = None
        self._edits: list[Edit] = []
        self._intercept_model()
        patch(importlib.import_module(self.network).Network, "__init__", self._build_network)

    def edit(self, name: str, edit: Edit) -> None:
        """Change a layer, or with an empty name the model, once it is built."""
        self._edits.append(lambda m: edit(reduce(getattr, filter(None, name.split(".")), m)))

    def forward(self, name: str, replacement: Callable[..., Any]) -> None:
        """Replace a layer's forward by ``replacement(original, layer, x)``."""

        def swap(layer: Any) -> None:
            base = type(layer)

            def forward(own: Any, x: Any, *rest: Any) -> Any:
                return replacement(lambda y: base.forward(own, y, *rest), own, x)

            layer.__class__ = type(base.__name__, (base,), {"forward": self._opaque(forward)})

        self.edit(name, swap)

    def untapped(self, name: str, replacement: Callable[..., Any]) -> None:
        """Like `forward`, in every training graph but the first to be traced, the tapped one."""
        traces = itertools.count()

        def forward(original: Any, layer: Any, x: Any) -> Any:
            return (
                replacement(original, layer, x) if layer.training and next(traces) else original(x)
            )

        self.forward(name, forward)

    def function(self, name: str, replacement: Callable[..., Any]) -> None:
        """Replace what a transformer's layer calls by ``replacement(original, *tensors)``."""

        def swap(layer: Any) -> None:
            original = partial(layer.function, **layer.options)

            def function(*tensors: Any) -> Any:
                return replacement(original, *tensors)

            layer.function, layer.options = self._opaque(function), {}

        self.edit(name, swap)

    def token_loss(self, replacement: Callable[..., Any]) -> None:
        """Replace a language model's by ``replacement(original, logits, labels, counted)``."""
        user: Any = importlib.import_module(self.loss_user)
        original = user.next_token_loss

        def next_token_loss(*tensors: Any) -> Any:
            return replacement(original, *tensors)

        user.next_token_loss = self._opaque(next_token_loss)

    def setup(self, changes: Callable[[Any], dict[str, Any]]) -> None:
        """The adapter builds with other settings than it is asked for."""
        adapter = importlib.import_module(f"conformance_{self.module}").adapter
        patch(
            importlib.import_module(adapter.module),
            "build",
            lambda original, setup: original(dataclasses.replace(setup, **changes(setup))),
        )

    def loss(self, replacement: Callable[..., Any]) -> None:
        """Replace cross entropy by ``replacement(original, logits, labels)``."""
        original = self.functional.cross_entropy

        def cross_entropy(logits: Any, labels: Any, **_: Any) -> Any:
            return replacement(original, logits, labels)

        self.functional.cross_entropy = self._opaque(cross_entropy)

    def optimizer(self, lr: float = 1, momentum: float = 1, decay: float = 1, **own: Any) -> None:
        """Scale the optimizer's settings, and add `nesterov`."""

        def create(original: Any, optimizer: Any, parameters: Any, **given: Any) -> None:
            factors = {"lr": lr, "momentum": momentum, "weight_decay": decay}
            given |= {key: given[key] * factor for key, factor in factors.items() if key in given}
            original(optimizer, parameters, **given | (own if given["lr"] else {}))

        patch(self._sgd(), "__init__", create)

    def after_step(self, action: Callable[[], None]) -> None:
        def step(original: Any, optimizer: Any) -> None:
            original(optimizer)
            action()

        patch(self._sgd(), "step", step)

    def keep_gradients(self) -> None:
        self._sgd().zero_grad = lambda *_, **__: None

    def scale(self, parameter: Any, factor: float) -> None:
        with self.fw.no_grad():
            parameter.copy_(parameter * factor)

    def trained(self) -> list[Any]:
        return list(self.model.parameters())

    def set(self, layer: Any, **settings: Any) -> None:
        """Settings have torch's names and meanings."""
        for name, value in settings.items():
            setattr(layer, name, value)

    def conv(self, x: Any, weight: Any, stride: int = 1, padding: int | None = None) -> Any:
        padding = weight.shape[-1] // 2 if padding is None else padding
        return self.functional.conv2d(x, weight, stride=[stride] * 2, padding=[padding] * 2)

    def constant(self, like: Any, array: Any) -> Any:
        return self.fw.tensor(array, dtype=like.dtype)

    def cast(self, x: Any, like: Any) -> Any:
        return x.to(like.dtype)

    def transposed(self, x: Any) -> Any:
        return x.transpose(2, 3)

    def _sgd(self) -> Any:
        return self.fw.optim.SGD

    def _build_network(self, original: Any, network: Any, *arguments: Any) -> None:
        original(network, *arguments)
        self._built(network)

    def _opaque(self, function: Callable[..., Any]) -> Any:
        return function

    def _built(self, model: Any) -> Any:
        self.model = model
        for edit in self._edits:
            edit(model)
        return model

    def _intercept_model(self) -> None:
        models = importlib.import_module("torchvision.models")
        patch(models, "resnet50", lambda original, **given: self._built(original(**given)))


class PaddleKit(Kit):
    module = "paddle"
    running = ("_mean", "_variance")
    network, loss_user = "conformance_paddle._network", "conformance_paddle._model"

    def optimizer(self, lr: float = 1, momentum: float = 1, decay: float = 1, **own: Any) -> None:
        def create(original: Any, optimizer: Any, **given: Any) -> None:
            given["learning_rate"] *= lr
            given["momentum"] *= momentum
            given["weight_decay"] = given["weight_decay"]._coeff * decay
            original(optimizer, **given | {f"use_{key}": value for key, value in own.items()})

        patch(self._sgd(), "__init__", create)

    def keep_gradients(self) -> None:
        self._sgd().clear_grad = lambda *_, **__: None

    def scale(self, parameter: Any, factor: float) -> None:
        with self.fw.no_grad():
            parameter.set_value(parameter * factor)

    def trained(self) -> list[Any]:
        return [parameter for parameter in self.model.parameters() if not parameter.stop_gradient]

    def set(self, layer: Any, **settings: Any) -> None:
        names = {"eps": "_epsilon", "momentum": "_momentum", "stride": "_stride"}
        for name, value in settings.items():
            setattr(layer, names[name], 1 - value if name == "momentum" else value)

    def constant(self, like: Any, array: Any) -> Any:
        return self.fw.to_tensor(array, dtype=like.dtype)

    def cast(self, x: Any, like: Any) -> Any:
        return x.astype(like.dtype)

    def transposed(self, x: Any) -> Any:
        return x.transpose([0, 1, 3, 2])

    def _sgd(self) -> Any:
        return self.fw.optimizer.Momentum

    def _opaque(self, function: Callable[..., Any]) -> Any:
        """Traced as it is, without `to_static`'s rewriting of the source."""
        return self.fw.jit.not_to_static(function)

    def _intercept_model(self) -> None:
        models = self.fw.vision.models
        patch(models, "resnet50", lambda original, **given: self._built(original(**given)))


class OneFlowKit(Kit):
    module = "oneflow"
    network, loss_user = "conformance_oneflow._network", "conformance_oneflow._eager"

    def __init__(self) -> None:
        importlib.import_module("conformance_oneflow._libraries")
        super().__init__()

    def after_step(self, action: Callable[[], None]) -> None:
        super().after_step(action)

        def call(original: Any, graph: Any, *inputs: Any) -> Any:
            results = original(graph, *inputs)
            if any(entry["optim"].param_groups[0]["lr"] for entry in graph._opts):
                self.fw._oneflow_internal.eager.Sync()
                action()
            return results

        patch(self.fw.nn.Graph, "__call__", call)

    def _intercept_model(self) -> None:
        """There is no model zoo to patch, so the model is caught on its way to a device."""

        def move(original: Any, module: Any, *where: Any) -> Any:
            return original(self._built(module) if hasattr(module, "layer4") else module, *where)

        patch(self.fw.nn.Module, "to", move)


KITS = {"torch": Kit, "paddle": PaddleKit, "oneflow": OneFlowKit}
