"""A user's `oneflow.nn.Module`, as the suite's model check runs it."""

import sys
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from functools import partial
from pathlib import Path
from typing import Any
from unittest.mock import patch

import numpy as np
from numpy.typing import NDArray

from conformance import Refused, Setup
from conformance_oneflow import _internals
from conformance_oneflow._libraries import flow
from conformance_oneflow._model import nn
from conformance_oneflow._optimizer import lacking
from conformance_oneflow._user_draws import steered

Arrays = dict[str, NDArray[Any]]
Hooks = dict[int, list[tuple[Callable[[Any], Any], Callable[[Any, Any], Any]]]]
"""By the module's id."""


class _Pass(nn.Module):
    """Forward and backward, eagerly or in a graph, which would rebind any method kept here."""

    def __init__(self, model: Any, one: Any, run: Callable[..., Any], tracked: Any) -> None:
        super().__init__()
        self.model, self.one, self.run, self.tracked = model, nn.Parameter(one), run, tracked
        self.own_parameters = partial(model.named_parameters)

    def forward(self, given: dict[str, Any]) -> Any:
        # In a graph, only what depends on a parameter has a gradient.
        leaves = {name: given[name] * self.one for name in self.tracked or ()}
        for leaf in leaves.values():
            leaf.retain_grad()
        scalar, seen = self.run(self.model, given | leaves)
        if self.tracked is None or not scalar.requires_grad:
            return scalar, seen, {}
        scalar.backward()
        leaves |= dict(self.own_parameters())
        return scalar, seen, {name: x.grad for name, x in leaves.items() if x.grad is not None}


class _Graph(nn.Graph):
    def __init__(self, own: _Pass, inputs: list[str]) -> None:
        super().__init__()
        self.own = own
        self.names: list[list[str]] = [inputs]
        """Of the inputs, then of each table of results. As keys they would name operators."""
        self.config.set_outputs_buffer_size(1)
        if own.tracked is not None:
            # A graph runs backward only with an optimizer: this one stands still.
            trained = [x for x in own.parameters() if x.requires_grad]
            self.add_optimizer(flow.optim.SGD(trained, lr=0.0))

    def build(self, *given: Any) -> Any:
        scalar, *tables = self.own(dict(zip(self.names[0], given, strict=True)))
        if not scalar.is_lazy:
            raise Refused("nn.Graph fell back silently to eager.")
        self.names[1:] = map(list, tables)
        return scalar, *(list(table.values()) for table in tables)

    def run(self, given: dict[str, Any]) -> Any:
        scalar, *lists = self(*(given[name] for name in self.names[0]))
        pairs = zip(self.names[1:], lists, strict=True)
        return scalar, *(dict(zip(*pair, strict=True)) for pair in pairs)


class OneFlowModel:
    recomputes = False
    steered = staticmethod(steered)

    def __init__(self, model: Any, setup: Setup) -> None:
        if setup.mode == "static" and setup.dtype == "float64":
            raise lacking("cannot build a float64 training graph")
        self._model, self._setup = model.to(setup.device), setup
        if setup.dtype == "float64":
            model.double()
        self.modules = dict(model.named_modules())
        self._graphs: dict[str, _Graph] = {}
        self._hooks: Hooks = {}
        self._counters = {k: x.clone() for k, x in model.named_buffers() if not self.is_float(x)}

    def settings(self, module: Any) -> dict[str, Any]:
        return dict(vars(module))

    def treatments(self) -> dict[str, str]:
        buffers = (name for name, x in self._model.named_buffers() if self.is_float(x))
        words = {True: "trained", False: "frozen"}
        found = {name: words[x.requires_grad] for name, x in self._model.named_parameters()}
        return found | dict.fromkeys(buffers, "buffer")

    def tied(self) -> dict[str, str]:
        first = {id(x): name for name, x in self._model.named_parameters()}
        return {
            key: first[id(x)]
            for owner, module in self.modules.items()
            for name, x in module.named_parameters(recurse=False)
            if (key := f"{owner}.{name}".lstrip(".")) != first[id(x)]
        }

    def unsaved(self) -> Arrays:
        found = {}
        for owner, module in self.modules.items():
            buffers = _internals.unsaved_buffers(module)
            for name, x in (vars(module) | buffers).items():
                if isinstance(x, flow.Tensor):
                    key = f"{owner}.{name}".lstrip(".")
                    found[key] = self.array(x.double() if self.is_float(x) else x)
        return found

    def read(self, name: str) -> NDArray[Any]:
        return self.array(self._tensor(name))

    def load(self, values: Mapping[str, NDArray[Any]]) -> None:
        with flow.no_grad():
            for name, value in values.items():
                self._tensor(name).copy_(self._given(np.asarray(value, self._setup.dtype)))
        _internals.native().eager.Sync()

    def load_gradients(self, values: Mapping[str, NDArray[Any]]) -> None:
        self._model.zero_grad(set_to_none=True)
        for name, value in values.items():
            self._tensor(name).grad = self._given(np.asarray(value, self._setup.dtype))

    def update_settings(self, optimizer: Any, name: str) -> dict[str, Any]:
        weight = id(self._tensor(name))
        for group in getattr(optimizer, "param_groups", ()):
            if weight in map(id, group.parameters):
                betas = zip(("beta1", "beta2"), group.options.get("betas", ()), strict=False)
                return dict(group.options) | dict(betas)
        return {}

    def save(self, path: str) -> None:
        flow.save(self._model.state_dict(), path)

    def rewind(self) -> None:
        for name, first in self._counters.items():
            self._tensor(name).copy_(first)

    def hook(
        self, name: str, before: Callable[[Any], Any], after: Callable[[Any, Any], Any]
    ) -> Callable[[], object]:
        hooks = self._hooks.setdefault(id(self.modules[name]), [])
        hooks.append((before, after))
        return partial(hooks.remove, (before, after))

    def random_state(self) -> bytes:
        _internals.native().eager.Sync()
        own = (getattr(module, "generator", None) for module in self.modules.values())
        states = [flow.get_rng_state(), *(x.get_state() for x in own if x is not None)]
        return b"".join(state.numpy().tobytes() for state in states)

    def is_float(self, value: Any) -> bool:
        return isinstance(value, flow.Tensor) and value.is_floating_point()

    def array(self, tensor: Any) -> NDArray[Any]:
        return np.array(tensor.detach().numpy())

    def cross_entropy(self, logits: Any, labels: Any) -> Any:
        return nn.functional.cross_entropy(logits, labels)

    def execute(
        self,
        kind: str,
        run: Callable[..., Any],
        inputs: Mapping[str, NDArray[Any]],
        tracked: Collection[str] | None,
    ) -> tuple[float, Arrays, Arrays]:
        one = self._given(np.ones(1, self._setup.dtype))
        function: Any = _Pass(self._model, one, partial(run), tracked and list(tracked))
        if new := bool(kind) and self._setup.mode == "static" and kind not in self._graphs:
            self._graphs[kind] = _Graph(function, list(inputs))
        function = self._graphs[kind].run if kind in self._graphs else function
        self._model.zero_grad(set_to_none=True)
        plain = nullcontext() if kind else self._plain()
        with _hooked(self._hooks), flow.set_grad_enabled(tracked is not None), plain:
            scalar, *results = function({name: self._given(x) for name, x in inputs.items()})
        if new and self._setup.graph_folder:
            text = str(_internals.plan_of(self._graphs[kind]))
            Path(self._setup.graph_folder, f"{kind}.prototxt").write_text(text, "utf-8")
        seen, gradients = ({name: self.array(x) for name, x in own.items()} for own in results)
        return float(self.array(scalar)), seen, gradients

    def evidence(self) -> str:
        return f"{len(self._graphs)} compiled graphs" if self._graphs else "eager"

    def _plain(self) -> Any:
        def directly(function: Any, *arguments: Any) -> Any:
            self.recomputes = True
            return function(*arguments)

        own = sys.modules.get("oneflow.utils.checkpoint")
        return (
            patch.object(own, "_checkpoint_without_reentrant", directly) if own else nullcontext()
        )

    def _tensor(self, name: str) -> Any:
        owner, _, last = name.rpartition(".")
        return getattr(self.modules[owner], last)

    def _given(self, array: NDArray[Any]) -> Any:
        return flow.from_numpy(np.array(array, order="C")).to(self._setup.device)


@contextmanager
def _hooked(hooks: Hooks) -> Iterator[None]:
    """OneFlow's own hooks cannot be removed, and a graph's stand-ins for modules ignore them."""

    def wrapped(original: Callable[..., Any], module_of: Callable[[Any], Any]) -> Any:
        def call(self: Any, *arguments: Any, **named: Any) -> Any:
            of_module = hooks.get(id(module_of(self)), ())
            for before, _ in of_module:
                arguments = before(arguments)
            result = original(self, *arguments, **named)
            for _, after in of_module:
                result = after(arguments, result)
            return result

        return call

    kinds = {nn.Module: lambda x: x, nn.graph.proxy.ProxyModule: lambda x: x.to(nn.Module)}
    originals = {kind: kind.__call__ for kind in kinds}
    for kind, module_of in kinds.items():
        kind.__call__ = wrapped(originals[kind], module_of)
    try:
        yield
    finally:
        for kind, original in originals.items():
            kind.__call__ = original
