"""Elementwise formulas: activations, with a bias or as gates, and sums and products."""

import math
from collections.abc import Callable, Iterator
from functools import partial

from conformance._audit.worker.kernels.formula import Formula, Signature, Tensor, linear, ones_where

Activation = Callable[[Tensor], Tensor]


def relu(x: Tensor) -> Tensor:
    return x * ones_where(x > 0, x)


def silu(x: Tensor) -> Tensor:
    return x * x.sigmoid()


def softplus(x: Tensor) -> Tensor:
    side = 2 * ones_where(x > 0, x) - 1
    return relu(x) + (-side * x).exp().log1p()


def gelu_by_tanh(x: Tensor) -> Tensor:
    return x / 2 * (1 + (math.sqrt(2 / math.pi) * (x + 0.044715 * x * x * x)).tanh())


ACTIVATIONS: dict[str, Activation] = {
    "silu": silu,
    "gelu": lambda x: x / 2 * (1 + (x / math.sqrt(2)).erf()),
    "gelu by tanh": gelu_by_tanh,
    "gelu by a sigmoid": lambda x: x * (1.702 * x).sigmoid(),
    "relu": relu,
    "squared relu": lambda x: x * relu(x),
    "tanh": lambda x: x.tanh(),
    "sigmoid": lambda x: x.sigmoid(),
    "softplus": softplus,
    "mish": lambda x: x * softplus(x).tanh(),
    "elu": lambda x: relu(x) + (x - relu(x)).expm1(),
    "exp": lambda x: x.exp(),
    "a square": lambda x: x * x,
    "a cube": lambda x: x * x * x,
}


def _leaky(slope: float, x: Tensor) -> Tensor:
    return relu(x) + slope * (x - relu(x))


def _gated_halves(act: Activation, is_first: bool, x: Tensor) -> Tensor:
    first, second = x[..., : x.shape[-1] // 2], x[..., x.shape[-1] // 2 :]
    return act(first) * second if is_first else first * act(second)


def _with(name: str, act: Activation, s: Signature) -> Iterator[Formula]:
    inner, outer = s.number("gate_mul", 1), s.number("down_mul", 1)
    if len(s.floats) == 1 and s.keeps_size:
        yield Formula(name, act)
    elif len(s.floats) == 1 and math.prod(s.floats[0]) == 2 * math.prod(s.output):
        for is_first in (True, False):
            yield Formula(f"a gate by {name}", partial(_gated_halves, act, is_first))
    elif len(s.floats) == 2 and s.keeps_size and s.floats[0][-len(s.floats[1]) :] == s.floats[1]:
        yield Formula(f"a gate by {name}", lambda gate, x: act(inner * gate) * x * outer)
        yield Formula(f"a gate by {name}", lambda x, gate: act(gate) * x)
        yield Formula(f"{name} of a sum", lambda x, bias: act(x + bias))
    elif len(s.floats) == 4 and len(s.floats[1]) == 2 and s.floats[1] == s.floats[2]:
        yield Formula(
            f"a feed-forward block with a gate by {name}",
            lambda x, gate, up, down: (
                outer * linear(act(inner * linear(x, gate)) * linear(x, up), down)
            ),
        )


def activations(s: Signature) -> Iterator[Formula]:
    if s.others:
        return
    for name, act in ACTIVATIONS.items():
        yield from _with(name, act, s)
    for slope in s.numbers(float) or [0.01]:
        yield from _with("leaky relu", partial(_leaky, slope), s)
    if len(s.floats) == 2 and s.floats[0][-len(s.floats[1]) :] == s.floats[1] and s.keeps_size:
        yield Formula("a sum", lambda x, other: x + other)
        yield Formula("a product", lambda x, other: x * other)
    if len(s.floats) > 2 and math.prod(s.floats[1]) == 1 and s.keeps_size:
        yield Formula("dynamic tanh", lambda x, a, weight, bias=0: (a * x).tanh() * weight + bias)
