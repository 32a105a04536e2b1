"""The calls of a script's modules, for naming the first one at which two runs part."""

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any
from unittest.mock import patch

import torch

from conformance_torch._audit import internals
from conformance_torch._audit.calls import Calls
from conformance_torch._audit.resident import held
from conformance_torch._audit.tensors import is_dense, is_plain, unseen


class Modules:
    tensor_type = torch.Tensor

    def __init__(self, calls: Calls, exits: ExitStack) -> None:
        self._calls, self._exits = calls, exits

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
                tensor.register_hook(lambda gradient: None if gradient is None else seen(gradient))

    def is_transposed(self, module: Any) -> bool:
        """GPT-2's linear layers in transformers."""
        return type(module).__name__ == "Conv1D" and hasattr(module, "nf")
