"""Showing a port's weights as the trusted model divides and lays them out."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from conformance._core.contract import Array, Arrays


@dataclass(frozen=True)
class Layout:
    """One side has a whole tensor, and the other has its parts. A transposed one has one part."""

    own: Sequence[str]
    """The port's tensors."""
    views: Sequence[str]
    """Their names as the trusted model would hold them. Parts come in the whole's order."""
    sizes: Sequence[int]
    """Of each part, along `axis`."""
    axis: int = 0
    transposed: bool = False
    """The whole is."""
    groups: int = 1
    """The parts take so many turns, as when each head has its q, k and v together."""

    def viewed(self, own: list[Array]) -> list[Array]:
        return self._split(own[0]) if len(own) == 1 else [self._joined(own)]

    def stored(self, views: list[Array]) -> list[Array]:
        return [self._joined(views)] if len(self.own) == 1 else self._split(views[0])

    def _places(self) -> list[Any]:
        turns = np.arange(sum(self.sizes)).reshape(self.groups, -1)
        return [x.ravel() for x in np.split(turns, np.cumsum(self.sizes)[:-1] // self.groups, 1)]

    def _split(self, whole: Array) -> list[Array]:
        whole = whole.T if self.transposed else whole
        return [whole.take(places, self.axis) for places in self._places()]

    def _joined(self, parts: list[Array]) -> Array:
        order = np.argsort(np.concatenate(self._places()))
        whole: Array = np.concatenate(parts, self.axis).take(order, self.axis)
        return np.ascontiguousarray(whole.T) if self.transposed else whole


class Relaid:
    """A `UserModel` in which views stand for the tensors of its `layouts`."""

    def __init__(self, model: Any) -> None:
        self._model = model
        self.layouts: list[Layout] = []
        self.modules, self.is_float = model.modules, model.is_float
        self.cross_entropy = model.cross_entropy

    def __getattr__(self, name: str) -> Any:
        return getattr(self._model, name)

    def has(self, member: str) -> bool:
        return hasattr(self._model, member)

    def treatments(self) -> dict[str, str]:
        found: dict[str, str] = dict(self._model.treatments())
        for layout in self.layouts:
            own = [found.pop(name) for name in layout.own]
            found |= dict.fromkeys(layout.views, own[0])
        return found

    def read(self, name: str) -> Any:
        for layout in (x for x in self.layouts if name in x.views):
            return self._viewed(layout)[name]
        return self._model.read(name)

    def load(self, values: Mapping[str, Array]) -> None:
        self._model.load(self._stored(values, lambda x: x))

    def load_gradients(self, values: Mapping[str, Array]) -> None:
        self._model.load_gradients(self._stored(values, np.zeros_like))

    def update_settings(self, optimizer: Any, name: str) -> Any:
        own = next((x.own[0] for x in self.layouts if name in x.views), name)
        return self._model.update_settings(optimizer, own)

    def execute(
        self, kind: str, run: Any, inputs: Mapping[str, Array], tracked: Collection[str] | None
    ) -> tuple[float, Arrays, Arrays]:
        scalar, seen, gradients = self._model.execute(kind, run, inputs, tracked)
        for layout in (x for x in self.layouts if not gradients.keys().isdisjoint(x.own)):
            own = [
                gradients.pop(x) if x in gradients else np.zeros_like(self._model.read(x))
                for x in layout.own
            ]
            gradients |= zip(layout.views, layout.viewed(own), strict=True)
        return scalar, seen, gradients

    def _viewed(self, layout: Layout) -> Arrays:
        views = layout.viewed([self._model.read(name) for name in layout.own])
        return dict(zip(layout.views, views, strict=True))

    def _stored(self, values: Mapping[str, Array], rest: Callable[[Array], Array]) -> Arrays:
        """`rest` gives a part that `values` lacks, from its weight."""
        found = dict(values)
        for layout in (x for x in self.layouts if not values.keys().isdisjoint(x.views)):
            views = [found.pop(x) if x in found else rest(self.read(x)) for x in layout.views]
            found |= zip(layout.own, layout.stored(views), strict=True)
        return found
