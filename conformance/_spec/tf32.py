"""Proving from a product's error whether a device multiplies in TF32.

A framework's switches cannot tell: each release has others, and NVIDIA_TF32_OVERRIDE beats them.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from conformance._core.contract import Array, Refused
from conformance._spec.operators.conv2d import Conv
from conformance._spec.operators.linear import Linear
from conformance._spec.precision import DROPPED_BITS, shorten

Multiply = Callable[[Array, Array, Array, int], Sequence[Array]]
"""From x, weight, dy and a stride: y, dx and dweight, of a convolution without padding or,
if they are matrices, of ``x @ weight.T``."""

_SHAPES: dict[str, list[tuple[Any, ...]]] = {
    "matrix products": [((256, 256), (256, 256), (256, 256), 1)],
    "convolutions": [
        ((8, 128, 16, 16), (128, 128, 1, 1), (8, 128, 16, 16), 1),
        ((8, 128, 17, 17), (128, 128, 3, 3), (8, 128, 8, 8), 2),
    ],
}
"""Sizes that suit tensor cores, and convolutions that do not suit Winograd's algorithm."""
_NEAR = 0.25
"""Of the distance between the exact result and that of TF32 operands."""


def confirm_tf32(wanted: bool, multiply: Multiply, switches: str) -> None:
    """Raise `Refused` if the products are not what is wanted. Plainly wrong ones are replay's."""
    for kind, shapes in _SHAPES.items():
        distances = [x for own in shapes for x in _distances(multiply, *own)]
        if wanted and all(exact < _NEAR for exact, _ in distances):
            raise Refused(
                f"TF32 was asked for, but {kind} have float32's error: it fell back silently. "
                f"Check {switches}, or leave out --precision tf32."
            )
        if not wanted and any(short < _NEAR for _, short in distances):
            raise Refused(
                f"float32 was asked for, but {kind} round their operands to TF32. "
                f"Check {switches}, or pass --precision tf32."
            )


def _distances(multiply: Multiply, *sizes: Any) -> Iterator[tuple[float, float]]:
    """Of each result, from the exact one and from TF32's, in units of the distance between them."""
    *shapes, stride = sizes
    random, bits = np.random.default_rng(0), DROPPED_BITS["tf32"]
    short = [shorten(random.standard_normal(shape), bits, nearest=False) for shape in shapes]
    # Less than half a step more, so that rounding and cutting off both give `short` back.
    given = [(x * (1 + random.uniform(0, 2.0 ** (bits - 25), x.shape))).astype("f") for x in short]
    found = multiply(given[0], given[1], given[2], stride)
    exact, rounded = (_compute(stride, *own) for own in (given, short))
    for mine, true, theirs in zip(found, exact, rounded, strict=True):
        gap = np.linalg.norm(true - theirs)
        yield float(np.linalg.norm(mine - true) / gap), float(np.linalg.norm(mine - theirs) / gap)


def _compute(stride: int, *arrays: Array) -> Sequence[Array]:
    x, weight, dy = (np.asarray(array, np.float64) for array in arrays)
    operator = Linear() if x.ndim == 2 else Conv(stride)
    return operator.forward(x, weight), *operator.backward(dy, x, weight)
