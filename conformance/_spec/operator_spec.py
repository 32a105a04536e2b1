"""An entry of the operator table: an operator's equations, and the options to search."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from conformance._core.arrays import Arrays
from conformance._core.expectation import Expectation
from conformance._spec.operator import Operator
from conformance._spec.rounded import Rounded
from conformance._spec.values import VALUES, Draw

Choices = Mapping[str, tuple[Any, ...]]
"""The values of each option or size, the simplest first."""
Results = dict[str, Rounded | Expectation]

DTYPES = ("float32", "float64", "bfloat16", "float16")
LAYOUTS = ("nchw", "nhwc", "nhwc_input", "nhwc_gradient")
"""In the last two only `x`, or only the incoming gradient, is channels-last."""
BOOLEAN = (False, True)
BATCH = (1, 2, 3, 5)
CHANNELS = (1, 2, 3, 4, 8, 16, 17, 35, 67)
"""Around the widths of vector registers, where kernels change their code path."""
LENGTH = (*range(1, 13), 15, 17, 56)
IMAGE = {"batch": BATCH, "channels": CHANNELS, "height": LENGTH, "width": LENGTH}
_MOST_ELEMENTS = 2**15


class Case(dict[str, Any]):
    """One example: a value of each option and size, the kind of `values`, and their `seed`."""

    conventions: tuple[str, ...] = ()
    """The listed departures that the equations are to follow."""
    device: str = "cpu"

    def __getattr__(self, name: str) -> Any:
        if name not in self:
            raise AttributeError(name)
        return self[name]

    def but(self, **changes: Any) -> Case:
        return Case(self, **changes)

    @property
    def image(self) -> tuple[int, ...]:
        return tuple(self[name] for name in IMAGE)


def _like_images(case: Case, draw: Draw) -> Arrays:
    return {"x": draw.values(*case.image), "dy": draw.plain(*case.image)}


def results_of(operator: Operator, dy: Rounded, **inputs: Any) -> Results:
    arguments = [inputs.get(name) for name in operator.arguments]
    gradients = zip(operator.arguments, operator.backward(dy, *arguments), strict=False)
    return {"y": operator.forward(*arguments)} | {f"d{name}": x for name, x in gradients}


@dataclass(frozen=True, kw_only=True, eq=False)
class OperatorSpec:
    name: str
    equations: type[Operator] | None = None
    """Without them it is only searched, as an initialiser or a schedule is."""
    layer_kind: str = ""
    """What a `Layer` calls it, if not `name`."""
    options: Choices
    """Every pair of these is tried. `gradients` is "all", "none", or one input's name."""
    sizes: Choices = field(default_factory=IMAGE.copy)
    inputs: Callable[[Case, Draw], Arrays] = _like_images
    """An array named ``d<output>`` is that output's incoming gradient."""
    expect: Callable[..., Results] | None = None
    """Takes the case and the inputs by name, and returns outputs, buffers and ``d<input>``. It is
    needed only if more is accepted or asked than `equations` give."""
    differentiable: tuple[str, ...] = ("x",)
    buffers: tuple[str, ...] = ()
    """Inputs that the operator may change in place."""
    valid: Callable[[Case], bool] = lambda _: True
    facts: Callable[[Case], dict[str, Any]] = lambda _: {}
    """What the conditions of divergences may name, besides options and sizes."""
    kinds: tuple[str, ...] = tuple(VALUES)
    """The kinds of values that it is given."""
    conventions: tuple[str, ...] = ()
    exact_infinities: bool = False
    """NaN and infinity may not stand in for each other, as they may after a sum."""
    fixed: Mapping[str, Any] = field(default_factory=dict)
    """Sizes that are always tried as well."""

    @cached_property
    def choices(self) -> Choices:
        return {**self.options, **self.sizes, "values": self.kinds, "seed": (0, 1, 2)}

    @cached_property
    def simplest(self) -> Case:
        return Case({name: values[0] for name, values in self.choices.items()})

    def results(self, case: Case, **inputs: Any) -> Results:
        if self.expect:
            return self.expect(case, **inputs)
        assert self.equations
        return results_of(self.equations.for_case(case), **inputs)

    def allows(self, case: Case) -> bool:
        small = math.prod(case.get(name, 1) for name in IMAGE) <= _MOST_ELEMENTS
        return (small or case.batch == self.fixed.get("batch")) and self.valid(case)

    def essentials(self, case: Case) -> dict[str, Any]:
        return {name: value for name, value in case.items() if value != self.simplest[name]}
