"""A user's `torch.nn.Module`, as the suite's model check runs it."""

from collections.abc import Callable, Collection, Mapping
from typing import Any

import torch
from numpy.typing import NDArray

from conformance import Setup
from conformance_torch._device import select
from conformance_torch._modes import Compiler

Arrays = dict[str, NDArray[Any]]


def open_model(factory: Callable[[], Any], setup: Setup, seed: int) -> "TorchModel":
    torch.set_num_threads(setup.threads)
    torch.set_default_dtype(torch.float32)
    torch.manual_seed(seed)
    if not isinstance(model := factory(), torch.nn.Module):
        raise TypeError(torch.nn.Module)
    torch.set_default_dtype(getattr(torch, setup.dtype))
    return TorchModel(model, setup)


class TorchModel:
    def __init__(self, model: Any, setup: Setup) -> None:
        self._device = select(setup.device)
        self._model = model.to(self._device, getattr(torch, setup.dtype))
        self.modules = dict(model.named_modules())
        self._counters = {k: x.clone() for k, x in model.named_buffers() if not self.is_float(x)}
        self._compiler = Compiler(setup.mode, setup.graph_folder)
        self._compiled: dict[str, Callable[..., Any]] = {}

    def settings(self, module: Any) -> dict[str, Any]:
        return dict(vars(module))

    def treatments(self) -> dict[str, str]:
        parameters, buffers = self._model.named_parameters(), self._model.named_buffers()
        found = {name: "trained" if x.requires_grad else "frozen" for name, x in parameters}
        return found | {name: "buffer" for name, x in buffers if x.is_floating_point()}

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
        with torch.set_grad_enabled(tracked is not None):
            scalar, seen = self._compiled[kind](tensors) if kind else run(self._model, tensors)
        if scalar.requires_grad:
            scalar.backward()
        leaves |= dict(self._model.named_parameters())
        gradients = {name: self.array(x.grad) for name, x in leaves.items() if x.grad is not None}
        return float(scalar.detach()), {k: self.array(x) for k, x in seen.items()}, gradients

    def evidence(self) -> str:
        return self._compiler.evidence()

    def _tensor(self, name: str) -> Any:
        """Looked up each time, since a forward pass may replace a buffer."""
        module, _, last = name.rpartition(".")
        return getattr(self.modules[module], last)
