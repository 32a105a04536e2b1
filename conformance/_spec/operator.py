"""An operator's equations, with its tolerances and the known ways to get it wrong."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, fields
from typing import Any, ClassVar

import numpy as np

from conformance._core.contract import Array, Arrays, Layer, Setup
from conformance._spec.call import Call, TensorCheck
from conformance._spec.causes.fit import Hypothesis
from conformance._spec.conventions import Conventions
from conformance._spec.precision import Precision
from conformance._spec.rounded import Rounded, Tensor


@dataclass(frozen=True)
class Operator:
    """A subclass has its options as fields, and needs only `forward` and `backward`.

    Nothing is kept between the two, so either can be applied to anyone's tensors. Written with
    the functions of `rounded`, they give their own tolerances. That costs many passes over each
    tensor, so an operator that replay meets on large ones states its tolerances in closed form.
    """

    arguments: ClassVar[tuple[str, ...]] = ("x",)
    """Its names for what `forward` takes. A layer passes its inputs, then its own tensors."""
    monotone: ClassVar[bool] = False
    """Its result on its inputs' tolerances bounds what they add to its own. A compiler may
    recompute such an operator from inputs that were rounded another way."""
    passes_on: ClassVar[bool] = False
    """Its inputs get its gradient unchanged, so it is the last suspect for a wrong one."""
    selects: ClassVar[bool] = False
    """It only picks among its input's elements. Its equations take plain arrays alone."""
    conserves: ClassVar[bool] = False
    """In each plane, its input's gradient has the same total as its output's."""

    conventions: Conventions = field(default=(), kw_only=True)
    """The known departures from the specification that it follows."""

    @classmethod
    def for_layer(cls, layer: Layer, setup: Setup, training: bool) -> Operator:
        return cls(**layer.options)

    @classmethod
    def for_case(cls, case: Any) -> Any:
        options = {x.name: case[x.name] for x in fields(cls) if x.name in case}
        return cls(**options, conventions=case.conventions)

    # Each subclass names its own arguments.
    forward: ClassVar[Callable[..., Tensor]]
    """From the arguments to the output."""
    backward: ClassVar[Callable[..., tuple[Tensor, ...]]]
    """From the output's gradient and the arguments to their gradients, in that order.

    An argument that has none, such as a mask, gets None, or nothing if it comes last."""

    def gradient(self, index: int, *arguments: Any) -> Tensor:
        """One result of `backward`. A product overrides it, to spare the others' cost."""
        return self.backward(*arguments)[index]

    def forward_bound(self, precision: Precision, *arguments: Any) -> Any:
        """How far rounding can move each element of the output."""
        return self.forward(*_rounded(precision, arguments)).error

    def backward_bound(self, precision: Precision, *arguments: Any) -> tuple[Any, ...]:
        gradients = self.backward(*_rounded(precision, arguments))
        return tuple(x and x.error + precision.least_gradient for x in gradients)

    def open_choices(self, x: Array, tolerance: Any) -> Any:
        """Where `x` lies so near a non-differentiable point that either gradient is accepted."""
        return None

    def undecided(self, size: Array, shape: tuple[int, ...], choices: Array) -> Any:
        """How much of an output gradient of this `size` each input may or may not get."""
        return size * choices

    def causes(self, check: TensorCheck, call: Call) -> Iterator[Hypothesis]:
        """Known ways to get it wrong. Those that fit any operator are tried after them."""
        return iter(())

    def unsharded(self) -> Operator:
        """What it is on one rank's micro-batch."""
        return self

    def roughest(self) -> Operator:
        """The least exact way to compute it that is still right."""
        return self

    def standalone(self, inputs: Arrays) -> Arrays:
        """A layer's tensors, by `arguments`, as an adapter's operator module takes them."""
        return inputs


def passed_on(operator: Operator, precision: Precision, dy: Array, *rest: Array) -> tuple[Any, ...]:
    """The tolerances of gradients that are only copied, scaled or added to a few others."""
    sizes = operator.backward(np.abs(dy), *rest)
    return tuple(precision.passed_on * size + precision.least_gradient for size in sizes)


def _rounded(precision: Precision, arrays: Iterable[Any]) -> Iterator[Any]:
    return (Rounded.of(x, precision.name) if np.asarray(x).dtype.kind == "f" else x for x in arrays)
