"""The generators that a loader draws from, in whichever process it fetches its batches.

Each worker, and each epoch, has a fetcher of its own. Its first fetch reports up a pipe where each
generator that it used stood before.
"""

import json
import os
import pickle
import random
import sys
import zlib
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any
from weakref import WeakSet

import numpy as np

_DEEPEST, _MOST = 4, 2000
"""Of the objects that a data set leads to."""
_LONGEST_LIST = 32


class Streams:
    def __init__(self) -> None:
        self._reading, self._writing = os.pipe()
        for end in (self._reading, self._writing):
            os.set_blocking(end, False)
        self._fetchers = WeakSet[Any]()

    def close(self) -> None:
        for end in {self._reading, self._writing} - {-1}:
            os.close(end)
        self._reading = self._writing = -1

    def fetch(self, fetcher: Any, dataset: Any, run: Callable[[], Any]) -> Any:
        if fetcher in self._fetchers:
            return run()
        self._fetchers.add(fetcher)
        generators = dict(_generators(dataset))
        before = {name: _state(x) for name, x in generators.items()}
        batch = run()
        for name in (k for k, x in generators.items() if _state(x) != before[k]):
            line = json.dumps([id(dataset), type(dataset).__name__, name[:200], before[name]])
            with suppress(OSError):
                os.write(self._writing, f"{line}\n".encode())
        return batch

    def starts(self) -> list[tuple[int, str, str, int]]:
        """Those not yet read: the data set's id and class, the generator, and its state."""
        with suppress(OSError):
            return [tuple(json.loads(x)) for x in os.read(self._reading, 2**20).splitlines()]
        return []


def _generators(dataset: Any) -> Iterator[tuple[str, Any]]:
    yield "Python's generator", random
    yield "NumPy's global generator", np.random
    if torch := sys.modules.get("torch"):
        yield "PyTorch's generator", torch.default_generator
    left, seen = [("", dataset, 0)], set[int]()
    while left and len(seen) < _MOST:
        path, own, depth = left.pop(0)
        if id(own) in seen:
            continue
        seen.add(id(own))
        is_known = isinstance(own, random.Random | np.random.Generator | np.random.RandomState)
        if is_known or (torch and isinstance(own, torch.Generator)):
            yield f"its generator `{path}`", own
        elif depth < _DEEPEST:
            left += [(f"{path}.{k}".lstrip("."), x, depth + 1) for k, x in _parts(own)]


def _parts(value: Any) -> list[tuple[Any, Any]]:
    if isinstance(value, list | tuple):
        return list(enumerate(value)) if len(value) <= _LONGEST_LIST else []
    if isinstance(value, type | type(sys)):
        return []
    parts = value if isinstance(value, dict) else getattr(value, "__dict__", {})
    return list(parts.items()) if len(parts) <= _MOST else []


def _state(generator: Any) -> int:
    if isinstance(generator, random.SystemRandom):
        return 0
    if isinstance(generator, np.random.Generator):
        return zlib.crc32(repr(generator.bit_generator.state).encode())
    state = generator.getstate() if hasattr(generator, "getstate") else generator.get_state()
    return zlib.crc32(pickle.dumps(state if isinstance(state, tuple) else state.tolist()))
