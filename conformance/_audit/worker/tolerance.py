"""How far rounding can move a call's results.

Most results lie within a few roundings of float64's, and cost no more than that comparison. Any
other is held to the operator table's bound, or to the spread of runs with rounding simulated.
"""

import math
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any

import numpy as np

from conformance._audit.worker.problem import Problem, is_float
from conformance._core.axes import MIXED
from conformance._core.contract import Array
from conformance._spec.call import Call
from conformance._spec.operator import Operator
from conformance._spec.precision import PRECISIONS

_MASK = 1e4
"""Larger values may be a mask's, which say nothing of the others' size."""
_RUNS, _SIGMAS = (2, 6, 16), 4
SATURATING = re.compile("tanh|sigmoid|elu|expm1")


def unit_of(dtype: str) -> float:
    """A TF32 kernel may cut digits off, where others round."""
    precision = PRECISIONS[dtype]
    return precision.short * (2 if dtype == "tf32" else 1) or precision.unit


def typical(x: Array) -> float:
    size = np.abs(x[np.isfinite(x)])
    if size.max(initial=0) < _MASK:
        return float(np.sqrt(np.mean(np.square(size)))) if size.size else 0.0
    return 3 * float(np.quantile(size[size > 0], 0.25))


def _floor(dtype: str) -> float:
    return PRECISIONS[dtype].tiny + 4 * PRECISIONS[dtype].least


def quick(expected: Array, dtype: str) -> Any:
    share = unit_of(dtype) * (2 if dtype in MIXED else 64)
    return share * (np.abs(expected) + typical(expected)) + _floor(dtype)


def tabled(problem: Problem, target: int, call: Call) -> Any:
    """For the arithmetic of a kernel's accumulator, which is float32 in the shorter formats too."""
    dtype, operator = problem.observed.dtype, call.operator
    precision = PRECISIONS["float32" if dtype in MIXED else dtype]
    bound = getattr(Operator, f"{call.method}_bound")(operator, precision, *call.arguments.values())
    bound = bound if call.index is None else bound[call.index]
    weight: Any = call.arguments.get("weight")
    if hasattr(operator, "may_use_winograd") and call.index in (None, 0, 1):
        result = "y" if call.index is None else ("dx", "dweight")[call.index]
        if operator.may_use_winograd(problem.observed.device, np.shape(weight)):
            bound = bound + operator.winograd_bound(PRECISIONS[dtype], result, call.arguments)
    return bound + _floor(dtype)


def terms(problem: Problem, result: Array) -> int:
    """The most that one element of the result may be the sum of."""
    tensors = [x for x in (*problem.inputs, *(problem.gradients or ())) if x is not None]
    lengths = [n for x in tensors for n in (*x.shape, x.size // max(result.size, 1))]
    return max(lengths, default=1)


def measured(problem: Problem, expected: Mapping[int, Array]) -> Iterator[dict[int, Any]]:
    """Tolerances from more and more runs. They come in pairs, with the noise reversed, so that
    a value beside a non-differentiable point crosses it in one of them."""
    observed, unit = problem.observed, unit_of(problem.observed.dtype)
    roundings = 1.0 if observed.dtype in MIXED else 8.0
    if observed.kind == "operator" and observed.dtype not in MIXED:
        roundings = 4 + math.sqrt(max(terms(problem, x) for x in expected.values())) / 2
    base = problem.evaluate(problem.inputs, problem.gradients)
    spread = {i: np.zeros(x.shape) for i, x in base.items()}
    for run in range(1, _RUNS[-1] + 1):
        seed, noise = (run + 1) // 2, roundings * (-1) ** run
        random = np.random.default_rng(seed)
        # A graph's inputs may be masks, which its own arithmetic blows up.
        inputs = _moved(problem.inputs, noise * unit * (observed.kind != "graph"), random)
        gradients = problem.gradients and _moved(problem.gradients, noise * unit, random)
        with suppress(Exception):  # The noise may leave the operator's domain.
            for i, x in problem.evaluate(inputs, gradients, noise=noise, seed=seed).items():
                change = np.abs(x - base[i])
                spread[i] = np.maximum(spread[i], np.where(np.isfinite(change), change, 0))
        if run in _RUNS:
            own = _SIGMAS * roundings * unit / (2 if observed.dtype in MIXED else 1)
            yield {
                i: _SIGMAS * _pooled(spread[i]) + own * _size(problem, x) + quick(x, observed.dtype)
                for i, x in expected.items()
            }


def _size(problem: Problem, result: Array) -> Any:
    """A gradient such as dy (1 - y^2) is only as exact as its terms, however small it is."""
    dy = problem.gradients[0] if problem.gradients else None
    if dy is not None and dy.shape == result.shape and SATURATING.search(problem.observed.operator):
        return np.abs(result) + np.abs(dy)
    return np.abs(result)


def _moved(arrays: Any, share: float, random: np.random.Generator) -> list[Any]:
    return [
        np.asarray(x * (1 + share * random.uniform(-1, 1, x.shape))) if share and is_float(x) else x
        for x in arrays
    ]


def _pooled(spread: Array) -> Any:
    """A few runs may all miss one element, but not its whole row or column."""
    axes = {0, spread.ndim - 1} if spread.ndim else set()
    capped = np.minimum(spread, _MASK * typical(spread))
    rows = (np.sqrt(np.square(capped).mean(axis, keepdims=True)) for axis in axes)
    return sum(rows, spread) if spread.size else spread
