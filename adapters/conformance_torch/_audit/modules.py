"""The calls of a script's modules, and the gradients between them."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Any, NamedTuple
from unittest.mock import patch

import torch

from conformance_torch._audit import internals
from conformance_torch._audit.calls import Calls
from conformance_torch._audit.gradients import nodes_behind
from conformance_torch._audit.resident import held
from conformance_torch._audit.tensors import is_dense, is_plain, unseen

_register_hook = torch.Tensor.register_hook
"""Taken before the audit wraps it, which is for the script's own hooks."""


class _Edge(NamedTuple):
    grad_fn: Any
    number: int
    shape: Any
    dtype: Any
    device: Any

    @property
    def place(self) -> Any:
        return torch.autograd.graph.GradientEdge(self.grad_fn, self.number)


class Modules:
    tensor_type = torch.Tensor

    def __init__(self, calls: Calls, exits: ExitStack) -> None:
        self._calls, self._exits = calls, exits
        self.is_hooked = False
        """The script watches or changes the gradient of some activation."""

    def follow(self, around: Callable[[Any, Any, Any, Any], Any]) -> None:
        """The compiler traces what `__call__` calls, so its graphs stay as they are."""
        calls, original = self._calls, torch.nn.Module.__call__

        def spread(run: Any, module: Any, /, *args: Any, **kwargs: Any) -> Any:
            return around(module, lambda *x, **y: run(module, *x, **y), args, kwargs)

        def call(module: Any, /, *args: Any, **kwargs: Any) -> Any:
            if torch.compiler.is_compiling() or not calls.is_on or internals.is_in_compiled_code():
                return original(module, *args, **kwargs)
            if calls.here.hidden or internals.is_faking() or internals.is_transforming():
                return original(module, *args, **kwargs)
            return calls.auditor.shielded(spread, original, module, *args, **kwargs)

        internals.skip_frame(call.__code__)
        self._exits.enter_context(patch.object(torch.nn.Module, "__call__", call))

    def read(self, tensor: Any) -> Any:
        with unseen():
            own = internals.arrived(internals.local_part(tensor))
            is_usual = is_plain(own) and is_dense(own) and not own.is_complex()
            return held(own) if is_usual else None

    def needs_gradient(self, tensor: Any) -> bool:
        return bool(tensor.requires_grad)

    def hook(self, tensor: Any, seen: Callable[[Any], None]) -> None:
        if tensor.grad_fn is not None:
            with unseen():
                _register_hook(tensor, lambda x: None if x is None else seen(x))

    def edge(self, tensor: Any) -> Any:
        if tensor.grad_fn is None or not is_plain(tensor) or internals.saved_tensor_hooks():
            return None
        return _Edge(tensor.grad_fn, tensor.output_nr, tensor.shape, tensor.dtype, tensor.device)

    def slopes(self, end: Any, index: tuple[Any, ...], sources: Sequence[Any]) -> list[Any] | None:
        if self.is_hooked or self._calls.has_saving_hooks or not end or not all(sources):
            return None
        nodes = nodes_behind([end])
        if any(internals.function_of(x) or "c10d" in x.name() for x in nodes):
            return None
        self._calls.is_probing = True
        try:
            with unseen():
                seed = torch.zeros(end.shape, dtype=end.dtype, device=end.device)
                weights = torch.arange(seed[index].numel(), device=end.device).sin()
                seed[index] = weights.view(seed[index].shape)
                ends, wanted = [end.place], [x.place for x in sources]
                found = internals.run_backward(
                    tuple(ends), (seed,), True, False, tuple(wanted), True, False
                )
                return [None if x is None else held(x.abs().amax(-1, keepdim=True)) for x in found]
        except RuntimeError:
            return None
        finally:
            self._calls.is_probing = False

    def is_transposed(self, module: Any) -> bool:
        """GPT-2's linear layers in transformers."""
        return type(module).__name__ == "Conv1D" and hasattr(module, "nf")
