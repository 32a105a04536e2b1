"""Giving a user's OneFlow model the random numbers that the model check chooses."""

import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial, partialmethod
from types import ModuleType
from typing import Any
from unittest.mock import patch

import numpy as np

from conformance_oneflow import _internals
from conformance_oneflow._libraries import flow


@contextmanager
def steered(draws: Any) -> Iterator[None]:
    """A built-in function is replaced under every name by which a module has imported it."""
    kernels, init, random = _internals.kernels(), flow.nn.init, _Random(draws)
    recurrent = kernels.lstm, kernels.gru, kernels.rnn_tanh, kernels.rnn_relu
    replacements = {
        id(kernels.dropout): random.dropout,
        id(kernels.bernoulli): random.bernoulli,
        id(kernels.rand): partial(_new, draws.uniform),
        id(kernels.randn): partial(_new, draws.normal),
        id(kernels.randn_like): lambda x, **_: _like(x, draws.normal(x.shape)),
        id(init.uniform_): random.uniform_,
        id(init.normal_): random.normal_,
        **{id(kernel): partial(random.recurrent, kernel) for kernel in recurrent},
    }
    with ExitStack() as stack:
        for module in [x for x in sys.modules.values() if type(x) is ModuleType] + [kernels]:
            for name in [k for k, x in vars(module).items() if id(x) in replacements]:
                replacement = replacements[id(getattr(module, name))]
                stack.enter_context(patch.object(module, name, replacement))
        for name, inplace in (("bernoulli", False), ("bernoulli_", True)):
            method = partialmethod(lambda x, *a, **k: random.bernoulli(x, *a, **k), inplace=inplace)
            stack.enter_context(patch.object(flow.Tensor, name, method))
        yield


def _like(x: Any, values: Any) -> Any:
    return flow.tensor(np.asarray(values, np.float64), dtype=x.dtype, device=x.device)


def _filled(x: Any, values: Any) -> Any:
    x.copy_(_like(x, values))
    return x


def _new(draw: Any, *size: Any, generator: Any = None, **options: Any) -> Any:
    blank = flow.zeros(*size, **options)
    return _like(blank, draw(blank.shape))


class _Random:
    """OneFlow's random functions, with their arguments' names."""

    def __init__(self, draws: Any) -> None:
        self._draws = draws

    def uniform_(self, tensor: Any, a: float = 0.0, b: float = 1.0) -> Any:
        return _filled(tensor, self._draws.uniform(tensor.shape, a, b))

    def normal_(self, tensor: Any, mean: float = 0.0, std: float = 1.0) -> Any:
        return _filled(tensor, self._draws.normal(tensor.shape, mean, std))

    def bernoulli(
        self, input: Any, p: Any = None, dtype: Any = flow.float32, inplace: bool = False, **_: Any
    ) -> Any:
        mask = self._draws.bernoulli(input.shape, input.numpy() if p is None else p)
        return _filled(input, mask) if inplace else _like(input, mask).to(dtype)

    def dropout(
        self,
        input: Any,
        p: float = 0.5,
        training: bool = True,
        inplace: bool = False,
        generator: Any = None,
        addend: Any = None,
    ) -> Any:
        x = input
        if training and p:
            factors = _like(x, self._draws.bernoulli(x.shape, 1 - p) / (1 - p if p < 1 else 1))
            x = x.mul_(factors) if inplace else x * factors
        return x if addend is None else x + addend

    def recurrent(self, kernel: Any, x: Any, *arguments: Any) -> Any:
        """One layer at a time, with dropout between them. A packed input has its sizes next."""
        packed = not isinstance(arguments[2], bool)
        sizes, rest = (arguments[:1], arguments[1:]) if packed else ((), arguments)
        states, weights, biased, layers, rate, training, *layout = rest
        if not (training and rate):
            return kernel(x, *arguments)
        count, last = len(weights) // layers, []
        for layer in range(layers):
            x = self.dropout(x, rate) if layer else x
            if isinstance(states, flow.Tensor):
                first = states.chunk(layers)[layer]
            else:
                first = [state.chunk(layers)[layer] for state in states]
            of_layer = weights[count * layer : count * (layer + 1)]
            x, *state = kernel(x, *sizes, first, of_layer, biased, 1, 0.0, training, *layout)
            last.append(state)
        return x, *(flow.cat(parts) for parts in zip(*last, strict=True))
