"""Formulas that normalise rows: by their size, or to shares."""

import math
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from conformance._audit.worker.kernels.formula import (
    Formula,
    Signature,
    Tensor,
    log_softmax,
    log_total,
    mean,
    ones_where,
    padding_of,
    softmax,
    total,
)

_USUAL_EPS = (1e-5, 1e-6, 0.0, 2.0**-23, 1e-3, 1e-4, 1e-7, 1e-8, 1e-12)
_Unit = Callable[[Tensor], Tensor]


def unit(x: Tensor, eps: float, centred: bool = False, slip: str = "") -> Tensor:
    """Each row over the root of its mean square, or of its variance."""
    size, extra = x.shape[-1], padding_of(x.shape[-1])
    count = size + extra if slip == "divisor" else size
    middle = total(x) / count if centred else 0 * x[..., :1]
    squares = total((x - middle) * (x - middle))
    if slip == "padding":
        squares = squares + extra * middle * middle
    return (x - middle) / (squares / count + eps).sqrt()


def _units(s: Signature, centred: bool) -> Iterator[tuple[_Unit, str, _Unit]]:
    """Each with its slip, and with what is then meant."""
    given = [x for x in s.numbers(float) if 0 < x < 0.1]
    for eps in given or _USUAL_EPS:
        right = partial(unit, eps=eps, centred=centred)
        yield right, "", right
        yield partial(right, slip="divisor"), "it divides by its block's size, not the row's", right
        if centred:
            yield partial(right, slip="padding"), "its variance counts the block's padding", right
    if eps := s.number("eps"):
        right = partial(unit, eps=eps, centred=centred)
        for other in _USUAL_EPS:
            yield (
                partial(right, eps=other),
                f"its eps is {other:g}, and it was given {eps:g}",
                right,
            )


def _affine(norm: _Unit, offset: int, x: Tensor, weight: Tensor = None, bias: Tensor = 0) -> Tensor:
    return norm(x) if weight is None else norm(x) * (offset + weight) + bias


def _of_a_sum(norm: _Unit, offset: int, x: Tensor, residual: Tensor, *affine: Tensor) -> Any:
    return _affine(norm, offset, x + residual, *affine), x + residual


def _modulated(norm: _Unit, offset: int, x: Tensor, weight: Tensor, *by: Tensor) -> Tensor:
    """Consecutive rows share a scale and a shift."""
    scale, *shifts = (own.reshape([-1, 1, x.shape[-1]]) for own in by)
    rows = _affine(norm, offset, x, weight).reshape([scale.shape[0], -1, x.shape[-1]])
    return rows * (1 + scale) + sum(shifts)


def _by_groups(groups: int, norm: _Unit, _: int, x: Tensor, *affine: Tensor) -> Tensor:
    y = norm(x.reshape([x.shape[0], groups, -1])).reshape([*x.shape[:2], -1])
    return _affine(lambda y: y, 0, y, *(own.reshape([-1, 1]) for own in affine))


def _polynomial(norm: _Unit, _: int, x: Tensor, weights: Tensor, bias: Tensor) -> Tensor:
    return weights[0] * norm(x * x * x) + weights[1] * norm(x * x) + weights[2] * norm(x) + bias


def _forms(s: Signature, centred: bool) -> Iterator[tuple[str, Callable[..., Any]]]:
    x, *rest = s.floats
    name = "layer_norm" if centred else "rms_norm"
    if all(own == x[-1:] for own in rest):
        yield name, _affine
    if rest[:1] == [x] and all(own == x[-1:] for own in rest[1:]):
        yield f"{name} of a sum", _of_a_sum
    if len(rest) > 1 and rest[0] == x[-1:] and all(own[-1:] == x[-1:] for own in rest):
        yield f"modulated {name}", _modulated
    if centred and all(own == x[1:2] for own in rest):
        for groups in s.numbers(int):
            yield "group_norm", partial(_by_groups, groups)
    if not centred and rest[:1] == [(3,)]:
        yield "a polynomial norm", _polynomial


def norms(s: Signature) -> Iterator[Formula]:
    if s.others or not s.keeps_size:
        return
    for centred in (False, True):
        for name, form in _forms(s, centred):
            for norm, slip, meant in _units(s, centred):
                for offset in range(min(len(s.floats), 2)):
                    functions = partial(form, norm, offset), partial(form, meant, offset)
                    yield Formula(name, functions[0], slip, functions[1], is_scale_free=True)


def sparsemax(x: Tensor) -> Tensor:
    """The nearest point whose elements are shares. Each round drops those below the threshold."""
    kept = ones_where(x > -math.inf, x)
    while True:
        threshold = (total(x * kept) - 1) / total(kept)
        if float((fewer := kept * ones_where(x > threshold, x)).sum()) == float(kept.sum()):
            return (x - threshold) * kept
        kept = fewer


def _along(function: _Unit, axis: int, scale: float, x: Tensor) -> Tensor:
    return function(scale * x.transpose(axis, -1)).transpose(axis, -1)


def _padded(x: Tensor) -> Tensor:
    return x - log_total(x, padding_of(x.shape[-1]))


def shares(s: Signature) -> Iterator[Formula]:
    if s.others or len(s.floats) != 1 or not s.keeps_size:
        return
    axis, scale = int(s.number("dim|axis", -1)), s.number("scale", 1)
    for function in (softmax, log_softmax, sparsemax):
        yield Formula(function.__name__, partial(_along, function, axis, scale), is_scale_free=True)
    slip = "its block's padding counts as zeros"
    yield Formula("softmax", lambda x: _padded(x).exp(), slip, softmax)
    yield Formula("log_softmax", _padded, slip, log_softmax)
    yield Formula("a row over its length", lambda x: x / (x.shape[-1] * mean(x * x)).sqrt())
