"""What is computed again to judge a call: the whole call, or each piece of a large one."""

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np

from conformance._core.arrays import wide
from conformance._core.audit import Observed, Tensors
from conformance._core.contract import Array
from conformance._spec.call import Call
from conformance._spec.conventions import ONE_PASS_VARIANCE
from conformance._spec.operators import equations_of

PIECE = 2**18
"""The elements of a piece that fits the cache. A call with no larger tensor is not cut."""
_OPERAND, _HUGE = 2**21, 2**24
_SHORTEST, _SHORTEST_ROW = 128, 16
"""Of an axis whose pieces each need another operand whole; of the last axis, for cache lines."""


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
    cuts: Mapping[str, slice] = field(default_factory=dict)

    @property
    def dtype(self) -> str:
        return (self.given is None and self.observed.output_dtype) or self.observed.dtype

    @cached_property
    def inputs(self) -> list[Array]:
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
                array = array[(slice(None),) * axis + (self.cuts[letter],)]
        return array

    def part(self, result: Any, target: int) -> Any:
        return self.cut(result, target + len(self.observed.inputs) * (self.given is None))

    def origin(self, target: int) -> tuple[int | None, ...]:
        """Where the piece starts in that result, along each axis that is cut."""
        position = target + len(self.observed.inputs) * (self.given is None)
        letters = self.observed.axes[position] if self.cuts else ""
        return tuple(self.cuts[x].start if x in self.cuts else None for x in letters)

    def has_running_sum(self, target: int) -> bool:
        trait = self.observed.running_sum
        if isinstance(trait, bool):
            return trait
        return self.given is not None and self.observed.names[target] in trait

    def evaluate(self, inputs: Tensors, gradients: Any, **noise: Any) -> dict[int, Any]:
        """By the framework, in float64."""
        if gradients is None:
            outputs = self.observed.run(inputs, **noise)
            return {i: np.asarray(outputs[i], np.float64) for i in self.targets}
        found = zip(self.targets, self.observed.run(inputs, gradients, self.targets, **noise))  # noqa: B905
        return {i: np.zeros(inputs[i].shape) if x is None else exact(x) for i, x in found}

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


def problems(
    observed: Observed, outputs: Tensors, targets: Sequence[int], backward: bool
) -> Iterator[Problem]:
    """Together they have every element. In a `backward`, `outputs` are those's gradients."""
    given, tensors = outputs if backward else None, [*observed.inputs, *outputs]
    large = any(x is not None and x.size > PIECE for x in tensors)
    if not large or len(observed.axes) != len(tensors):
        yield Problem(observed, list(targets), given)
        return
    by_letters: dict[str, list[int]] = {}
    for i in targets:
        letters = observed.axes[i if backward else len(observed.inputs) + i]
        by_letters.setdefault(letters.replace(".", ""), []).append(i)
    pairs = zip(observed.axes, tensors, strict=True)
    axes = [list(zip(letters, x.shape, strict=True)) for letters, x in pairs if x is not None]
    for letters, group in by_letters.items():
        sizes = {k: n for tensor in axes for k, n in tensor if k in letters}
        lengths = _piece(axes, {k: sizes[k] for k in letters})
        ranges = (range(0, sizes[k], n) for k, n in lengths.items())
        for starts in itertools.product(*ranges):
            cuts = {k: slice(i, i + lengths[k]) for k, i in zip(lengths, starts, strict=True)}
            yield Problem(observed, group, given, cuts)


def _piece(axes: list[list[tuple[str, int]]], sizes: dict[str, int]) -> dict[str, int]:
    """A piece's length along each axis that is cut.

    An axis that all large tensors share is cut first, since that repeats no work.
    """
    lengths = dict(sizes)

    def total(tensor: list[tuple[str, int]]) -> int:
        return math.prod(lengths.get(letter, n) for letter, n in tensor)

    large = [x for x in axes if total(x) > PIECE]
    for letter in (k for k in sizes if all(k in dict(x) for x in large)):
        least = _SHORTEST_ROW if any(x[-1][0] == letter for x in large) else 1
        while any(total(x) > PIECE for x in large) and lengths[letter] >= 2 * least:
            lengths[letter] = -(-lengths[letter] // 2)
    while options := [
        (lengths[letter], letter)
        for tensor in large
        for letter, _ in tensor
        if total(tensor) > _OPERAND
        and lengths.get(letter, 0) >= (4 if total(tensor) > _HUGE else 2 * _SHORTEST)
    ]:
        length, letter = max(options)
        lengths[letter] = -(-length // 2)
    return {k: n for k, n in lengths.items() if n < sizes[k]}
