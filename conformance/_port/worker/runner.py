"""Running a model whole, tapped, or cut open at its points."""

from collections.abc import Callable, Collection, Mapping
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from conformance._core.contract import Arrays
from conformance._core.user_model import Pass, Tensors, UserModel
from conformance._port.worker.points import (
    LOSS,
    MODEL,
    THE_LOSS,
    floats,
    named_floats,
    point,
    replaced,
)
from conformance._port.worker.task import Task, constants_of


class PassResults(NamedTuple):
    loss: float
    values: Arrays
    """By point."""
    gradients: Arrays
    """By point and by parameter. One that no gradient reaches is missing."""


class Runner:
    def __init__(self, model: UserModel, dtype: str, task: Task) -> None:
        self.model, self._dtype, self.task = model, dtype, task
        self.kept_in_eval: set[str] = set()
        """Modules that never train, because they would draw random numbers."""
        self.loss_apart = False
        """Whether a given loss takes the values that are put in for the model's outputs."""
        self._hooked: set[str] = set()
        self._given: Tensors = {}
        self._constants: dict[str, Any] = {}
        self._seen: Tensors = {}
        self._calls: dict[str, int] = {}
        self._entered: list[Any] = []
        self._cutting = False
        self._watched: Collection[str] = ()
        self._recurrent_rates: dict[str, float] = {}

    def whole(self, batch: Arrays, training: bool, eager: bool = False) -> PassResults:
        """Unless `eager`, as it really trains: compiled, and with activation checkpointing."""
        sizes = ("x".join(map(str, x.shape)) if x.ndim else str(x.item()) for x in batch.values())
        kind = "" if eager else "-".join(["train" if training else "eval", *sizes])[:200]
        return self._execute(kind, self._free, batch, {}, () if training else None)

    def tapped(self, batch: Arrays, shapes: Mapping[str, list[int]]) -> PassResults:
        """A zero is added at each point: its gradient is that point's."""
        probes = {name: np.zeros(shape, self._dtype) for name, shape in shapes.items()}
        return self._execute("", self._free, batch, probes, probes)

    def cut(
        self, kind: str, batch: Arrays, values: Arrays, gradients: Arrays | None
    ) -> PassResults:
        """What reaches a point is noted, and the given value or gradient goes on in its place."""
        given = values | {f"{name}'": x for name, x in (gradients or {}).items()}
        return self._execute(kind, self._cut, batch, given, None if gradients is None else values)

    def spliced(
        self,
        batch: Arrays,
        values: Arrays,
        watched: Mapping[str, list[int]],
        gradients: Arrays,
        dropping: Collection[str],
    ) -> PassResults:
        """Like `cut`, but what reaches a `watched` point goes on, and the `dropping` train."""
        given = values | {name: np.zeros(shape, self._dtype) for name, shape in watched.items()}
        given |= {f"{name}'": x for name, x in gradients.items()}
        self._watched = watched
        try:
            return self._execute("", self._cut, batch, given, values if gradients else (), dropping)
        finally:
            self._watched = ()

    def _execute(
        self,
        kind: str,
        run: Pass,
        batch: Arrays,
        given: Arrays,
        tracked: Collection[str] | None,
        dropping: Collection[str] = (),
    ) -> PassResults:
        for name in {key.rsplit("/", 3)[0] for key in given} - self._hooked - {MODEL, LOSS}:
            self.model.hook(name, partial(self._before, name), partial(self._after, name))
            self._hooked.add(name)
        self._set_modes(tracked is not None, dropping)
        self._constants, arrays = constants_of(batch), given | self.task.arrays(batch)
        inputs = {
            k: np.asarray(x, self._dtype if x.dtype.kind == "f" else None)
            for k, x in arrays.items()
        }
        return PassResults(*self.model.execute(kind, run, inputs, tracked))

    def _set_modes(self, training: bool, dropping: Collection[str]) -> None:
        modules = self.model.modules
        modules[""].train() if training else modules[""].eval()
        for name in self.kept_in_eval:
            module = modules[name]
            # A fused recurrent layer has no backward pass in eval mode.
            if hasattr(module, "num_layers") and isinstance(getattr(module, "dropout", 0), float):
                rate = self._recurrent_rates.setdefault(name, module.dropout)
                module.dropout = rate if name in dropping else 0.0
            elif name not in dropping:
                module.training = False

    def _free(self, model: Callable[..., Any], given: Tensors) -> tuple[Any, Tensors]:
        return self._forward(model, given, False)

    def _cut(self, model: Callable[..., Any], given: Tensors) -> tuple[Any, Tensors]:
        seen = self._forward(model, given, True)[1]
        terms = [(x * given[f"{name}'"]).sum() for name, x in seen.items() if f"{name}'" in given]
        return sum(terms) if terms else next(iter(seen.values())).sum(), seen

    def _forward(
        self, model: Callable[..., Any], given: Tensors, cutting: bool
    ) -> tuple[Any, Tensors]:
        """A cut pass has a loss only if that is a point of it."""
        seen: Tensors = {}
        points = {name: x for name, x in given.items() if name[-1] != ">"}
        self._given, self._seen, self._calls, self._cutting = points, seen, {}, cutting
        self._entered = []
        task, batch = self.task, self.task.batch(given, self._constants)
        result = task.call(model, batch)
        named = named_floats(self.model, result)
        own = task.own_losses(result, named)
        outputs = [x for name, x in named.items() if name not in own]
        for index, x in enumerate(outputs):
            seen[point(MODEL, 0, "output", index)] = x.clone()
        new = self._through(MODEL, "output", outputs)
        outputs = new if self.loss_apart or not cutting else outputs
        loss: Any = None
        if own:
            loss = sum(named[name].sum() for name in own)
        elif task.function and (THE_LOSS in points or not cutting):
            result = replaced(self.model, result, partial(outputs.pop, 0)) if points else result
            loss = task.given_loss(result, batch).sum()
        elif THE_LOSS in points or not cutting:
            loss = task.default_loss(outputs, given)
        if loss is not None and THE_LOSS in points:
            loss = self._through(LOSS, "output", [loss.reshape([1])])[0].sum()
        self._given, self._seen, self._entered = {}, {}, []
        return loss, seen

    def _before(self, name: str, arguments: Any) -> Any:
        """Without points the hooks leave no trace, in a graph or anywhere."""
        if not self._given:
            return arguments
        self._entered = floats(self.model, arguments)
        return self._swap(name, "input", arguments)

    def _after(self, name: str, arguments: Any, result: Any) -> Any:
        if not self._given:
            return result
        new = self._swap(name, "output", result)
        self._calls[name] = self._calls.get(name, 0) + 1
        # The caller's tensor must change too, since other code may go on to use it.
        inplace = getattr(self.model.modules[name], "inplace", False)
        if inplace and self._entered and self.model.is_float(new):
            own = self._entered[0]
            if new is result and any(x is own for x in floats(self.model, arguments)):
                return new  # It is not cut in this pass, so it has worked on the caller's tensor.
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
            if key in self._given and _fits(list(x.shape), list(self._given[key].shape)):
                self._seen[key] = x.clone()
                if key not in self._watched:
                    x = self._given[key].clone() if self._cutting else x + self._given[key]
            new.append(x)
        return new


def _fits(shape: list[int], given: list[int]) -> bool:
    """In a static graph a size may be unknown."""
    return len(shape) == len(given) and all(a in (b, -1) for a, b in zip(shape, given, strict=True))
