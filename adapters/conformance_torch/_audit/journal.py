"""Undoing what a second run of the user's code writes to tensors."""

from typing import Any

import torch

from conformance_torch._audit import internals
from conformance_torch._audit.alone import flat
from conformance_torch._audit.operators import OperatorCall


class Journal(internals.DispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self._made: dict[int, Any] = {}
        self._before: list[tuple[Any, Any]] = []

    def __torch_dispatch__(self, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        call = OperatorCall(function, args, kwargs or {})
        for tensor in (call.tensors[i] for i in call.written):
            if internals.storage_key(tensor) not in self._made:
                if tensor.requires_grad and torch.is_grad_enabled():
                    raise NotImplementedError("the write would enter the script's autograd graph")
                self._before.append((tensor, tensor.clone()))
        result = function(*args, **kwargs or {})
        if not function.is_view and not internals.schema_of(function).is_mutable:
            self._made |= {internals.storage_key(x): x for x in flat(result)}
        return result

    def __exit__(self, *details: Any) -> None:
        super().__exit__(*details)
        for tensor, values in reversed(self._before):
            tensor.data.copy_(values)
