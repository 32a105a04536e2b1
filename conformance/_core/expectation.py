"""Comparing results with what is expected. Copied into reproducers, so it needs only NumPy."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

QUANTILES = np.array([0, 0.01, *np.linspace(0.05, 0.95, 19), 0.99, 1])

# "dx total" names a view of the result "dx". In the view "any", the last axis holds alternatives.
VIEWS: dict[str, Callable[[Any], Any]] = {
    "": lambda x: x,
    "any": lambda x: x,
    "total": lambda x: x.sum(axis=(-2, -1)),
    "quantiles": lambda x: np.quantile(x, QUANTILES),
    "deviation": np.std,
    "changed": lambda x: np.mean(x[0] != x[1]),
}


class Expectation(NamedTuple):
    value: Any
    allowed: Any
    """Infinite where anything is right. For NaN or infinity: 0 if only that very value is."""


def compare(expected: Mapping[str, Expectation], found: Mapping[str, Any]) -> dict[str, str]:
    """Say of each wrong result what is wrong with it."""
    wrong: dict[str, str] = {}
    for key, expectation in expected.items():
        name, _, view = key.partition(" ")
        if name not in found:
            wrong[name] = f"{name} is missing"
        elif name not in wrong and (text := describe(key, expectation, found[name], view)):
            wrong[name] = text
    return wrong


def describe(key: str, expectation: Expectation, result: Any, view: str) -> str:
    value, allowed = np.broadcast_arrays(*expectation)
    if view != "any":
        value, allowed = value[..., None], allowed[..., None]
    with np.errstate(all="ignore"):
        found = np.asarray(VIEWS[view](np.asarray(result, np.float64)))
        if found.shape != value.shape[:-1]:
            return f"{key} has the shape {found.shape}, but should have {value.shape[:-1]}"
        x = found[..., None]
        same = (x == value) | (np.isnan(x) & np.isnan(value))
        near = np.where(np.isfinite(value), np.abs(x - value) <= allowed, ~np.isfinite(x))
        bad = ~(same | np.isinf(allowed) | (near & (allowed > 0))).any(axis=-1)
        if not bad.any():
            return ""
        excess = np.nan_to_num(np.abs(x - value) / allowed, nan=np.inf)[..., 0]
    at = np.unravel_index(np.argmax(np.where(bad, excess, -1)), bad.shape)
    place = f"[{', '.join(map(str, at))}]" if at else ""
    should = " or ".join(f"{v:.10g}" for v in np.unique(value[at]))
    margin = f" within {allowed[at][0]:.1e}" if np.isfinite(value[at][0]) * allowed[at][0] else ""
    count = f" ({bad.sum()} of {bad.size} elements are wrong)" if bad.size > 1 else ""
    return f"{key}{place} is {found[at]:.10g}, but should be {should}{margin}{count}"
