"""What is computed again to judge a call: the whole call, or a seeded sample of a large one."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np

from conformance._core.audit import Observed, Tensors
from conformance._core.contract import Array
from conformance._spec.call import Call
from conformance._spec.conventions import ONE_PASS_VARIANCE
from conformance._spec.operators import equations_of

WHOLE_UP_TO = 2**18
"""A call whose tensors are no larger is judged in full."""
_SAMPLE, _LEAST, _HUGE = 2**16, 16, 2**22


def is_float(x: Any) -> bool:
    return x is not None and x.dtype.kind == "f"


def exact(x: Any) -> Any:
    return np.asarray(x, np.float64) if is_float(x) else x


def picks(size: int, count: int, random: np.random.Generator) -> Array:
    """With the first and the last, where a kernel's loops begin and end."""
    inner = 1 + random.choice(size - 2, count - 2, replace=False, shuffle=False)
    return np.concatenate([[0], np.sort(inner), [size - 1]])


@dataclass(eq=False)
class Problem:
    observed: Observed
    targets: list[int]
    """The outputs that are judged or, with `given`, the inputs whose gradients are."""
    given: Tensors | None = None
    """The outputs' gradients."""
    cuts: Mapping[str, Array] = field(default_factory=dict)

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
        if tabled := {i: x for i, x in calls.items() if x}:
            first = next(iter(tabled.values()))
            whole = Call(first.operator, first.method, first.arguments)()
            found |= {i: whole if x.index is None else whole[x.index] for i, x in tabled.items()}
        return {i: np.asarray(x, np.float64) for i, x in found.items()}


def problems(
    observed: Observed,
    outputs: Tensors,
    targets: Sequence[int],
    backward: bool,
    random: np.random.Generator,
) -> list[Problem]:
    """`outputs` are the gradients of those, if it is the backward that is judged."""
    given, tensors = outputs if backward else None, [*observed.inputs, *outputs]
    large = any(x is not None and x.size > WHOLE_UP_TO for x in tensors)
    if not large or len(observed.axes) != len(tensors):
        return [Problem(observed, list(targets), given)]
    by_letters: dict[frozenset[str], list[int]] = {}
    for i in targets:
        letters = observed.axes[i if backward else len(observed.inputs) + i]
        by_letters.setdefault(frozenset(letters) - {"."}, []).append(i)
    shapes = [
        (own, x.shape) for own, x in zip(observed.axes, tensors, strict=True) if x is not None
    ]
    return [
        Problem(observed, own, given, _cuts(shapes, letters, random))
        for letters, own in by_letters.items()
    ]


def _cuts(
    shapes: list[tuple[str, tuple[int, ...]]], letters: frozenset[str], random: np.random.Generator
) -> dict[str, Array]:
    """Halve the longest axis of the largest tensor, until all are small or none can be."""
    axes = [list(zip(*pair, strict=True)) for pair in shapes]
    sizes = {letter: n for own in axes for letter, n in own if letter in letters}
    counts = dict(sizes)
    while True:
        options = [
            (total, counts[letter], letter)
            for own in axes
            if (total := math.prod(counts.get(letter, n) for letter, n in own)) > _SAMPLE
            for letter, _ in own
            if counts.get(letter, 0) >= (4 if total > _HUGE else 2 * _LEAST)
        ]
        if not options:
            return {k: picks(sizes[k], n, random) for k, n in counts.items() if n < sizes[k]}
        counts[max(options)[2]] //= 2
