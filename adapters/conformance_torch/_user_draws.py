"""Giving a user's PyTorch model the random numbers that the model check chooses.

Below autograd, every dropout is one of a few operators, also inside attention and recurrent layers.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils._python_dispatch import TorchDispatchMode

_aten = torch.ops.aten
_BLANKS = {
    _aten.rand: torch.empty,
    _aten.randn: torch.empty,
    _aten.rand_like: torch.empty_like,
    _aten.randn_like: torch.empty_like,
}


@contextmanager
def steered(draws: Any) -> Iterator[None]:
    """Fused attention and cuDNN's recurrent layers would draw inside their kernels."""
    with sdpa_kernel(SDPBackend.MATH), torch.backends.cudnn.flags(enabled=False), _Steered(draws):
        yield


class _Steered(TorchDispatchMode):
    def __init__(self, draws: Any) -> None:
        super().__init__()
        self._draws = draws

    def __torch_dispatch__(
        self, operator: Any, _types: Any, arguments: Any = (), named: Any = None
    ) -> Any:
        named, family, draws = named or {}, getattr(operator, "overloadpacket", None), self._draws
        if family in _BLANKS:
            options = {k: x for k, x in named.items() if k != "generator"}
            blank = _BLANKS[family](*arguments, **options)
            draw = draws.uniform if family in (_aten.rand, _aten.rand_like) else draws.normal
            return _filled(blank, draw(blank.shape))
        if family in (_aten.uniform_, _aten.normal_):
            x, *given = arguments
            draw = draws.uniform if family is _aten.uniform_ else draws.normal
            return _filled(x, draw(x.shape, *given))
        if family is _aten.bernoulli_:
            x, chance = arguments[0], arguments[1] if len(arguments) > 1 else 0.5
            return _filled(x, draws.bernoulli(x.shape, _plain(chance)))
        if family is _aten.bernoulli:
            x, chance = arguments[0], arguments[-1]
            blank = named["out"] if "out" in named else torch.empty_like(x)
            return _filled(blank, draws.bernoulli(x.shape, _plain(chance)))
        if family is _aten.native_dropout and arguments[2] is not False and arguments[1] < 1:
            x, keep = arguments[0], 1 - arguments[1]
            mask = _filled(torch.empty_like(x, dtype=torch.bool), draws.bernoulli(x.shape, keep))
            return x * mask / keep, mask
        return operator(*arguments, **named)


def _filled(tensor: Any, values: Any) -> Any:
    return tensor.copy_(torch.as_tensor(values))


def _plain(chance: Any) -> Any:
    return chance.detach().double().cpu().numpy() if isinstance(chance, torch.Tensor) else chance
