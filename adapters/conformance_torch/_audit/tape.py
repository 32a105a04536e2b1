"""The operator calls that some code really made, to be made again in float64.

A tape keeps none of the tensors that its calls made, and a replay only those that are still to be
read. For a backward, a long one is cut into segments, each of which is computed again in its turn.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch.utils import checkpoint

from conformance_torch._audit import internals
from conformance_torch._audit.tensors import Noise, coarsest, dtype_of, is_dense, raised

_SAMPLE = 64
_MOST_UNCUT = 2**22
"""The elements that all the calls of a tape may make, before its backward goes by segments."""
_Values = dict[int, Any]


@dataclass
class Entry:
    apply: Callable[[list[Any]], list[Any]]
    inputs: list[int]
    outputs: list[int]
    dtype: str
    with_gradient: bool
    size: int
    rounds: bool
    """It computes its first output, which a view or a random draw does not."""
    writes: Sequence[int] = ()
    detaches: bool = False
    sample: Any = None
    anchor: Any = None
    """What the compiled forward saved of its first output."""


@dataclass
class Tape:
    honours_detach: bool
    """A function's forward runs without autograd, so there `detach` says nothing."""
    is_of_gradients: bool = False
    """It is a custom backward's, whose inputs are the outputs' gradients."""
    entries: list[Entry] = field(default_factory=list)
    constants: _Values = field(default_factory=dict)
    outputs: list[int] = field(default_factory=list)
    dtypes: set[str] = field(default_factory=set)
    reused: list[int] = field(default_factory=list)
    """The outputs from which others are computed."""
    has_kinks: bool = False
    has_strangers: bool = False
    """It has constants that came from outside torch, and may depend on its inputs."""
    shared: list[int] = field(default_factory=list)
    """The results of collectives that depend on its inputs."""
    is_chained: bool = False
    """Such a result goes into another collective. The other ranks' shares are then no constants."""
    _written: set[int] = field(default_factory=set)
    _roots: list[int] = field(default_factory=list)
    """By a tensor's number, that of the first tensor with its storage."""
    _numbers: Any = field(default_factory=internals.WeakIdKeyDictionary)
    _storages: WeakKeyDictionary[Any, int] = field(default_factory=WeakKeyDictionary)
    _count: int = 0
    """Of its inputs."""

    def start(self, inputs: Sequence[Any]) -> None:
        self._count = len([self._number(x) for x in inputs])

    def end(self, outputs: Sequence[Any]) -> None:
        self.outputs = self.read(outputs)

    def read(self, tensors: Sequence[Any]) -> list[int]:
        for x in (x for x in tensors if x not in self._numbers):
            self.constants[self._number(x)] = x.detach().clone()
            self.has_strangers |= x.is_floating_point() and not x.requires_grad
        return [self._number(x) for x in tensors]

    def keep(self, tensors: Sequence[Any]) -> list[int]:
        """Results that are no function of any input, as constants."""
        copies = [x.detach().clone() for x in tensors]
        numbers = [self._number(x) for x in copies]
        self.constants |= dict(zip(numbers, copies, strict=True))
        return numbers

    def _number(self, tensor: Any) -> int:
        if tensor not in self._numbers:
            number = self._numbers[tensor] = len(self._roots)
            storage = tensor.untyped_storage() if is_dense(tensor) else None
            root = number if storage is None else self._storages.setdefault(storage, number)
            self._roots.append(root)
        return int(self._numbers[tensor])

    def forget(self, tensor: Any) -> None:
        """It has been given another storage."""
        self._numbers.pop(tensor, None)

    def knows(self, tensor: Any) -> bool:
        return tensor in self._numbers

    def depends_on_inputs(self, numbers: Sequence[int]) -> bool:
        return self.depends_on(range(self._count), numbers)

    def depends_on(self, sources: Sequence[int], numbers: Sequence[int]) -> bool:
        reached = {self._roots[i] for i in sources}
        for entry in self.entries:
            if any(self._roots[i] in reached for i in entry.inputs):
                reached |= {self._roots[i] for i in entry.outputs}
        return any(self._roots[i] in reached for i in numbers)

    def ignores_its_inputs(self) -> bool:
        return bool(self.outputs) and not self.depends_on_inputs(self.outputs)

    def is_written(self, number: int) -> bool:
        return self._roots[number] in self._written

    def add(
        self, apply: Callable[..., Any], read: list[int], outputs: Sequence[Any], **how: Any
    ) -> None:
        dtype = how.pop("dtype", None) or coarsest(map(dtype_of, outputs[:1]))
        numbers, size = [self._number(x) for x in outputs], sum(x.numel() for x in outputs)
        entry = Entry(apply, read, numbers, dtype, torch.is_grad_enabled(), size, **how)
        if entry.rounds and self.honours_detach and outputs[0].is_floating_point():
            entry.sample = outputs[0].numel(), _sample(outputs[0])
        self._written |= {self._roots[i] for i in entry.writes}
        self.dtypes.add(dtype)
        self.entries.append(entry)

    def anchor(self, saved: Sequence[Any]) -> None:
        """Backward then starts from the values that the compiled forward really kept, if they are
        right to rounding. So a ReLU at its zero takes the same side in both."""
        floats = (x for x in saved if x.is_floating_point() and x.numel() > 1)
        for tensor in floats if self.has_kinks else ():
            own, limit = _sample(tensor), 1e-4 if self.dtypes <= {"float32", "float64"} else 0.05
            distances = [
                (float((own - x.sample[1]).norm() / x.sample[1].norm()), -i)
                for i, x in enumerate(self.entries)
                if x.sample and x.sample[0] == tensor.numel()
            ]
            distance, index = min((x for x in distances if x[0] < limit), default=(limit, 0))
            if distance < limit:
                self.entries[-index].anchor = tensor.detach().clone(), limit

    def replay(self, inputs: list[Any], noise: Noise, backward: bool) -> list[Any]:
        last_use = {i: at for at, x in enumerate(self.entries) for i in x.inputs}
        last_use |= dict.fromkeys(self.outputs, len(self.entries))

        def value(values: _Values, i: int) -> Any:
            if i not in values:
                own = inputs[i] if i < self._count else raised(self.constants[i])
                values[i] = own.clone() if self.is_written(i) or i in self.constants else own
            return values[i]

        def run(span: range, given: _Values) -> _Values:
            values = dict(given)
            for at in span:
                entry = self.entries[at]
                own = [value(values, i) for i in entry.inputs]
                results = self._apply(at, own, noise, backward)
                values |= dict(zip(entry.outputs, results, strict=False))
                for i in {*entry.inputs, *entry.outputs}:
                    if last_use.get(i, at) <= at:
                        values.pop(i, None)
            return values

        values, spans = _Values(), list(self._segments()) if backward else []
        if len(spans) < 2:
            values = run(range(len(self.entries)), values)
        for span in spans if len(spans) > 1 else ():
            # `_settle` changes a segment's last result after autograd has saved it.
            with checkpoint.set_checkpoint_early_stop(False):
                options = {"use_reentrant": False, "preserve_rng_state": False}
                values = checkpoint.checkpoint(run, span, values, **options)
        return [value(values, i) for i in self.outputs]

    def _apply(self, at: int, given: list[Any], noise: Noise, backward: bool) -> list[Any]:
        entry = self.entries[at]
        if entry.detaches and not self.honours_detach:
            return given
        with torch.set_grad_enabled(backward and (entry.with_gradient or not self.honours_detach)):
            results = entry.apply(given)
        if entry.rounds and results[0].is_floating_point() and is_dense(results[0]):
            _settle(entry, at, results[0], noise, backward)
        return results

    def _segments(self) -> Iterator[range]:
        """None ends between a storage's first use and the last write to it."""
        total = sum(x.size for x in self.entries if x.rounds)
        least = max(total / math.sqrt(len(self.entries) or 1), _MOST_UNCUT)
        last_write = {self._roots[i]: at for at, x in enumerate(self.entries) for i in x.writes}
        start = size = earliest_end = 0
        for at, entry in enumerate(self.entries):
            writes = (last_write.get(self._roots[i], 0) for i in (*entry.inputs, *entry.outputs))
            earliest_end, size = max(earliest_end, 0, *writes), size + entry.size * entry.rounds
            if (size >= least and at >= earliest_end) or at == len(self.entries) - 1:
                yield range(start, at + 1)
                start, size = at + 1, 0


def _settle(entry: Entry, at: int, result: Any, noise: Noise, backward: bool) -> None:
    """Through `data`, so that what autograd has saved of the result changes with it."""
    if noise:
        result.data.copy_(noise(result.data, entry.dtype, at))
        if result.requires_grad:
            result.register_hook(lambda gradient: noise(gradient, entry.dtype, -2 - at))
    if backward and entry.anchor:
        saved = raised(entry.anchor[0]).reshape(result.shape)
        if (saved - result.data).norm() < entry.anchor[1] * saved.norm():
            result.data.copy_(saved)


def _sample(tensor: Any) -> Any:
    places = torch.arange(_SAMPLE, device=tensor.device) * 2654435761 % max(tensor.numel(), 1)
    own = tensor.detach()
    own = own.float() if own.element_size() == 1 else own
    return own.take(places[: tensor.numel()]).double().cpu()
