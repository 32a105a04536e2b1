"""A user's `paddle.nn.Layer`, as the suite's model check runs it."""

import inspect
import pickle
import sys
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import ExitStack, contextmanager, nullcontext
from typing import Any
from unittest.mock import patch

import numpy as np
import paddle
from numpy.typing import NDArray

from conformance import Setup
from conformance_paddle import _internals
from conformance_paddle._to_static import StaticLayer
from conformance_paddle._user_draws import steered

Arrays = dict[str, NDArray[Any]]

_BUFFERS = {"_mean": "running_mean", "_variance": "running_var"}
_SETTINGS = {"epsilon": "eps", "ksize": "kernel_size"}
_UPDATE_SETTINGS = {
    "_beta1": "beta1",
    "_beta2": "beta2",
    "_epsilon": "eps",
    "_momentum": "momentum",
    "_use_nesterov": "nesterov",
    "_amsgrad": "amsgrad",
}
_RECOMPUTE = "paddle.distributed.fleet.recompute.recompute"


class _Pass(paddle.nn.Layer):
    """`to_static` converts the user's code, and only traces the suite's."""

    def __init__(self, model: Any, run: Callable[..., Any]) -> None:
        super().__init__()
        self.model = model
        convert = paddle.jit.dy2static.Call
        self.run = paddle.jit.not_to_static(lambda given: run(convert(model), given))

    def forward(self, given: dict[str, Any]) -> Any:
        return paddle.in_dynamic_mode(), self.run(given)


class PaddleModel:
    recomputes = False
    steered = staticmethod(steered)

    def __init__(self, model: Any, setup: Setup) -> None:
        self._model, self._setup = model, setup
        # `to` would cast index tables and boolean masks too.
        _internals.cast_floats(model, setup.dtype)
        self.modules = dict(model.named_sublayers(include_self=True))
        self._static: dict[str, tuple[_Pass, StaticLayer]] = {}
        self._places: dict[str, tuple[Any, str]] = {}
        self._counters = []
        for name, tensor in (*model.named_parameters(), *model.named_buffers()):
            owner, dot, last = name.rpartition(".")
            if self.is_float(tensor):
                self._places[owner + dot + _BUFFERS.get(last, last)] = self.modules[owner], last
            elif not isinstance(self.modules[owner], paddle.nn.layer.rnn.RNNBase):
                self._counters.append(((self.modules[owner], last), tensor.numpy()))

    def settings(self, module: Any) -> dict[str, Any]:
        stripped = {name.lstrip("_"): x for name, x in vars(module).items()}
        found = {_SETTINGS.get(name, name): x for name, x in stripped.items()}
        if "_variance" in _internals.parameters_of(module):
            found["momentum"] = 1 - float(found["momentum"])
            layout = found.get("data_format") or found.get("data_layout", "")
            found["channels_last"] = layout[1:2] != "C"
        if "exclusive" in found:
            found["count_include_pad"] = not found["exclusive"]
        if isinstance(found.get("approximate"), bool):
            found["approximate"] = "tanh" if found["approximate"] else "none"
        return found

    def treatments(self) -> dict[str, str]:
        return {name: _treatment(*place) for name, place in self._places.items()}

    def tied(self) -> dict[str, str]:
        first = {id(getattr(*place)): name for name, place in self._places.items()}
        return {
            key: first[id(x)]
            for owner, module in self.modules.items()
            for name, x in _internals.parameters_of(module).items()
            if id(x) in first and name not in _BUFFERS
            if (key := f"{owner}.{name}".lstrip(".")) != first[id(x)]
        }

    def unsaved(self) -> Arrays:
        """A tensor that is assigned to a layer becomes such a buffer too."""
        return {
            f"{owner}.{name}".lstrip("."): self.array(x)
            for owner, module in self.modules.items()
            for name, x in _internals.buffers_of(module).items()
            if x is not None and name in _internals.unsaved_buffers(module)
        }

    def read(self, name: str) -> NDArray[Any]:
        return self._relayout(name, getattr(*self._places[name]).numpy())

    def load(self, values: Mapping[str, NDArray[Any]]) -> None:
        for name, value in values.items():
            array = np.array(self._relayout(name, value), self._setup.dtype, order="C")
            getattr(*self._places[name]).set_value(array)

    def load_gradients(self, values: Mapping[str, NDArray[Any]]) -> None:
        """Through a backward pass, which alone can make a gradient that is not there."""
        for parameter in self._model.parameters():
            parameter.clear_gradient(False)
        for name, value in values.items():
            weight = getattr(*self._places[name])
            array = np.array(self._relayout(name, value), self._setup.dtype, order="C")
            weight.clone().backward(paddle.to_tensor(array))

    def update_settings(self, optimizer: Any, name: str) -> dict[str, Any]:
        if not isinstance(optimizer, paddle.optimizer.Optimizer):
            return {}
        weight, own = getattr(*self._places[name]), vars(optimizer)
        ratio = own.get("_lr_ratio") or (lambda _: 1.0)
        rate = optimizer.get_lr() * weight.optimize_attr.get("learning_rate", 1.0) * ratio(weight)
        return {new: own[old] for old, new in _UPDATE_SETTINGS.items() if old in own} | {"lr": rate}

    def save(self, path: str) -> None:
        paddle.save(self._model.state_dict(), path)

    def rewind(self) -> None:
        for place, first in self._counters:
            getattr(*place).set_value(first)

    def hook(
        self, name: str, before: Callable[[Any], Any], after: Callable[[Any, Any], Any]
    ) -> Callable[[], object]:
        first = self.modules[name].register_forward_pre_hook(lambda _, x: before(x))
        second = self.modules[name].register_forward_post_hook(lambda _, x, y: after(x, y))
        return lambda: (first.remove(), second.remove())

    def random_state(self) -> bytes:
        return pickle.dumps(paddle.get_rng_state())

    def is_float(self, value: Any) -> bool:
        kinds = paddle.Tensor, paddle.static.Variable, paddle.pir.Value
        return isinstance(value, kinds) and bool(paddle.is_floating_point(value))

    def array(self, tensor: Any) -> NDArray[Any]:
        return np.asarray(tensor.numpy())

    def cross_entropy(self, logits: Any, labels: Any) -> Any:
        """Paddle's own stops at 64, which an untrained model's loss in eval can pass."""
        shifted = logits - logits.max(1, keepdim=True).detach()
        chosen = paddle.nn.functional.one_hot(labels, logits.shape[1]).astype(logits.dtype)
        own = paddle.where(chosen > 0, shifted, paddle.zeros_like(shifted))
        return (shifted.exp().sum(1).log() - own.sum(1)).mean()

    def execute(
        self,
        kind: str,
        run: Callable[..., Any],
        inputs: Mapping[str, NDArray[Any]],
        tracked: Collection[str] | None,
    ) -> tuple[float, Arrays, Arrays]:
        tensors = {
            name: paddle.to_tensor(
                np.array(x, order="C"), stop_gradient=name not in (tracked or ())
            )
            for name, x in inputs.items()
        }
        for parameter in self._model.parameters():
            parameter.clear_gradient(False)
        with paddle.set_grad_enabled(tracked is not None), nullcontext() if kind else self._plain():
            if kind and self._setup.mode != "dynamic":
                scalar, seen = self._converted(kind, run, tracked is not None)(tensors)[1]
            else:
                scalar, seen = run(self._model, tensors)
        gradients = {}
        if tracked is not None and not scalar.stop_gradient:
            scalar.backward()
            leaves = {name: getattr(*place) for name, place in self._places.items()}
            for name, leaf in (leaves | {name: tensors[name] for name in tracked}).items():
                if leaf.grad is not None:
                    gradients[name] = self._relayout(name, leaf.grad.numpy())
        return float(scalar), {name: self.array(x) for name, x in seen.items()}, gradients

    def evidence(self) -> str:
        return "; ".join(static.evidence() for _, static in self._static.values()) or "eager"

    @contextmanager
    def _plain(self) -> Iterator[None]:
        def directly(original: Any, before: int) -> Any:
            """`original` takes the function, its own options, and the function's arguments."""
            options = len(inspect.getfullargspec(original).args) - before

            def call(function: Any, *arguments: Any, **named: Any) -> Any:
                self.recomputes = True
                return function(*arguments[options:], **named)

            return call

        with ExitStack() as stack:
            if own := sys.modules.get(_RECOMPUTE):
                layer, hooked = own.RecomputeFunction, getattr(own, _internals.RECOMPUTE_BY_HOOKS)
                stack.enter_context(patch.object(layer, "apply", directly(layer.forward, 2)))
                stack.enter_context(patch.object(own, hooked.__name__, directly(hooked, 1)))
            translator = paddle.jit.dy2static.program_translator.ProgramTranslator()
            stack.enter_context(patch.object(translator, "enable_to_static", False))
            yield

    def _converted(self, kind: str, run: Callable[..., Any], training: bool) -> StaticLayer:
        if kind not in self._static:
            own = _Pass(self._model, run)
            own.training = training
            self._static[kind] = (
                own,
                StaticLayer(own, self._setup.mode, self._setup.graph_folder, kind),
            )
        return self._static[kind][1]

    def _relayout(self, name: str, array: NDArray[Any]) -> NDArray[Any]:
        module, last = self._places.get(name, (None, ""))
        return array.T if isinstance(module, paddle.nn.Linear) and last == "weight" else array


def _treatment(module: Any, last: str) -> str:
    tensor = getattr(module, last)
    if last in _BUFFERS or last not in _internals.parameters_of(module):
        return "buffer"
    rate = tensor.optimize_attr.get("learning_rate", 1.0)
    if tensor.stop_gradient or not rate:
        return "frozen"
    regulariser = f" with its own {tensor.regularizer}" if tensor.regularizer else ""
    return f"trained{'' if rate == 1 else f' at {rate:g} times the rate'}{regulariser}"
