"""Telling which layers keep a biased running variance, and converting theirs to the unbiased."""

import math
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from conformance._core.contract import Arrays
from conformance._core.user_model import UserModel


@dataclass
class _Tracked:
    momentum: float
    expected: Any
    """What the buffer would now be if it were biased, and if it were not."""
    count: int = 0
    """The elements of a channel in its last call."""
    kept: float = 1.0
    """The share of the buffer that a step leaves."""


class Variances:
    def __init__(self, model: UserModel, convert: bool) -> None:
        self._model, self._convert = model, convert
        self._seen: dict[str, _Tracked] = {}
        self.biased: dict[str, _Tracked] = {}
        """By buffer."""
        self._counts: dict[tuple[Any, ...], dict[str, int]] = {}

    def start(self) -> None:
        """Before a training pass in which `see` is shown each module's input."""
        self._seen = {}
        for name in (x for x in self._model.treatments() if x.endswith(".running_var")):
            settings = self._model.settings(self._model.modules[name.rpartition(".")[0]])
            if isinstance(momentum := settings.get("momentum"), float):
                self._seen[name] = _Tracked(momentum, self._model.read(name).astype(np.float64))

    def see(self, layer: str, tensor: Any) -> None:
        if own := self._seen.get(f"{layer}.running_var"):
            x, width = self._model.array(tensor), own.expected.shape[-1]
            last = self._model.settings(self._model.modules[layer]).get("channels_last")
            rows = np.moveaxis(x, -1 if last else 1, 0).reshape(width, -1)
            both = np.array([rows.var(axis=1, ddof=lost, dtype=np.float64) for lost in (0, 1)])
            own.expected = (1 - own.momentum) * own.expected + own.momentum * both
            own.count, own.kept = rows.shape[1], own.kept * (1 - own.momentum)

    def conclude(self) -> None:
        self.biased = {}
        for name, own in self._seen.items():
            if own.count and self._model.modules[name.rpartition(".")[0]].training:
                biased, unbiased = np.abs(self._model.read(name) - own.expected).sum(axis=1)
                if biased < unbiased / 2:
                    self.biased[name] = own

    def count(self, batch: Arrays, run: Callable[[], object] | None = None) -> None:
        """Note the elements a channel of a batch: the last pass's, or those of `run`."""
        if _sizes(batch) in self._counts or not (self.biased and self._convert):
            return
        counts = self._counts[_sizes(batch)] = {name: x.count for name, x in self.biased.items()}

        def note(name: str, arguments: Any) -> Any:
            counts[name] = math.prod(arguments[0].shape) // self.biased[name].expected.shape[-1]
            return arguments

        with ExitStack() as hooks:
            for name in self.biased if run else ():
                layer = name.rpartition(".")[0]
                hooks.callback(self._model.hook(layer, partial(note, name), lambda _, y: y))
            if run:
                run()

    @contextmanager
    def converted(self, batch: Arrays) -> Iterator[None]:
        """Around a training pass."""
        own = self.biased if self._convert else {}
        kept = {name: x.kept * self._model.read(name).astype(np.float64) for name, x in own.items()}
        yield
        for name, old in kept.items():
            count = self._counts[_sizes(batch)][name]
            self._model.load({name: old + (self._model.read(name) - old) * count / (count - 1)})


def _sizes(batch: Arrays) -> tuple[Any, ...]:
    return tuple(x.shape for x in batch.values())
