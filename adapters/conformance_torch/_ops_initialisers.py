"""PyTorch's seeded initialisers."""

from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch.nn import init

from conformance import Unavailable
from conformance_torch._ops_calls import Table, compiled, optional_kernels, to_array

OPERATORS = ("initialiser",)

_FILLS: dict[str, Callable[[Any, Any], Any]] = {
    "uniform": lambda o, w: init.uniform_(w, -0.25, 0.75),
    "normal": lambda o, w: init.normal_(w, 0.25, 0.5),
    "truncated_normal": lambda o, w: init.trunc_normal_(w, 0.25, 0.5, -0.75, 1.25),
    "kaiming_normal": lambda o, w: init.kaiming_normal_(w, mode=o.fan, nonlinearity="relu"),
    "kaiming_uniform": lambda o, w: init.kaiming_uniform_(w, mode=o.fan, nonlinearity="relu"),
    "xavier_normal": lambda o, w: init.xavier_normal_(w),
    "xavier_uniform": lambda o, w: init.xavier_uniform_(w),
}


def prepare(call: Table) -> Callable[[Table], Table]:
    o = SimpleNamespace(**call["options"])
    if o.source == "layer" and o.distribution != "fan_in_uniform":
        raise Unavailable("layers with other defaults", "source", "distribution")
    # It draws again until all is in range, which no graph can do.
    if o.distribution == "truncated_normal" and call["mode"] != "dynamic":
        raise Unavailable("a compiled truncated normal", "distribution")
    kind, kernel = (torch.nn.Conv2d, [3]) if o.layer == "conv" else (torch.nn.Linear, [])
    layer = kind(o.inputs, o.outputs, *kernel, dtype=getattr(torch, o.dtype), device=call["device"])

    def fill() -> None:
        if o.source == "layer":
            layer.reset_parameters()
        else:
            _FILLS[o.distribution](o, layer.weight)

    in_mode = compiled(call, fill)

    def draw(function: Callable[[], None], seed: int) -> Any:
        torch.manual_seed(seed)
        with optional_kernels(call), torch.no_grad():
            function()
        return to_array(layer.weight)

    def run(arrays: Table) -> Table:
        seed, other = arrays["seeds"].tolist()
        weight = draw(in_mode, seed)
        more = {"other_seed": (in_mode, other), "same_seed": (in_mode, seed), "eager": (fill, seed)}
        return {"weight": weight} | {k: np.array([weight, draw(*x)]) for k, x in more.items()}

    return run
