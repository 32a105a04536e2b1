"""What is computed again to judge a call: the whole call, or each piece of a large one."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from conformance._core.arrays import wide
from conformance._core.audit import Observed, Tensors
from conformance._judge.rounding import unit_of
from conformance._spec.call import Call
from conformance._spec.conventions import ONE_PASS_VARIANCE
from conformance._spec.operators import equations_of


class Cut(NamedTuple):
    start: int
    length: int
    whole: int

    def of(self, size: int) -> slice:
        """For an axis whose size is a multiple of `whole`."""
        factor = size // self.whole
        return slice(self.start * factor, (self.start + self.length) * factor)


def is_float(x: Any) -> bool:
    return x is not None and x.dtype.kind == "f"


def exact(x: Any) -> Any:
    return None if x is None else wide(x)


@dataclass(eq=False)
class Problem:
    observed: Observed
    targets: list[int]
    """The outputs that are judged or, with `given`, the inputs whose gradients are."""
    given: Tensors | None = None
    """The outputs' gradients."""
    cuts: Mapping[str, Cut] = field(default_factory=dict)
    shapes: Mapping[int, tuple[int, ...]] = field(default_factory=dict)
    """Of the whole results."""
    largest: float = 0.0
    """The typical size of the largest result, among those that passed on their device."""

    @property
    def dtype(self) -> str:
        return (self.given is None and self.observed.output_dtype) or self.observed.dtype

    @cached_property
    def inputs(self) -> list[Any]:
        """A graph's are only handed to its `run`, so they stay where they are."""
        if self.observed.kind == "graph" and self.observed.run_nearby:
            return self.observed.inputs
        return [exact(self.cut(x, i)) for i, x in enumerate(self.observed.inputs)]

    @cached_property
    def gradients(self) -> list[Any] | None:
        if self.given is None:
            return None
        return [exact(self.cut(x, i)) for i, x in enumerate(self.given, len(self.observed.inputs))]

    def cut(self, array: Any, position: int) -> Any:
        """`position` counts the inputs and then the outputs."""
        letters = self.observed.axes[position] if self.cuts and array is not None else ""
        for axis, letter in enumerate(letters):
            if letter in self.cuts:
                array = array[(slice(None),) * axis + (self.cuts[letter].of(array.shape[axis]),)]
        return array

    def position(self, target: int) -> int:
        """Of the input or output that has that result's shape."""
        return target + len(self.observed.inputs) * (self.given is None)

    def part(self, result: Any, target: int) -> Any:
        return self.cut(result, self.position(target))

    def origin(self, target: int) -> tuple[int | None, ...]:
        """Where the piece starts in that result, along each axis that is cut."""
        letters = self.observed.axes[self.position(target)] if self.cuts else ""
        pairs = zip(letters, self.shapes.get(target, ()), strict=False)
        return tuple(self.cuts[x].of(n).start if x in self.cuts else None for x, n in pairs)

    def has_running_sum(self, target: int) -> bool:
        trait = self.observed.running_sum
        if isinstance(trait, bool):
            return trait
        return self.given is not None and self.observed.names[target] in trait

    def evaluate(self, inputs: Tensors, gradients: Any, **noise: Any) -> dict[int, Any]:
        """By the framework, in float64."""
        found = self.results(self.observed.run, inputs, gradients, **noise).items()
        return {
            i: np.zeros(inputs[i].shape) if x is None else np.asarray(x, float) for i, x in found
        }

    def results(self, run: Any, inputs: Tensors, gradients: Any, **noise: Any) -> dict[int, Any]:
        """Of one of the call's runs.

        The roundings inside a custom kernel are those that its meaning makes in float32, scaled.
        """

        def each(**options: Any) -> dict[int, Any]:
            if gradients is None:
                outputs = run(inputs, **options)
                return {i: outputs[i] for i in self.targets}
            return dict(zip(self.targets, run(inputs, gradients, self.targets, **options)))  # noqa: B905

        if not (noise and self.observed.meaning):
            return each(**noise)
        found, scale = each(), unit_of(self.dtype) / unit_of("float32")
        with suppress(Exception):
            pairs = zip(found.items(), each(narrow=True).values(), strict=True)
            return {i: x if x is None else x + scale * (y - x) for (i, x), y in pairs}
        return found

    def call(self, target: int) -> Call | None:
        """The operator table's, if it has the equation for that result."""
        if not (equation := self.observed.equation):
            return None
        kind, options, positions = equation
        conventions = (ONE_PASS_VARIANCE, *options.get("conventions", ()))
        operator = equations_of(kind)(**{**options, "conventions": conventions})
        given = (None if i is None else self.inputs[i] for i in positions)
        arguments = dict(zip(operator.arguments, given, strict=False))
        if self.gradients is None:
            return None if target else Call(operator, "forward", arguments)
        if target not in positions or any(x is not None for x in self.gradients[1:]):
            return None
        # A norm gives no place to the gradient of a parameter that it lacks.
        index = sum(i is not None for i in positions[: list(positions).index(target)])
        return Call(operator, "backward", {"dy": self.gradients[0], **arguments}, index)

    def expected(self) -> dict[int, Any]:
        calls = {i: self.call(i) for i in self.targets}
        found = {} if all(calls.values()) else self.evaluate(self.inputs, self.gradients)
        tabled = {i: x for i, x in calls.items() if x}
        first = next(iter(tabled.values()), None)
        if first and first.index is not None and len(tabled) == 1:
            found |= dict.fromkeys(
                tabled, first.operator.gradient(first.index, *first.arguments.values())
            )
        elif first:
            whole = Call(first.operator, first.method, first.arguments)()
            found |= {i: whole if x.index is None else whole[x.index] for i, x in tabled.items()}
        return {i: np.asarray(x, np.float64) for i, x in found.items()}
