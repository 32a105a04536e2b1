"""A formula that a kernel may compute, and the arithmetic that formulas share.

They use only tensor methods that PyTorch, Paddle and OneFlow have alike. So a formula runs on the
kernel's own device, and the framework differentiates it.
"""

import math
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

Tensor = Any
Shape = tuple[int, ...]


class Formula(NamedTuple):
    name: str
    function: Callable[..., Any]
    """From the float operands, and then the others, to one output or a tuple of them."""
    slip: str = ""
    """If it is a known mistake: what is wrong."""
    meant: Callable[..., Any] | None = None
    """And the function without that mistake."""
    is_scale_free: bool = False
    """No kernel of this kind changes its formula for large inputs, as a clamped activation does."""


@dataclass(frozen=True)
class Signature:
    floats: Sequence[Shape]
    others: Sequence[Shape]
    """Of the operands that are integers or masks."""
    output: Shape
    """The first one's."""
    settings: Mapping[str, Any]
    attention: Callable[..., Tensor] | None = None

    @property
    def keeps_size(self) -> bool:
        return math.prod(self.floats[0]) == math.prod(self.output)

    def number(self, pattern: str, default: float = 0.0) -> float:
        """The first setting with such a name."""
        named = (x for k, x in self.settings.items() if re.search(pattern, k, re.IGNORECASE))
        return next((x for x in named if type(x) in (int, float)), default)

    def is_set(self, pattern: str) -> bool:
        """True if a setting with such a name is True, or one is a text with that pattern."""
        texts = (k if x is True else x for k, x in self.settings.items())
        return any(isinstance(x, str) and re.search(pattern, x, re.IGNORECASE) for x in texts)

    def numbers(self, kind: type) -> list[Any]:
        return list(dict.fromkeys(x for x in self.settings.values() if type(x) is kind))


def places(like: Tensor, count: int) -> Tensor:
    return like.new_ones([count]).cumsum(0) - 1


def ones_where(condition: Tensor, like: Tensor) -> Tensor:
    return condition.to(like.dtype)


def total(x: Tensor, axis: int = -1) -> Tensor:
    return x.sum(axis, keepdim=True)


def mean(x: Tensor) -> Tensor:
    return x.mean(-1, keepdim=True)


def log_total(x: Tensor, zeros: int = 0) -> Tensor:
    """log(sum(exp(x))) of each row, as if it had so many more elements that are zero."""
    top = x.detach().amax(-1, keepdim=True)
    terms = total((x - top).exp())
    return top + (terms + zeros * (-top).exp() if zeros else terms).log()


def log_softmax(x: Tensor) -> Tensor:
    return x - log_total(x)


def softmax(x: Tensor) -> Tensor:
    return log_softmax(x).exp()


def transposed(x: Tensor) -> Tensor:
    return x.transpose(-1, -2)


def linear(x: Tensor, weight: Tensor, bias: Tensor = None) -> Tensor:
    y = x @ transposed(weight)
    return y if bias is None else y + bias


def padding_of(size: int) -> int:
    """What a block whose size is the next power of two has beyond a row."""
    return (1 << (size - 1).bit_length()) - size


def as_rows(x: Tensor) -> Tensor:
    return x.reshape([-1, x.shape[-1]])


def picked(rows: Tensor, labels: Tensor) -> Tensor:
    """From each row, the elements that its labels name. An ignored label names any."""
    return rows.gather(1, labels.reshape([rows.shape[0], -1]).long().clip(0, rows.shape[1] - 1))
