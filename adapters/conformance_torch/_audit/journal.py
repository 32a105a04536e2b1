"""Undoing what a second run of the user's code writes to tensors."""

from typing import Any
from weakref import WeakSet

import torch

from conformance_torch._audit import internals
from conformance_torch._audit.alone import flat
from conformance_torch._audit.operators import OperatorCall
from conformance_torch._audit.tensors import is_dense


class Journal(internals.DispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self._made = WeakSet[Any]()
        self._before: list[tuple[Any, Any]] = []

    def __torch_dispatch__(self, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        call = OperatorCall(function, args, kwargs or {})
        for tensor in (call.tensors[i] for i in call.written):
            if tensor.untyped_storage() not in self._made:
                if tensor.requires_grad and torch.is_grad_enabled():
                    raise NotImplementedError("the write would enter the script's autograd graph")
                self._before.append((tensor, tensor.clone()))
        result = function(*args, **kwargs or {})
        if not function.is_view and not internals.schema_of(function).is_mutable:
            self._made |= {x.untyped_storage() for x in flat(result) if is_dense(x)}
        return result

    def __exit__(self, *details: Any) -> None:
        super().__exit__(*details)
        for tensor, values in reversed(self._before):
            tensor.data.copy_(values)
