"""The user's own call of a custom function or operator, made again on other values.

A kernel gets only the dtypes, devices and layouts that the script gave it.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

import torch

from conformance_torch._audit.alone import Table, array, flat
from conformance_torch._audit.calls import Calls
from conformance_torch._audit.journal import Journal
from conformance_torch._audit.operators import Slot, substituted
from conformance_torch._audit.resident import Device, held, on_device
from conformance_torch._audit.tape import Tape
from conformance_torch._audit.tensors import (
    Noise,
    as_given,
    coarsest,
    exact,
    in_form,
    layout_of,
    nearby,
    raised,
    random_state,
    same_draws,
    set_random_state,
    unseen,
)


class Repeater:
    def __init__(
        self,
        calls: Calls,
        function: Callable[..., Any],
        parameters: Sequence[str],
        tensors: list[Any],
        args: Sequence[Any],
        kwargs: Table,
    ) -> None:
        self._calls, self.function = calls, function
        self.layouts = [layout_of(x) for x in tensors]
        numbers = {id(x): Slot(i) for i, x in enumerate(tensors)}

        def slots(value: Any) -> Any:
            if not any(id(x) in numbers for x in flat(value)):
                return value
            return substituted(value, torch.Tensor, lambda x: numbers.get(id(x), x))

        self.arguments = [slots(x) for x in args]
        self.named = {k: slots(x) for k, x in kwargs.items()}
        names = [*parameters, *(f"input {i}" for i in range(len(parameters), len(args)))]
        self.by_name = dict(zip(names, self.arguments, strict=False)) | self.named
        self.owner: Any = None
        """Its class, if it is a function."""
        self.declared: list[int] = []
        """The inputs that it says it writes to."""

    def remember(self, tensors: list[Any]) -> None:
        """Just before the real call."""
        self.inputs = [held(x, copy=True) for x in tensors]
        self.state = random_state(tensors[0].device)

    def outputs(self, result: Any, tensors: Sequence[Any]) -> list[Any]:
        results = flat(result)
        unreturned = (tensors[i] for i in self.declared)
        return results + [x for x in unreturned if all(x is not y for y in results)]

    def wide_inputs(self) -> list[Any]:
        pairs = zip(self.inputs, self.layouts, strict=True)
        return [in_form(on_device(x, layout), layout) for x, layout in pairs]

    def name_of(self, number: int) -> str:
        return next(k for k, x in self.by_name.items() if Slot(number) in slots_in(x))

    def is_taped(self, tape: Tape, function: Callable[..., Any], dtype: str) -> bool:
        """On other values, the tape gives what the function does. So none went through NumPy."""
        with suppress(Exception), self._calls.aside(), nearby(), torch.no_grad():
            moved = [_moved(x) if x.is_floating_point() else x for x in self.wide_inputs()]
            inputs, found = self.again(moved, function=function)
            expected = tape.replay(inputs, Noise(0, 0), False)
            return _agree(found[: len(expected)], expected, dtype)
        return False

    def call(self, function: Callable[..., Any], tensors: Sequence[Any]) -> Any:
        def filled(value: Any) -> Any:
            return (
                substituted(value, Slot, lambda x: tensors[x.number]) if slots_in(value) else value
            )

        named = {k: filled(x) for k, x in self.named.items()}
        return function(*map(filled, self.arguments), **named)

    @contextmanager
    def same_state(self) -> Iterator[None]:
        """Around a second run of the user's code."""
        device = self.layouts[0]["device"]
        with self._calls.auditor.unchanged(self.owner, self.arguments), same_draws(device):
            set_random_state(device, self.state)
            yield

    def as_given(self, wide: Sequence[Any]) -> list[Any]:
        """The real call, from and to float64, with its own backward."""
        tensors = [as_given(*pair) for pair in zip(wide, self.layouts, strict=True)]
        return [raised(x) for x in self.outputs(self.call(self.function, tensors), tensors)]

    def again(
        self, wide: Sequence[Any], dtype: str | None = None, function: Any = None
    ) -> tuple[list[Any], list[Any]]:
        """`Kernel.again`. Only plain operators may be given another `dtype`."""
        layouts = [
            x | {"dtype": dtype} if dtype and "float" in x["dtype"] else x for x in self.layouts
        ]
        with unseen(), self.same_state(), torch.no_grad():
            tensors = [as_given(*pair, not dtype) for pair in zip(wide, layouts, strict=True)]
            inputs = [raised(x).clone() for x in tensors]
            with Journal():
                outputs = self.outputs(self.call(function or self.function, tensors), tensors)
                outputs = [x.detach().clone() for x in outputs]
        return inputs, [raised(x) for x in outputs]

    def probe(self, dtype: str | None, inputs: Any) -> list[Any]:
        """Its own forward, for finite differences."""
        with unseen(), nearby(False):
            wide = [exact(*pair) for pair in zip(inputs, self.layouts, strict=True)]
            taken, outputs = self.again(wide, dtype)
            if not _agree(taken, wide, dtype or coarsest(x["dtype"] for x in self.layouts)):
                raise ValueError("elements that share their memory cannot move apart")
            return [array(x) for x in outputs]


def slots_in(value: Any) -> list[Slot]:
    if isinstance(value, Slot):
        return [value]
    return [x for part in value for x in slots_in(part)] if isinstance(value, list | tuple) else []


def _moved(x: Any) -> Any:
    """Each element shrinks by a factor of its own, since a norm would not show a common one."""
    return x * (0.75 + Device(x.device).uniform(x.shape, 0) / 4)


def _agree(found: Sequence[Any], expected: Sequence[Any], dtype: str) -> bool:
    limit = 1e-3 if dtype in ("float32", "float64") else 0.03
    pairs = [(x, y) for x, y in zip(found, expected, strict=True) if y.is_floating_point()]
    finite = ([z.to_dense().nan_to_num(0, 0, 0) for z in pair] for pair in pairs)
    return all((x - y).norm() <= limit * y.norm() for x, y in finite)
