"""Running a model whole, tapped, or cut open at its ports."""

from collections.abc import Callable, Collection, Mapping
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from conformance._core.contract import Arrays, Batch
from conformance._core.user_model import Pass, Tensors, UserModel
from conformance._worker.port.points import MODEL, floats, point, replaced

_IMAGES, _LABELS = "<images>", "<labels>"


class PassResults(NamedTuple):
    loss: float
    values: Arrays
    """By port."""
    gradients: Arrays
    """By port and by parameter. One that no gradient reaches is missing."""


class Runner:
    def __init__(self, model: UserModel, dtype: str) -> None:
        self.model, self._dtype = model, dtype
        self.still: set[str] = set()
        """Modules that never train, because they would draw random numbers."""
        self._hooked: set[str] = set()
        self._given: Tensors = {}
        self._seen: Tensors = {}
        self._calls: dict[str, int] = {}
        self._entered: list[Any] = []
        self._cutting = False

    def whole(self, batch: Batch, training: bool, eager: bool = False) -> PassResults:
        kind = "" if eager else f"{'train' if training else 'eval'}-{len(batch.labels)}"
        return self._execute(kind, self._free, batch, {}, () if training else None)

    def tapped(self, batch: Batch, shapes: Mapping[str, list[int]]) -> PassResults:
        """A zero is added at each port: its gradient is that port's."""
        probes = {name: np.zeros(shape, self._dtype) for name, shape in shapes.items()}
        return self._execute("", self._free, batch, probes, probes)

    def cut(self, kind: str, batch: Batch, values: Arrays, gradients: Arrays | None) -> PassResults:
        """What reaches a port is noted, and the given value or gradient goes on in its place."""
        given = values | {f"{name}'": x for name, x in (gradients or {}).items()}
        return self._execute(kind, self._cut, batch, given, None if gradients is None else values)

    def _execute(
        self, kind: str, run: Pass, batch: Batch, given: Arrays, tracked: Collection[str] | None
    ) -> PassResults:
        modules = self.model.modules
        for name in {key.rsplit("/", 3)[0] for key in given} - self._hooked - {MODEL}:
            self.model.hook(name, partial(self._before, name), partial(self._after, name))
            self._hooked.add(name)
        modules[""].eval() if tracked is None else modules[""].train()
        for name in self.still:
            modules[name].training = False
        inputs = {
            k: np.asarray(x, self._dtype) for k, x in (given | {_IMAGES: batch.images}).items()
        }
        return PassResults(
            *self.model.execute(kind, run, inputs | {_LABELS: batch.labels}, tracked)
        )

    def _free(self, model: Callable[[Any], Any], given: Tensors) -> tuple[Any, Tensors]:
        """Each output is taken for logits, whatever its shape."""
        outputs, seen = self._forward(model, given, False)
        # A framework's cross entropy may overwrite the tensor whose view it is given.
        rows = [x.clone().reshape([x.shape[0], -1]) for x in outputs]
        return sum(self.model.cross_entropy(x, given[_LABELS] % x.shape[1]) for x in rows), seen

    def _cut(self, model: Callable[[Any], Any], given: Tensors) -> tuple[Any, Tensors]:
        outputs, seen = self._forward(model, given, True)
        terms = [(x * given[f"{name}'"]).sum() for name, x in seen.items() if f"{name}'" in given]
        return sum(terms) if terms else outputs[0].sum(), seen

    def _forward(
        self, model: Callable[[Any], Any], given: Tensors, cutting: bool
    ) -> tuple[list[Any], Tensors]:
        seen: Tensors = {}
        self._given, self._seen, self._calls, self._cutting = given, seen, {}, cutting
        self._entered = []
        outputs = floats(self.model, model(given[_IMAGES].clone()))
        for index, x in enumerate(outputs):
            seen[point(MODEL, 0, "output", index)] = x
        outputs = self._through(MODEL, "output", outputs)
        self._given, self._seen, self._entered = {}, {}, []
        return outputs, seen

    @property
    def _tapping(self) -> bool:
        """Otherwise the hooks leave no trace, in a graph or anywhere."""
        return any(name not in (_IMAGES, _LABELS) for name in self._given)

    def _before(self, name: str, arguments: Any) -> Any:
        if not self._tapping:
            return arguments
        self._entered = floats(self.model, arguments)
        return self._swap(name, "input", arguments)

    def _after(self, name: str, arguments: Any, result: Any) -> Any:
        if not self._tapping:
            return result
        new = self._swap(name, "output", result)
        self._calls[name] = self._calls.get(name, 0) + 1
        # The caller's tensor must change too, since other code may go on to use it.
        if getattr(self.model.modules[name], "inplace", False) and self.model.is_float(new):
            own = self._entered[0]
            own *= 1  # Where `*=` makes a new tensor, as in Paddle, the caller's is not clipped.
            own.clip_(-1, 1)  # Zero times infinity would be NaN.
            own *= 0
            own += new
            return own
        return new

    def _swap(self, name: str, side: str, value: Any) -> Any:
        new = self._through(name, side, floats(self.model, value))
        return replaced(self.model, value, partial(new.pop, 0))

    def _through(self, name: str, side: str, tensors: list[Any]) -> list[Any]:
        """Copies, because what follows may work in place."""
        new = []
        for index, x in enumerate(tensors):
            key = point(name, self._calls.get(name, 0), side, index)
            if key in self._given and list(x.shape) == list(self._given[key].shape):
                self._seen[key] = x.clone()
                x = self._given[key].clone() if self._cutting else x + self._given[key]
            new.append(x)
        return new
