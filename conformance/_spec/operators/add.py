"""y = x + other, with broadcasting. A gradient is summed over the axes that were repeated."""

from typing import Any

from conformance._spec.rounded import Rounded
from conformance._spec.search_space import DTYPES, IMAGE, LAYOUTS, Case, Results, SearchSpace
from conformance._spec.values import Draw

# The axes along which `x` and `other` have length 1.
_REPEATED: dict[str, tuple[tuple[int, ...], tuple[int, ...]]] = {
    "none": ((), ()),
    "channels": ((), (0, 2, 3)),
    "batch": ((), (0,)),
    "scalar": ((), (0, 1, 2, 3)),
    "both": ((1, 2), (0, 3)),
}


def _inputs(case: Case, draw: Draw) -> dict[str, Any]:
    x, other = (
        [1 if axis in axes else length for axis, length in enumerate(case.image)]
        for axes in _REPEATED[case.broadcast]
    )
    return {"x": draw.values(*x), "other": draw.plain(*other), "dy": draw.plain(*case.image)}


def _expect(case: Case, x: Rounded, other: Rounded, dy: Rounded) -> Results:
    dx, dother = (dy.sum(axes, keepdims=True) for axes in _REPEATED[case.broadcast])
    return {"y": x + other, "dx": dx, "dother": dother}


ADD = SearchSpace(
    name="add",
    options={
        "dtype": DTYPES,
        "layout": LAYOUTS,
        "broadcast": tuple(_REPEATED),
        "gradients": ("all", "none", "x", "other"),
    },
    sizes=IMAGE,
    inputs=_inputs,
    expect=_expect,
    differentiable=("x", "other"),
    exact_infinities=True,
)
