"""Giving a user's Paddle model the random numbers that the model check chooses.

Paddle's functions look their kernels up in `paddle._C_ops` at each call, under whatever name they
were imported.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any
from unittest.mock import patch

import paddle

from conformance_paddle import _internals


@contextmanager
def steered(draws: Any) -> Iterator[None]:
    kernels: dict[str, Any] = {
        "dropout": partial(_dropout, draws),
        "dropout_": lambda x, *rest: paddle.assign(_dropout(draws, x.clone(), *rest), x),
        "bernoulli": lambda x: _tensor(draws.bernoulli(x.shape, x.numpy()), x.dtype),
        "uniform": partial(_uniform, draws),
        "gaussian": partial(_gaussian, draws),
        "uniform_inplace_": partial(_in_place, draws.uniform),
        "gaussian_inplace_": partial(_in_place, draws.normal),
        "rnn": partial(_rnn, draws, _internals.kernels().rnn),
    }
    present = {name: x for name, x in kernels.items() if hasattr(_internals.kernels(), name)}
    with patch.multiple(_internals.kernels(), **present):
        yield


def _tensor(values: Any, dtype: Any, out: Any = None) -> Any:
    tensor = paddle.to_tensor(values).astype(dtype)
    return tensor if out is None else paddle.assign(tensor, out)


def _uniform(
    draws: Any, shape: Any, dtype: Any, low: float, high: float, *_: Any, **to: Any
) -> Any:
    return _tensor(draws.uniform(shape, low, high), dtype, **to)


def _gaussian(draws: Any, shape: Any, mean: float, std: float, *rest: Any, **to: Any) -> Any:
    _seed, dtype, _place = rest
    return _tensor(draws.normal(shape, mean, std), dtype, **to)


def _in_place(draw: Any, x: Any, first: float, second: float, *_: Any) -> Any:
    return _tensor(draw(x.shape, first, second), x.dtype, x)


def _dropout(draws: Any, x: Any, _seed: Any, rate: Any, is_test: bool, mode: str, *_: Any) -> Any:
    keep, upscales = 1 - float(rate), mode == "upscale_in_train"
    if is_test:
        return x.clone() if upscales else x * keep
    kept = x * _tensor(draws.bernoulli(x.shape, keep), x.dtype)
    return kept / keep if upscales and keep else kept


def _rnn(draws: Any, kernel: Any, *arguments: Any) -> Any:
    """One layer at a time, with dropout between them. All matrices come before all biases."""
    x, states, weights, lengths, generator, rate, both_ways, *rest = arguments
    _width, hidden, layers, mode, seed, is_test = rest
    if is_test or not rate:
        return kernel(*arguments)
    ways, last = 2 if both_ways else 1, []
    for layer in range(layers):
        if layer:
            x = _dropout(draws, x, None, rate, False, "upscale_in_train")
        span = slice(2 * ways * layer, 2 * ways * (layer + 1))
        of_layer = weights[span] + weights[2 * ways * layers :][span]
        first = [state[ways * layer : ways * (layer + 1)] for state in states]
        sizes = both_ways, x.shape[-1], hidden, 1
        x, _, state = kernel(x, first, of_layer, lengths, generator, 0.0, *sizes, mode, seed, False)
        last.append(state)
    return x, generator, [paddle.concat(parts) for parts in zip(*last, strict=True)]
