"""Paddle's seeded initialisers. They run when a layer is made, or in a startup program."""

from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import numpy as np
import paddle
from paddle.nn import initializer

from conformance import Unavailable
from conformance_paddle._ops_calls import (
    Table,
    converted,
    decode,
    new_program,
    optional_kernels,
    select,
)

OPERATORS = ("initialiser",)

_DEFAULTS = {"conv": ("kaiming_normal", "fan_in"), "linear": ("xavier_uniform", "fan_in")}
_INITIALISERS: dict[str, Callable[[Table], Any]] = {
    "uniform": lambda _: initializer.Uniform(-0.25, 0.75),
    "normal": lambda _: initializer.Normal(0.25, 0.5),
    "truncated_normal": lambda _: initializer.TruncatedNormal(0.25, 0.5, -0.75, 1.25),
    "kaiming_normal": lambda mode: initializer.KaimingNormal(**mode),
    "kaiming_uniform": lambda mode: initializer.KaimingUniform(**mode),
    "xavier_normal": lambda _: initializer.XavierNormal(),
    "xavier_uniform": lambda _: initializer.XavierUniform(),
}


def _weight(o: Any) -> Any:
    mode = {"mode": o.fan} if o.fan != "fan_in" else {}
    chosen = None if o.source == "layer" else _INITIALISERS[o.distribution](mode)
    kind, kernel = (paddle.nn.Conv2D, [3]) if o.layer == "conv" else (paddle.nn.Linear, [])
    paddle.set_default_dtype(o.dtype)
    try:
        return kind(o.inputs, o.outputs, *kernel, weight_attr=chosen, bias_attr=False).weight
    finally:
        paddle.set_default_dtype("float32")


def _draw(call: Table, seed: int) -> Any:
    options, device = SimpleNamespace(**call["options"]), select(call)
    paddle.seed(seed)
    if call["mode"] != "program":
        return converted(call, lambda t: {"y": t["x"].clone()})({"x": _weight(options)})[
            "y"
        ].numpy()
    with new_program() as (_, startup):
        name = _weight(options).name
    scope = paddle.static.Scope()
    paddle.static.Executor(device).run(startup, scope=scope)
    return np.array(scope.find_var(name).get_tensor())


def prepare(call: Table) -> Callable[[Table], Table]:
    o = SimpleNamespace(**call["options"])
    if o.source == "layer" and (o.distribution, o.fan) != _DEFAULTS[o.layer]:
        raise Unavailable("layers with other defaults", "source", "distribution", "layer", "fan")

    @optional_kernels(call)
    def run(arrays: Table) -> Table:
        seed, other = arrays["seeds"].tolist()
        weight, eager = decode(_draw(call, seed)), call | {"mode": "dynamic"}
        more = {"other_seed": (call, other), "same_seed": (call, seed), "eager": (eager, seed)}
        stacks = {name: np.array([weight, decode(_draw(*x))]) for name, x in more.items()}
        return {"weight": weight} | stacks

    return run
