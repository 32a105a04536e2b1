"""A user's `torch.nn.Module`, as the suite's model check runs it."""

import sys
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import ExitStack, contextmanager, nullcontext
from typing import Any
from unittest.mock import patch

import torch
import torch.utils.checkpoint
from numpy.typing import NDArray

from conformance import Setup
from conformance_torch._device import select
from conformance_torch._modes import Compiler
from conformance_torch._user_draws import steered

Arrays = dict[str, NDArray[Any]]


def open_model(factory: Callable[[], Any], setup: Setup, seed: int) -> "TorchModel":
    torch.set_num_threads(setup.threads)
    torch.set_default_dtype(torch.float32)
    # It would hand the layers nested tensors in eval.
    torch.backends.mha.set_fastpath_enabled(False)
    torch.manual_seed(seed)
    if not isinstance(model := factory(), torch.nn.Module):
        raise TypeError(torch.nn.Module)
    torch.set_default_dtype(getattr(torch, setup.dtype))
    return TorchModel(model, setup)


class TorchModel:
    recomputes = False
    steered = staticmethod(steered)

    def __init__(self, model: Any, setup: Setup) -> None:
        self._device = select(setup.device)
        self._model = model.to(self._device, getattr(torch, setup.dtype))
        self.modules = _named(model.named_modules())
        buffers = _named(model.named_buffers()).items()
        self._counters = {name: x.clone() for name, x in buffers if not self.is_float(x)}
        self._compiler = Compiler(setup.mode, setup.graph_folder)
        self._compiled: dict[str, Callable[..., Any]] = {}
        if self._compiler.backend:
            torch._dynamo.config.allow_rnn = True

    def settings(self, module: Any) -> dict[str, Any]:
        return dict(vars(module))

    def treatments(self) -> dict[str, str]:
        parameters = _named(self._model.named_parameters()).items()
        buffers = _named(self._model.named_buffers()).items()
        found = {name: "trained" if x.requires_grad else "frozen" for name, x in parameters}
        return found | {name: "buffer" for name, x in buffers if x.is_floating_point()}

    def tied(self) -> dict[str, str]:
        first = {id(x): name for name, x in _named(self._model.named_parameters()).items()}
        return {
            key: first[id(x)]
            for owner, module in self.modules.items()
            for name, x in module.named_parameters(recurse=False)
            if (key := f"{owner}.{name}".lstrip(".")) != first[id(x)]
        }

    def unsaved(self) -> Arrays:
        found = {}
        for owner, module in self.modules.items():
            buffers = {k: module._buffers.get(k) for k in module._non_persistent_buffers_set}
            for name, x in (vars(module) | buffers).items():
                if isinstance(x, torch.Tensor) and x.layout == torch.strided and not x.is_meta:
                    key = f"{owner}.{name}".lstrip(".")
                    found[key] = self.array(x.double() if self.is_float(x) else x)
        return found

    def read(self, name: str) -> NDArray[Any]:
        return self.array(self._tensor(name))

    def load(self, values: Mapping[str, NDArray[Any]]) -> None:
        with torch.no_grad():
            for name, value in values.items():
                self._tensor(name).copy_(torch.as_tensor(value))

    def load_gradients(self, values: Mapping[str, NDArray[Any]]) -> None:
        self._model.zero_grad()
        for name, value in values.items():
            weight = self._tensor(name)
            weight.grad = torch.empty_like(weight).copy_(torch.as_tensor(value))

    def update_settings(self, optimizer: Any, name: str) -> dict[str, Any]:
        weight = id(self._tensor(name))
        for group in getattr(optimizer, "param_groups", ()):
            if weight in map(id, group["params"]):
                betas = dict(zip(("beta1", "beta2"), group.get("betas", ()), strict=False))
                return {k: x for k, x in group.items() if k != "params"} | betas
        return {}

    def save(self, path: str) -> None:
        torch.save(_named(self._model.state_dict().items()), path)

    def rewind(self) -> None:
        for name, first in self._counters.items():
            self._tensor(name).copy_(first)

    def hook(
        self, name: str, before: Callable[[Any], Any], after: Callable[[Any, Any], Any]
    ) -> Callable[[], None]:
        first = self.modules[name].register_forward_pre_hook(lambda _, x: before(x))
        second = self.modules[name].register_forward_hook(lambda _, x, y: after(x, y))
        return lambda: first.remove() or second.remove()

    def random_state(self) -> bytes:
        states = [torch.get_rng_state()]
        states += [torch.cuda.get_rng_state(self._device)] if self._device.type == "cuda" else []
        return b"".join(state.numpy().tobytes() for state in states)

    def is_float(self, value: Any) -> bool:
        return isinstance(value, torch.Tensor) and value.is_floating_point()

    def array(self, tensor: Any) -> NDArray[Any]:
        array: NDArray[Any] = tensor.detach().cpu().numpy()
        return array

    def cross_entropy(self, logits: Any, labels: Any) -> Any:
        return torch.nn.functional.cross_entropy(logits, labels)

    def execute(
        self,
        kind: str,
        run: Callable[..., Any],
        inputs: Mapping[str, NDArray[Any]],
        tracked: Collection[str] | None,
    ) -> tuple[float, Arrays, Arrays]:
        tensors = {
            name: torch.tensor(x, device=self._device).contiguous() for name, x in inputs.items()
        }
        leaves = {name: tensors[name].requires_grad_() for name in tracked or ()}
        if kind and kind not in self._compiled:
            self._compiled[kind] = self._compiler.compile(
                lambda given: (torch.compiler.is_compiling(), *run(self._model, given))
            )
        self._model.zero_grad()
        with torch.set_grad_enabled(tracked is not None), nullcontext() if kind else self._plain():
            scalar, seen = self._compiled[kind](tensors) if kind else run(self._model, tensors)
        if scalar.requires_grad:
            scalar.backward()
        leaves |= _named(self._model.named_parameters())
        gradients = {name: self.array(x.grad) for name, x in leaves.items() if x.grad is not None}
        return float(scalar.detach()), {k: self.array(x) for k, x in seen.items()}, gradients

    def evidence(self) -> str:
        return self._compiler.evidence()

    @contextmanager
    def _plain(self) -> Iterator[None]:
        def reentrant(function: Any, _preserve: bool, *arguments: Any) -> Any:
            self.recomputes = True
            return function(*arguments)

        def around(*_: Any, **__: Any) -> Iterator[None]:
            self.recomputes = True
            yield

        module = torch.utils.checkpoint
        with ExitStack() as stack:
            stack.enter_context(patch.object(module.CheckpointFunction, "apply", reentrant))
            for name in (x for x in vars(module) if x.startswith("_checkpoint_without_reentrant")):
                stack.enter_context(patch.object(module, name, around))
            if "torch._dynamo" in sys.modules:
                stack.enter_context(torch.compiler.set_stance("force_eager"))
            yield

    def _tensor(self, name: str) -> Any:
        """Looked up each time, since a forward pass may replace a buffer."""
        module, _, last = name.rpartition(".")
        return getattr(self.modules[module], last)


def _named(items: Any) -> dict[str, Any]:
    """Without the wrappers of `torch.compile`."""
    parts = (([x for x in name.split(".") if x != "_orig_mod"], value) for name, value in items)
    return {".".join(own): value for own, value in parts}
