"""The calls of a framework's modules, where its functions are followed."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

import numpy as np


class Modules:
    def __init__(self, follower: Any, transposed: tuple[type, ...]) -> None:
        self._follower, self._kit, self._transposed = follower, follower.kit, transposed
        self.tensor_type = follower.kit.tensor_type

    def follow(self, around: Callable[[Any, Any, Any, Any], Any]) -> None:
        follower = self._follower

        def call(run: Any, args: Any, kwargs: Any) -> Any:
            if not follower.is_outermost or follower.recording:
                return run(*args, **kwargs)
            return around(args[0], lambda *x, **y: run(args[0], *x, **y), args[1:], kwargs)

        follower.calls.add(self._kit.module_type, "__call__", call)

    def read(self, tensor: Any) -> Any:
        with self._follower.inside():
            return self._kit.read(tensor)

    def needs_gradient(self, tensor: Any) -> bool:
        return bool(self._kit.is_trained(tensor))

    def hook(self, tensor: Any, seen: Callable[[Any], None]) -> None:
        if self._kit.is_trained(tensor) and self._kit.node(tensor) and not tensor.is_leaf:
            self._kit.hook(tensor, seen)

    def edge(self, tensor: Any) -> Any:
        return tensor

    def slopes(self, end: Any, index: tuple[Any, ...], sources: Sequence[Any]) -> list[Any] | None:
        follower, seed = self._follower, np.zeros(tuple(end.shape))
        if follower.recomputes:
            return None
        seed[index] = np.sin(np.arange(seed[index].size)).reshape(seed[index].shape)
        with follower.inside(), follower.gradients.unseen(), suppress(Exception):
            given = self._kit.make(seed, *self._kit.form(end)[:2], None, False)
            found = self._kit.slopes(end, given, list(sources))
            return [None if x is None else np.abs(self._kit.read(x)) for x in found]
        return None

    def is_transposed(self, module: Any) -> bool:
        return isinstance(module, self._transposed)
