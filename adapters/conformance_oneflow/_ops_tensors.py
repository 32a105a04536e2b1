"""Indexing and reductions in OneFlow."""

from collections.abc import Callable
from typing import Any

from conformance_oneflow._libraries import flow

REDUCTIONS: dict[str, Callable[[Any, Any], Any]] = {
    "sum": lambda o, x: flow.sum(x, o.axes, o.keep),
    "mean": lambda o, x: flow.mean(x, o.axes, o.keep),
    "max": lambda o, x: flow.amax(x, o.axes, o.keep),
    "var": lambda o, x: flow.var(x, o.axes, o.unbiased, o.keep),
    "std": lambda o, x: flow.std(x, o.axes, o.unbiased, o.keep),
    "logsumexp": lambda o, x: flow.logsumexp(x, o.axes, o.keep),
    "norm": lambda o, x: flow.linalg.vector_norm(x, 2, o.axes, o.keep),
}


def index(form: str, x: Any, indices: Any) -> Any:
    i, j = indices[0], indices[1]
    if form == "select":
        return flow.index_select(x, 1, i)
    return x[i] if form == "rows" else x[i, j] if form == "pairs" else x[i, :, j]
