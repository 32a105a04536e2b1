"""A sum hands one gradient to both its terms. A custom backward that reuses its memory then spoils
the other term's."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any
from weakref import ref

import torch

from conformance import Auditor
from conformance_torch._audit import internals
from conformance_torch._audit.gradients import ORIGIN
from conformance_torch._audit.tensors import is_dense, is_plain, unseen

_CAUSE = (
    "its backward overwrites the output's gradient, which another branch, such as a residual "
    "connection, has yet to read. Write to a new tensor"
)


class _Sent:
    """A gradient on its way to a node. It is not held, so autograd reuses memory as ever."""

    def __init__(self, tensor: Any) -> None:
        self.storage, self._dtype = ref(tensor.untyped_storage()), tensor.dtype
        self._place = tensor.storage_offset(), tensor.shape, tensor.stride()

    def view(self) -> Any:
        storage: Any = self.storage()
        return torch.empty(0, dtype=self._dtype, device=storage.device).set_(storage, *self._place)


class SharedGradients:
    """Of one backward pass."""

    def __init__(self, auditor: Auditor) -> None:
        self._auditor = auditor
        self._waiting: dict[Any, dict[int, _Sent | None]] = {}
        """By node and input. None once a second gradient has come, as the two are added at once."""
        self._shared: list[tuple[Any, Any]] = []
        """Those in the memory of the running function's gradients, each with a copy."""

    @contextmanager
    def following(self, nodes: Sequence[Any]) -> Iterator[None]:
        guarded, handles = self._auditor.guarded, []
        for node in nodes if any(map(internals.function_of, nodes)) else ():
            handles.append(node.register_prehook(guarded(partial(self._entering, node))))
            handles.append(node.register_hook(guarded(partial(self._leaving, node))))
        try:
            yield
        finally:
            for handle in handles:
                handle.remove()

    def _entering(self, node: Any, gradients: Sequence[Any]) -> None:
        self._waiting.pop(node, None)
        if internals.function_of(node):
            with unseen():
                storages = {id(x.untyped_storage()) for x in filter(_has_storage, gradients)}
                sent = (x for own in self._waiting.values() for x in own.values() if x)
                views = (x.view() for x in sent if id(x.storage()) in storages)
                self._shared = [(x, x.clone()) for x in views]

    def _leaving(self, node: Any, gradients: Sequence[Any], _: Any) -> None:
        shared, self._shared = self._shared, []
        with unseen():
            if not all(torch.allclose(x, copy, 0, 0, equal_nan=True) for x, copy in shared):
                name, site = node.metadata.get(ORIGIN, (node.name(), None))
                self._auditor.report("backward", name, _CAUSE, site)
            for (following, number), x in zip(node.next_functions, gradients, strict=False):
                if following and _has_storage(x):
                    own = self._waiting.setdefault(following, {})
                    own[number] = None if number in own else _Sent(x)


def _has_storage(gradient: Any) -> bool:
    return gradient is not None and is_plain(gradient) and is_dense(gradient)
