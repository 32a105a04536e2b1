"""An entry of the operator table: an operator's equations, and the options and values to search."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np

from conformance._core.contract import Array, Arrays
from conformance._core.expectation import Expectation
from conformance._spec.operator import Operator
from conformance._spec.rounded import Rounded

# About 1 / sqrt(u): a mean of squares then loses a unit variance, which the data still hold.
_LARGE_MEAN = {"float32": 1000.0, "float64": 3e7, "bfloat16": 8.0, "float16": 16.0}


def _spoil(x: Array, value: float) -> Array:
    return np.where(x == x.max(), value, x)


VALUES: dict[str, Callable[[Array, str], Any]] = {
    "ramp": lambda x, _: (np.arange(x.size) % 61 + 1.0).reshape(x.shape),
    "normal": lambda x, _: x,
    "negative": lambda x, _: -1 - np.abs(x),
    "ties": lambda x, _: np.clip(np.round(x), -1, 1),
    "constant": lambda x, _: np.full_like(x, 0.3),
    "large_mean": lambda x, dtype: x + _LARGE_MEAN[dtype],
    "tiny_variance": lambda x, _: 1e-4 * x,
    "wide": lambda x, _: 60 * x,
    "nan": lambda x, _: _spoil(x, math.nan),
    "infinity": lambda x, _: _spoil(x, math.inf),
    "masked": lambda x, _: np.where(x <= max(x.min(), 0), -math.inf, x),
}
"""Each kind of values, made from normal noise."""

FINITE = tuple(VALUES)[:8]


def representable(x: Any, dtype: str) -> Array:
    """Round to `dtype`, and return float64."""
    if dtype != "bfloat16":
        return np.asarray(x, dtype).astype(np.float64)
    fraction, exponent = np.frexp(np.asarray(x, np.float64))
    return np.asarray(np.ldexp(np.round(fraction * 256) / 256, exponent))


def scalar(value: float) -> float:
    """Frameworks store some settings as float32, so all of them get that value."""
    return float(np.float32(value))


class Draw:
    """A float64 array reaches the framework in the example's dtype; any other keeps its own."""

    def __init__(self, dtype: str, kind: str, seed: int) -> None:
        self._dtype, self._kind = dtype, kind
        self.random = np.random.RandomState(seed)

    def values(self, *shape: int) -> Array:
        """The input that gets the example's kind of values."""
        noise = np.asarray(self.random.standard_normal(shape))
        return self.exact(VALUES[self._kind](noise, self._dtype))

    def plain(self, *shape: int) -> Array:
        """Finite, and never zero. Beside a ramp, quarters that can be checked by hand.

        Beside a constant they are positive, so that a sum grows until a short accumulator stalls.
        """
        noise = np.asarray(self.random.standard_normal(shape))
        size = np.ceil(4 * np.abs(noise)) / 4 if self._kind == "ramp" else np.abs(noise) + 1 / 64
        return self.exact(size if self._kind == "constant" else np.copysign(size, noise))

    def positive(self, *shape: int) -> Array:
        return np.abs(self.plain(*shape))

    def labels(self, classes: int, *shape: int) -> Array:
        return self.random.randint(classes, size=shape).astype(np.int64)

    def exact(self, x: Any) -> Array:
        return representable(x, self._dtype)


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
    return {"y": operator.forward(*arguments)} | {f"d{name}": x for name, x in gradients if x}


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
    only_when_named: tuple[str, ...] = ()
    """Inputs whose gradient "all" leaves out, since asking for it selects another kernel."""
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
    takes_strides: bool = True
    """Whether, if it is differentiable, it gets the options of `strides`."""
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
