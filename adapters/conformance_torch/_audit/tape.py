"""The operator calls that some code really made, to be made again in float64."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from conformance_torch._audit.tensors import Noise, coarsest, dtype_of, is_dense, raised

_SAMPLE = 64


@dataclass
class Entry:
    apply: Callable[[list[Any]], list[Any]]
    inputs: list[int]
    outputs: list[int]
    dtype: str
    with_gradient: bool
    rounds: bool
    """It computes its first output, which a view or a random draw does not."""
    detaches: bool = False
    sample: Any = None
    anchor: Any = None
    """What the compiled forward saved of its first output."""


@dataclass
class Tape:
    honours_detach: bool
    """A function's forward runs without autograd, so there `detach` says nothing."""
    entries: list[Entry] = field(default_factory=list)
    constants: dict[int, Any] = field(default_factory=dict)
    outputs: list[int] = field(default_factory=list)
    dtypes: set[str] = field(default_factory=set)
    written: set[int] = field(default_factory=set)
    """The addresses of the storages that it wrote to."""
    reused: list[int] = field(default_factory=list)
    """The outputs from which others are computed."""
    _numbers: dict[int, tuple[int, Any]] = field(default_factory=dict)

    def start(self, inputs: Sequence[Any]) -> None:
        self._numbers = {id(x): (i, x) for i, x in enumerate(inputs)}

    def end(self, outputs: Sequence[Any]) -> None:
        self.outputs, self._numbers = self.read(outputs), {}

    def read(self, tensors: Sequence[Any]) -> list[int]:
        for x in (x for x in tensors if id(x) not in self._numbers):
            self.constants[self._number(x)] = x.detach().to("cpu", copy=True)
        return [self._number(x) for x in tensors]

    def _number(self, tensor: Any) -> int:
        return self._numbers.setdefault(id(tensor), (len(self._numbers), tensor))[0]

    def add(
        self, apply: Callable[..., Any], read: list[int], outputs: Sequence[Any], **how: Any
    ) -> None:
        dtype = how.pop("dtype", None) or coarsest(map(dtype_of, outputs[:1]))
        numbers = [self._number(x) for x in outputs]
        entry = Entry(apply, read, numbers, dtype, torch.is_grad_enabled(), **how)
        if entry.rounds and self.honours_detach and outputs[0].is_floating_point():
            entry.sample = outputs[0].numel(), _sample(outputs[0])
        self.dtypes.add(dtype)
        self.entries.append(entry)

    def anchor(self, saved: Sequence[Any]) -> None:
        """Backward then starts from the values that the compiled forward really kept, if they are
        right to rounding. So a ReLU at its zero takes the same side in both."""
        for tensor in (x for x in saved if x.is_floating_point() and x.numel() > 1):
            own, limit = _sample(tensor), 1e-4 if self.dtypes <= {"float32", "float64"} else 0.05
            distances = [
                (float((own - x.sample[1]).norm() / x.sample[1].norm()), -i)
                for i, x in enumerate(self.entries)
                if x.sample and x.sample[0] == tensor.numel()
            ]
            distance, index = min((x for x in distances if x[0] < limit), default=(limit, 0))
            if distance < limit:
                self.entries[-index].anchor = tensor.detach().to("cpu", copy=True), limit

    def replay(self, inputs: list[Any], noise: Noise, backward: bool) -> list[Any]:
        values = {i: x.clone() for i, x in enumerate(inputs)}
        values |= {i: raised(x).clone() for i, x in self.constants.items()}
        for entry in self.entries:
            given = [values[i] for i in entry.inputs]
            with torch.set_grad_enabled(
                backward and (entry.with_gradient or not self.honours_detach)
            ):
                results = (
                    given if entry.detaches and not self.honours_detach else entry.apply(given)
                )
            values |= dict(zip(entry.outputs, results, strict=False))
            if entry.rounds and results[0].is_floating_point() and is_dense(results[0]):
                _settle(entry, results[0], noise, backward)
        return [values[i] for i in self.outputs]


def _settle(entry: Entry, result: Any, noise: Noise, backward: bool) -> None:
    """Through `data`, so that what autograd has saved of the result changes with it."""
    if noise:
        result.data.copy_(noise(result.data, entry.dtype))
        if result.requires_grad:
            result.register_hook(lambda gradient: noise(gradient, entry.dtype))
    if backward and entry.anchor:
        saved = entry.anchor[0].double().reshape(result.shape)
        if (saved - result.data).norm() < entry.anchor[1] * saved.norm():
            result.data.copy_(saved)


def _sample(tensor: Any) -> Any:
    places = torch.arange(_SAMPLE, device=tensor.device) * 2654435761 % max(tensor.numel(), 1)
    return tensor.detach().take(places[: tensor.numel()]).double().cpu()
