"""The one rule by which a tensor is compared with what is expected of it.

Reproducers get a copy of this module, so it imports only NumPy.
"""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

QUANTILES = np.array([0, 0.01, *np.linspace(0.05, 0.95, 19), 0.99, 1])

# "dx total" names a view of the result "dx". In the view "any", the last axis holds alternatives.
# "y&dx" is two results, stacked.
VIEWS: dict[str, Callable[[Any], Any]] = {
    "": lambda x: x,
    "any": lambda x: x,
    "total": lambda x: x.sum(axis=(-2, -1)),
    "quantiles": lambda x: np.quantile(x, QUANTILES),
    "deviation": np.std,
    "changed": lambda x: np.mean(x[0] != x[1]),
    "zeros": lambda x: np.mean(x == 0),
    "masks": lambda x: np.mean((x[0] == 0) != (x[1] == 0)),
}


class Expectation(NamedTuple):
    value: Any
    allowed: Any


def excess(found: Any, value: Any, allowed: Any) -> Any:
    """Each element's error as a multiple of its tolerance: above 1 is wrong.

    A tolerance that is infinite, or NaN after an overflow, accepts anything. Otherwise NaN or
    infinity is right only where one is expected: that very one, if the tolerance is zero.
    """
    with np.errstate(all="ignore"):
        same = (found == value) | (np.isnan(found) & np.isnan(value))
        alike = ~np.isfinite(value) & ~np.isfinite(found) & (allowed > 0)
        shares = np.abs(found - value) / allowed
    right = same | alike | ~np.isfinite(allowed)
    return np.where(right, 0.0, np.where(np.isnan(shares), np.inf, shares))


def result_of(name: str, found: Mapping[str, Any]) -> Any:
    """None if it is missing."""
    parts: list[Any] = [found.get(part) for part in name.split("&")]
    if any(x is None or np.shape(x) != np.shape(parts[0]) for x in parts):
        return None
    return np.stack(parts) if parts[1:] else parts[0]


def viewed(key: str, expectation: Expectation, result: Any) -> tuple[Any, Any, Any]:
    """What `key` takes of a result, and the value and tolerance that this is held to."""
    view, (value, allowed) = key.partition(" ")[2], np.broadcast_arrays(*expectation)
    with np.errstate(all="ignore"):
        found = np.asarray(VIEWS[view](np.asarray(result, np.float64)))
    if view == "any":
        fits = found.shape == value.shape[:-1]
        shares = excess(found[..., None], value, allowed) if fits else value
        best = shares.argmin(-1, keepdims=True)
        value, allowed = (np.take_along_axis(x, best, -1)[..., 0] for x in (value, allowed))
    return found, value, allowed


def describe(key: str, found: Any, value: Any, allowed: Any) -> str:
    """What is wrong with it, if anything."""
    if found.shape != value.shape:
        return f"{key} has the shape {found.shape}, but should have {value.shape}"
    shares = excess(found, value, allowed)
    if not (bad := shares > 1).any():
        return ""
    at = np.unravel_index(np.argmax(shares), bad.shape)
    place = f"[{', '.join(map(str, at))}]" if at else ""
    margin = f" within {allowed[at]:.1e}" if np.isfinite(value[at]) * allowed[at] else ""
    count = f" ({bad.sum()} of {bad.size} elements are wrong)" if bad.size > 1 else ""
    return f"{key}{place} is {found[at]:.10g}, but should be {value[at]:.10g}{margin}{count}"


def compare(expected: Mapping[str, Expectation], found: Mapping[str, Any]) -> dict[str, str]:
    """Say of each wrong result what is wrong with it."""
    wrong: dict[str, str] = {}
    for key, expectation in expected.items():
        name = key.partition(" ")[0]
        if (result := result_of(name, found)) is None:
            wrong[name] = f"{name} is missing"
        elif text := describe(key, *viewed(key, expectation, result)):
            wrong.setdefault(name, text)
    return wrong
