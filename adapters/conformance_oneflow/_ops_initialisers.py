"""OneFlow's seeded initialisers. They always run eagerly, and a graph takes what they made."""

from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import numpy as np

from conformance import Unavailable
from conformance_oneflow._libraries import flow
from conformance_oneflow._ops_calls import Graph, State, Table, nn, optional_kernels, to_array

OPERATORS = ("initialiser",)

_FILLS: dict[str, Callable[[Any, Any], Any]] = {
    "uniform": lambda o, w: nn.init.uniform_(w, -0.25, 0.75),
    "normal": lambda o, w: nn.init.normal_(w, 0.25, 0.5),
    "truncated_normal": lambda o, w: nn.init.trunc_normal_(w, 0.25, 0.5, -0.75, 1.25),
    "kaiming_normal": lambda o, w: nn.init.kaiming_normal_(w, mode=o.fan, nonlinearity="relu"),
    "kaiming_uniform": lambda o, w: nn.init.kaiming_uniform_(w, mode=o.fan, nonlinearity="relu"),
    "xavier_normal": lambda o, w: nn.init.xavier_normal_(w),
    "xavier_uniform": lambda o, w: nn.init.xavier_uniform_(w),
}


def prepare(call: Table) -> Callable[[Table], Table]:
    o = SimpleNamespace(**call["options"])
    if o.source == "layer" and o.distribution != "fan_in_uniform":
        raise Unavailable("layers with other defaults", "source", "distribution")
    kind, kernel = (nn.Conv2d, [3]) if o.layer == "conv" else (nn.Linear, [])
    layer = kind(o.inputs, o.outputs, *kernel, bias=False).to(call["device"])
    state = State({"weight": layer.weight.detach().to(getattr(flow, o.dtype))}, ["weight"])
    layer.weight = state.tensors["weight"]
    graph = Graph(state, lambda tensors: {"y": tensors["weight"] + 0}, None)

    def draw(static: bool, seed: int) -> Any:
        flow.manual_seed(seed)
        if o.source == "layer":
            layer.reset_parameters()
        else:
            _FILLS[o.distribution](o, layer.weight)
        return to_array(graph({})["y"] if static else layer.weight)

    @optional_kernels(call)
    def run(arrays: Table) -> Table:
        (seed, other), static = arrays["seeds"].tolist(), call["mode"] != "dynamic"
        weight = draw(static, seed)
        more = {"other_seed": (static, other), "same_seed": (static, seed), "eager": (False, seed)}
        return {"weight": weight} | {k: np.array([weight, draw(*x)]) for k, x in more.items()}

    return run
