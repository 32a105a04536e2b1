"""Indexing and reductions in PyTorch."""

from collections.abc import Callable
from typing import Any

import torch

REDUCTIONS: dict[str, Callable[[Any, Any], Any]] = {
    "sum": lambda o, x: x.sum(o.axes, o.keep),
    "mean": lambda o, x: x.mean(o.axes, o.keep),
    "max": lambda o, x: x.amax(o.axes, o.keep),
    "var": lambda o, x: x.var(o.axes, o.unbiased, o.keep),
    "std": lambda o, x: x.std(o.axes, o.unbiased, o.keep),
    "logsumexp": lambda o, x: x.logsumexp(o.axes, o.keep),
    "norm": lambda o, x: torch.linalg.vector_norm(x, 2, o.axes, o.keep),
}


def index(form: str, x: Any, indices: Any) -> Any:
    i, j = indices[0], indices[1]
    if form == "select":
        return x.index_select(1, i)
    return x[i] if form == "rows" else x[i, j] if form == "pairs" else x[i, :, j]
