"""The cases to try around an example: sizes at the edges of blocks, strides and extreme values.

Axes of one size in the example keep one size, and so does an integer argument of that value.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from conformance._audit.worker.functions.kit import Form
from conformance._core.contract import Array
from conformance._kernel.values import EXAMPLE, KINDS, Domain, resampled
from conformance._spec.operator_spec import Case, OperatorSpec, representable
from conformance._spec.strides import CONTIGUOUS, STRIDES, laid_out

_SIZES = (1, 2, 3, 7, 8, 9, 16, 17, 31, 32, 33, 63, 64, 65, 127, 128, 129, 255, 257)
_ROW_SIZES = (511, 513, 1023, 1024, 1025, 2049, 4097, 8193)
"""Further ones for the last axis, along which a block usually lies."""
_FEW, _MOST_ELEMENTS = 3, 2**18
_LEAST_TIED = 4
"""A smaller integer is more likely an axis or a mode than a size."""
_LAYOUTS = (CONTIGUOUS, "transposed", "sliced", "padded", "reversed", "broadcast", "expanded")
GRADIENT = "the output's gradient"


@dataclass(frozen=True)
class Input:
    name: str
    values: Array
    form: Form


class Space:
    def __init__(self, arguments: Sequence[Any]) -> None:
        """Each argument is an `Input`, or is passed as it is."""
        self._arguments = arguments
        self._inputs = [x for x in arguments if isinstance(x, Input)]
        sizes = dict.fromkeys(n for x in self._inputs for n in x.values.shape if n > 1)
        self._names = {n: f"size {n}" for n in sizes}
        self._batch = next(iter(self._inputs[0].values.shape[:1]), 0)
        rank = max(x.values.ndim for x in self._inputs)
        rows = {x.values.shape[-1] for x in self._inputs if 0 < x.values.ndim == rank}
        choices = {
            name: tuple(sorted({n, *_SIZES, *(_ROW_SIZES if n in rows else ())}))
            for n, name in self._names.items()
        }
        strided = (*(x.name for x in self._inputs if x.values.ndim), GRADIENT)
        self.spec = OperatorSpec(
            name="kernel",
            options={"strides": (*_LAYOUTS, EXAMPLE), "strided": strided},
            sizes=choices,
            kinds=KINDS,
            valid=self._is_valid,
        )
        own = {name: n for n, name in self._names.items()}
        is_strided = any(x.form[2] for x in self._inputs)
        self.example = self.spec.simplest.but(**own, strides=EXAMPLE if is_strided else CONTIGUOUS)

    def cases(self) -> Iterator[list[Case]]:
        """Of each list, the first that the kernel and its reference both take is to be tried."""
        base = self.example.but(strides=CONTIGUOUS)
        small = base.but(**{name: min(n, _FEW) for n, name in self._names.items()})
        yield [self.example]
        for kind in KINDS[1:]:
            yield [base.but(values=kind)]
        for name in self.spec.options["strided"]:
            for strides in _LAYOUTS[1:]:
                yield [base.but(strides=strides, strided=name)]
        if self._batch in self._names:
            yield [base.but(**{self._names[self._batch]: 0})]
        for size, name in self._names.items():
            for other in self.spec.sizes[name]:
                alone = [x.but(**{name: other}) for x in (small, base)]
                yield [*alone, base.but(**self._in_proportion(size, other))]
            # A sum that is not kept in float32 shows only in a long row of large values.
            longest = 1025 if 1025 in self.spec.sizes[name] else 129
            for kind in ("constant", "wide"):
                yield [x.but(**{name: longest}, values=kind) for x in (small, base)]

    def _in_proportion(self, size: int, other: int) -> dict[str, int]:
        """With its multiples, as for a fused pair of projections, or for grouped heads."""
        return {name: n // size * other for n, name in self._names.items() if n % size == 0}

    def _shape(self, case: Case, x: Input) -> tuple[int, ...]:
        return tuple(case[self._names[n]] if n in self._names else n for n in x.values.shape)

    def _is_valid(self, case: Case) -> bool:
        most = max(_MOST_ELEMENTS, *(x.values.size for x in self._inputs))
        return all(
            math.prod(shape := self._shape(case, x)) <= most
            and (x.values.dtype.kind != "f" or Domain(x.values).allows(shape))
            for x in self._inputs
        )

    def arguments(self, case: Case) -> list[Any]:
        return [self._argument(case, x, i) for i, x in enumerate(self._arguments)]

    def _argument(self, case: Case, x: Any, number: int) -> Any:
        if not isinstance(x, Input):
            is_size = type(x) is int and x >= _LEAST_TIED and x in self._names
            return case[self._names[x]] if is_size else x
        random, shape = np.random.default_rng([case.seed, number]), self._shape(case, x)
        dtype = x.form[0]
        if "complex" in dtype or x.values.dtype.kind != "f":
            values = self._whole_numbers(case, x.values, resampled(x.values, shape, random))
        else:
            # Extreme values go to the inputs that have the first one's rank, and not to weights.
            is_main = x.values.ndim >= self._inputs[0].values.ndim and x.values.ndim > 0
            kind = case["values"] if is_main else EXAMPLE
            values = representable(Domain(x.values).values(shape, kind, dtype, random), dtype)
        strides = self.strides(case, x.name, shape)
        if case.strides == EXAMPLE and shape == x.values.shape:
            strides = list(x.form[2] or ())
        values = laid_out(values, strides) if strides else values
        return Input(x.name, values, (dtype, x.form[1], strides or None, x.form[3]))

    def _whole_numbers(self, case: Case, example: Array, values: Array) -> Array:
        """Labels and indices stay inside the smallest axis that can have held them."""
        if example.dtype.kind not in "iu":
            return values
        bounds = [n for n in self._names if n > example.max(initial=0)]
        bounds = [n for n in bounds if n not in example.shape] or bounds
        if not bounds or (size := case[self._names[min(bounds)]]) in (0, min(bounds)):
            return values
        spread = (values * (size - 1) // max(example.max(), 1)).astype(values.dtype)
        return np.where(values < 0, values, spread)

    def strides(self, case: Case, name: str, shape: Sequence[int]) -> list[int] | None:
        if case.strides in (CONTIGUOUS, EXAMPLE) or case.strided != name or not shape or 0 in shape:
            return None
        if case.strides == "padded":  # As of one part of a fused projection.
            wider = (*shape[:-1], shape[-1] + 3)
            return [math.prod(wider[axis + 1 :]) for axis in range(len(shape))]
        return STRIDES[case.strides](shape, list(range(len(shape))))
