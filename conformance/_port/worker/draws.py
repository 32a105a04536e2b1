"""Answering a model's requests for random numbers with chosen ones, and noting who asks."""

import pickle
import random
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from statistics import NormalDist
from typing import Any, NamedTuple
from unittest.mock import patch

import numpy as np

from conformance._core.contract import Array
from conformance._core.user_model import UserModel
from conformance._port.worker.points import LOSS

LOW, MIDDLE, HIGH = 2.0**-20, 0.5 + 2.0**-20, 1 - 2.0**-20
"""Levels. In float32, 1 + `HIGH` is still below 2, as ``floor(keep + rand)`` needs. `MIDDLE` is no
usual rate: a number that equals the threshold may be neither kept nor dropped."""
DrawKey = tuple[str, int]
"""The innermost running module, and how many draws it has made before in this pass."""
Levels = Mapping[DrawKey, Any]
"""For each draw, the quantile of its distribution that it gets: one, or one for each element."""


class Draw(NamedTuple):
    shape: list[int]
    after: str
    """The module that finished last."""
    chances: tuple[float, float] | None
    """Of a Bernoulli draw, the least and the largest chance of a one."""


def random_state(model: UserModel) -> bytes:
    """Of the framework, Python and NumPy."""
    return model.random_state() + pickle.dumps((random.getstate(), np.random.get_state()))


class SteeredDraws:
    """What an adapter's `steered` takes. By default a mask is all ones, and noise its median."""

    def __init__(self, model: UserModel) -> None:
        self._model = model
        self.start({})

    def start(self, levels: Levels, watch_state: bool = False) -> None:
        """Before a pass. Only with `watch_state` are the `unsteered` found."""
        self.made: dict[DrawKey, Draw] = {}
        self.called: dict[str, None] = {}
        self.unsteered: dict[str, None] = {}
        """The modules that took numbers from a real generator."""
        self._levels, self._counts = levels, Counter[str]()
        self._running: list[str] = []
        self._finished = ""
        self._state = random_state(self._model) if watch_state else None

    @contextmanager
    def answering(self) -> Iterator[None]:
        """Within it, the framework, Python and NumPy take their random numbers from here."""
        binomial = np.random.binomial

        def floats(low: Any = 0.0, high: Any = 1.0, size: Any = None) -> Any:
            return self.uniform(_shape(size, low, high), low, high)[()]

        def coins(n: Any, p: Any, size: Any = None) -> Any:
            if np.ndim(n) or n != 1:
                return binomial(n, p, size)
            return self.bernoulli(_shape(size, p), p).astype(np.int64)[()]

        of_numpy: dict[str, Any] = {"uniform": floats, "binomial": coins}
        of_numpy["random"] = of_numpy["random_sample"] = lambda size=None: floats(size=size)
        of_numpy["rand"] = lambda *size: floats(size=size)
        of_python: dict[str, Any] = {"random": lambda: float(floats())}
        of_python["uniform"] = lambda a, b: float(floats(a, b))
        framework = self._model.steered(self)  # type: ignore[attr-defined]
        with patch.multiple(np.random, **of_numpy), patch.multiple(random, **of_python), framework:
            yield

    @contextmanager
    def following(self) -> Iterator[None]:
        """Within it, each draw is put down to its module."""
        with ExitStack() as hooks:
            for name in self._model.modules:
                watchers = partial(self._before, name), partial(self._after, name)
                hooks.callback(self._model.hook(name, *watchers))
            yield

    def uniform(self, shape: Sequence[int], low: Any = 0.0, high: Any = 1.0) -> Array:
        return np.asarray(low + (high - low) * self._take(shape, None))

    def normal(self, shape: Sequence[int], mean: float = 0.0, std: float = 1.0) -> Array:
        levels = self._take(shape, None)
        distinct, places = np.unique(levels, return_inverse=True)
        quantiles = np.array([NormalDist().inv_cdf(x) for x in distinct])
        return np.asarray(mean + std * quantiles[places].reshape(levels.shape))

    def bernoulli(self, shape: Sequence[int], chance: Any) -> Array:
        chances = float(np.min(chance, initial=1)), float(np.max(chance, initial=0))
        return np.asarray(self._take(shape, chances) < chance, np.float32)

    def _take(self, shape: Sequence[int], chances: tuple[float, float] | None) -> Array:
        module, sizes = self._running[-1] if self._running else LOSS, list(map(int, shape))
        key = module, self._counts[module]
        self._counts[module] += 1
        self.made[key] = Draw(sizes, self._finished, chances)
        level = self._levels.get(key, LOW if chances else MIDDLE)
        return np.resize(level, sizes) if np.ndim(level) else np.full(sizes, level)

    def _before(self, name: str, arguments: Any) -> Any:
        self._note_state()
        self._running.append(name)
        self.called[name] = None
        return arguments

    def _after(self, name: str, _arguments: Any, result: Any) -> Any:
        self._note_state()
        self._finished = self._running.pop()
        return result

    def _note_state(self) -> None:
        if self._state is not None:
            state, self._state = self._state, random_state(self._model)
            if state != self._state and self._running:
                self.unsteered[self._running[-1]] = None


def _shape(size: Any, *parameters: Any) -> Sequence[int]:
    """Of what a function of `numpy.random` returns."""
    if size is None:
        return np.broadcast_shapes(*map(np.shape, parameters))
    return [int(x) for x in np.atleast_1d(size)]
