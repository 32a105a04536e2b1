"""Indexing and reductions in Paddle."""

from collections.abc import Callable
from typing import Any

import paddle

REDUCTIONS: dict[str, Callable[[Any, Any], Any]] = {
    "sum": lambda o, x: paddle.sum(x, o.axes, keepdim=o.keep),
    "mean": lambda o, x: paddle.mean(x, o.axes, o.keep),
    "max": lambda o, x: paddle.amax(x, o.axes, o.keep),
    "var": lambda o, x: paddle.var(x, o.axes, o.unbiased, o.keep),
    "std": lambda o, x: paddle.std(x, o.axes, o.unbiased, o.keep),
    "logsumexp": lambda o, x: paddle.logsumexp(x, o.axes, o.keep),
    "norm": lambda o, x: paddle.linalg.vector_norm(x, 2.0, o.axes, o.keep),
}


def index(form: str, x: Any, indices: Any) -> Any:
    i, j = indices[0], indices[1]
    if form == "select":
        return paddle.index_select(x, i, 1)
    return x[i] if form == "rows" else x[i, j] if form == "pairs" else x[i, :, j]
