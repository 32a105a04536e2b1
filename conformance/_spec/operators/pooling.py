"""The largest or the mean of each window, whether the windows slide or adapt to an output size."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from conformance._core.expectation import Expectation
from conformance._spec.conventions import FLOAT32_POOL_GRADIENT
from conformance._spec.rounded import Rounded
from conformance._spec.search_space import (
    BOOLEAN,
    DTYPES,
    IMAGE,
    LAYOUTS,
    Case,
    Results,
    SearchSpace,
)
from conformance._spec.values import Draw
from conformance._spec.windows import OUTSIDE, Axis, Windows, adaptive_table

TIES_ALL_GET_GRADIENT = "ties_all_get_gradient"
"""Each of a window's largest elements gets its whole gradient."""


def _axes(case: Case) -> list[Axis]:
    settings = (case.image[2:], case.kernel, case.stride, case.padding, case.padding)
    both = zip(*settings, case.get("dilation", (1, 1)), (case.ceil_mode,) * 2, strict=True)
    return [Axis(*each) for each in both]


def _windows(case: Case) -> Windows:
    if "output" not in case:
        return Windows.sliding(*_axes(case))
    rows, columns = map(adaptive_table, case.image[2:], case.output)
    return Windows(rows, columns, case.image[2:])


def _valid(case: Case) -> bool:
    return all(
        2 * axis.before <= axis.kernel and axis.room >= 0 and (axis.table != OUTSIDE).any(1).all()
        for axis in _axes(case)
    )


def _sliding_facts(case: Case) -> dict[str, Any]:
    axes = _axes(case)
    return {
        "starts_outside": any(axis.starts_outside for axis in axes),
        "overhangs": any(axis.overhangs for axis in axes),
        "padded": any(case.padding),
        "dilated": any(axis.dilation > 1 < axis.kernel for axis in axes),
        "area": case.kernel[0] * case.kernel[1],
    }


def _adaptive_facts(case: Case) -> dict[str, Any]:
    pairs = list(zip(case.image[2:], case.output, strict=True))
    return {
        "divisible": not any(length % count for length, count in pairs),
        "enlarges": any(length < count for length, count in pairs),
        "global": case.output == (1, 1),
        "area": _windows(case).area,
    }


def _inputs(case: Case, draw: Draw) -> dict[str, Any]:
    dy = draw.plain(*case.image[:2], *_windows(case).shape)
    return {"x": draw.values(*case.image), "dy": dy}


def _spread(windows: Windows, shares: Rounded) -> Rounded:
    return shares.summed(windows.fold, int(windows.fold(1.0 * windows.inside).max()))


def _largest(case: Case, x: Rounded, dy: Rounded) -> Results:
    """Tied elements may share a window's gradient in any way, but it is handed on exactly once."""
    windows = _windows(case)
    values = windows.unfold(x.value, -np.inf)
    y = values.max(-1, keepdims=True)
    winners = windows.inside & ((values == y) | np.isnan(values))
    # Where the gradient of a window with NaN goes is not defined.
    spoilt = np.isnan(y)
    open_ = np.where(spoilt, windows.inside, winners & (winners.sum(-1, keepdims=True) > 1))
    repeated = TIES_ALL_GET_GRADIENT in case.conventions
    open_ &= spoilt | (not repeated)
    shares = dy[..., None] * np.where(open_, 0.5, winners)
    dx = _spread(windows, shares.widened(np.abs(shares.value) * open_))
    total = dy.sum((2, 3)).undefined(spoilt.any((2, 3, 4)) | repeated)
    results: Results = {
        "y": Rounded(y[..., 0], 0, x.precision),
        "dx": dx,
        "dx total": Expectation(
            total.value, total.error + _spread(windows, shares).error.sum((2, 3))
        ),
    }
    if case.indices:
        places = windows.unfold(np.arange(x.value[0, 0].size).reshape(windows.plane), OUTSIDE)
        first = np.where(winners, places, np.inf).min(-1, keepdims=True)
        results["indices any"] = Expectation(np.where(winners, places, first), np.zeros(()))
    return results


def _mean(case: Case, x: Rounded, dy: Rounded) -> Results:
    """The divisor counts the padding if asked to, but never what hangs over its end."""
    windows = _windows(case)
    count = windows.inside.sum(-1)
    if case.get("count_padding"):
        rows, columns = ((a.positions < a.length + a.after).sum(1) for a in _axes(case))
        count = np.outer(rows, columns)
    divisor = case.get("divisor") or count
    y = x.summed(lambda a: windows.unfold(a).sum(-1) / divisor, windows.area)
    reciprocal = (1 / count).astype("f4" if FLOAT32_POOL_GRADIENT in case.conventions else "f8")
    share = reciprocal * (count / divisor)
    return {"y": y, "dx": _spread(windows, (dy * share)[..., None] * windows.inside)}


_COMMON = {"dtype": DTYPES, "layout": LAYOUTS, "gradients": ("all", "none")}
_SLIDING = _COMMON | {
    "kernel": ((1, 1), (2, 2), (3, 3), (2, 3), (7, 5)),
    "stride": ((1, 1), (2, 2), (3, 1), (2, 4)),
    "padding": ((0, 0), (1, 1), (0, 1), (3, 2)),
    "ceil_mode": BOOLEAN,
}
_ADAPTIVE = _COMMON | {"output": ((1, 1), (2, 2), (1, 3), (5, 4), (7, 7))}
_pool: Callable[..., SearchSpace] = partial(SearchSpace, sizes=IMAGE, inputs=_inputs)

MAX_POOL = _pool(
    name="max_pool",
    options=_SLIDING | {"dilation": ((1, 1), (2, 2), (1, 3)), "indices": BOOLEAN},
    expect=_largest,
    valid=_valid,
    facts=_sliding_facts,
    conventions=(TIES_ALL_GET_GRADIENT,),
    exact_infinities=True,
)
AVG_POOL = _pool(
    name="avg_pool",
    options=_SLIDING | {"count_padding": BOOLEAN, "divisor": (0, 3)},
    expect=_mean,
    valid=_valid,
    conventions=(FLOAT32_POOL_GRADIENT,),
    facts=_sliding_facts,
)
ADAPTIVE_MAX_POOL = _pool(
    name="adaptive_max_pool",
    options=_ADAPTIVE | {"indices": BOOLEAN},
    expect=_largest,
    facts=_adaptive_facts,
    exact_infinities=True,
)
ADAPTIVE_AVG_POOL = _pool(
    name="adaptive_avg_pool",
    options=_ADAPTIVE,
    expect=_mean,
    facts=_adaptive_facts,
    conventions=(FLOAT32_POOL_GRADIENT,),
)
