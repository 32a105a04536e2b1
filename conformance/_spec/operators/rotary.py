"""Rotary embedding of x [N, heads, T, D]: at position t, pair i turns by t base^(-2i / D).

A pair is the features i and i + D / 2, or, interleaved, 2i and 2i + 1.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from conformance._core.contract import Array, Arrays
from conformance._spec.call import Call, TensorCheck
from conformance._spec.causes.explain import ROUNDINGS
from conformance._spec.causes.fit import Fit, Guess, Hypothesis, number
from conformance._spec.operator import Operator
from conformance._spec.operator_spec import BATCH, BOOLEAN, DTYPES, FINITE, Case, Draw, OperatorSpec
from conformance._spec.rounded import Rounded, Tensor, constant, widened

_Rounding = Callable[[Array], Array]


@dataclass(frozen=True)
class Rotary(Operator):
    base: float = 10000.0
    interleaved: bool = False
    offset: int = 0
    """The first position."""

    def forward(self, x: Tensor) -> Tensor:
        return self._turned(x, self._angles(x))

    def backward(self, dy: Tensor, x: Tensor) -> tuple[Tensor]:
        return (self._turned(dy, -self._angles(x)),)

    def _angles(self, x: Tensor, rounding: _Rounding = np.asarray) -> Any:
        length, size = x.shape[2:]
        frequencies = rounding(self.base ** (-np.arange(0, size, 2) / size))
        return np.outer(self.offset + np.arange(length), frequencies)

    def _turned(self, x: Tensor, angles: Array, rounding: _Rounding = np.asarray) -> Tensor:
        places = np.arange(size := x.shape[3])
        pair, second = divmod(places, 2) if self.interleaved else divmod(places, size // 2)[::-1]
        other = places ^ 1 if self.interleaved else (places + size // 2) % size
        cos, sin = (constant(rounding(f(angles[:, pair])), x) for f in (np.cos, np.sin))
        if isinstance(x, Rounded):
            # Angles are worked out in float32 at least, and their error grows with them.
            error = x.precision.few * (1 + np.abs(angles[:, pair]))
            cos, sin = (widened(own * 1, error) for own in (cos, sin))
        return x * cos + x[..., other] * (sin * constant(2 * second - 1, x))

    def causes(self, check: TensorCheck, call: Call) -> Iterator[Hypothesis]:
        layouts = ("halves", "interleaved")[:: 1 if self.interleaved else -1]
        text = "the rotary pairs are {}, not {}".format(*layouts)
        yield Guess(text, call.changed(interleaved=not self.interleaved))
        for shift in (1, -1):
            yield Guess(
                f"the positions are off by {shift}", call.changed(offset=self.offset + shift)
            )
        x, sign = next(iter(call.arguments.values())), 1 if call.method == "forward" else -1
        turned, angles = partial(self._turned, x), sign * self._angles(x)
        yield Guess("nothing is rotated", lambda: x)
        yield Guess("it rotates the other way", partial(turned, -angles))
        for name, rounding in ROUNDINGS:
            coarse = sign * self._angles(x, rounding)
            yield Guess(f"the rotary frequencies are {name}", partial(turned, coarse))
            yield Guess(f"the rotary angles are {name}", partial(turned, rounding(angles)))
            yield Guess(f"the rotary angles are {name}", partial(turned, rounding(coarse)))
            yield Guess(f"the sines and cosines are {name}", partial(turned, angles, rounding))
        text = f"the rotary base is {{}}; the recipe says {number(self.base)}"
        # Far from the right base the angles wrap round, so a fit needs a start nearby.
        for start in (self.base, 1e2, 1e3, 1e4, 1e5, 5e5, 1e6):
            yield Fit(text, lambda base: call.changed(base=abs(base))(), start)


def _inputs(case: Case, draw: Draw) -> Arrays:
    shape = case.batch, case.heads, case.length, case.size
    return {"x": draw.values(*shape), "dy": draw.plain(*shape)}


ROTARY = OperatorSpec(
    name="rotary",
    equations=Rotary,
    options={
        "dtype": DTYPES,
        "interleaved": BOOLEAN,
        "base": (10000.0, 500000.0),
        "offset": (0, 3001),
        "gradients": ("all", "none"),
    },
    sizes={"batch": BATCH[:2], "heads": (1, 3), "length": (1, 2, 5, 35), "size": (2, 4, 6, 16, 64)},
    inputs=_inputs,
    kinds=FINITE,
)
