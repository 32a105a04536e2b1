"""The random numbers of a graph that inductor compiled, for its eager twin to use."""

from collections.abc import Callable
from functools import cache
from typing import Any

import torch

from conformance_torch._audit import internals
from conformance_torch._audit.operators import OperatorCall

_KNOWN = ("bernoulli_", "native_dropout", "rand", "rand_like", "randn", "randn_like")
_INTEGERS = torch.iinfo(torch.int64)


@cache
def _generator(distribution: str) -> Callable[..., Any]:
    inductor_prims = internals.inductor_primitives()

    def draw(like: Any, seed: Any) -> Any:
        return inductor_prims.random(
            [like.shape[0]], inductor_prims.lookup_seed(seed, 0), distribution
        )

    draw.__code__ = draw.__code__.replace(co_name=f"draw_{distribution}")
    return torch.compile(draw, fullgraph=True, dynamic=True)  # type: ignore[no-any-return]


def seeds(count: int, device: Any) -> Any:
    """A graph takes one for each of its draws from the usual generator, all at its start."""
    return torch.randint(_INTEGERS.min, _INTEGERS.max, [count], device=device)


class InductorDraws:
    def __init__(self, shapes: list[tuple[str, int]], device: Any, saved: list[Any]) -> None:
        """`shapes` has each draw's operator and size, from a run on eager mode's own numbers."""
        self.in_dropout = True
        self._values, self._masks = [], [x for x in saved if x.dtype == torch.bool]
        for (name, size), seed in zip(shapes, seeds(len(shapes), device), strict=True):
            if name not in _KNOWN:
                raise NotImplementedError(f"inductor's numbers for {name} are not known")
            like = torch.empty(max(size, 2), device=device)
            with torch.no_grad(), torch.autocast(like.device.type, enabled=False):
                draw = _generator("randn" if name.startswith("randn") else "rand")
                self._values.append(draw(like, seed.reshape(1).clone())[:size])

    def __call__(self, call: OperatorCall, *args: Any, **kwargs: Any) -> Any:
        result = call.function(*args, **kwargs)
        out = result[1] if call.name == "native_dropout" else result
        rate: Any = call.template.get("p")
        # They are laid out in the order of the tensor's memory.
        order = sorted(range(out.ndim), key=lambda axis: -out.stride(axis))
        values = self._values.pop(0).reshape([out.shape[axis] for axis in order])
        values = values.permute([order.index(axis) for axis in range(out.ndim)])
        if call.name == "native_dropout":
            kept = self._kept(values, rate, args[0].dtype)
            return args[0] * kept / (1 - rate), kept
        if call.name == "bernoulli_":
            values = self._kept(values, 1 - rate, out.dtype) if self.in_dropout else values < rate
        return out.copy_(values)

    def _kept(self, values: Any, rate: float, dtype: Any) -> Any:
        """In 16 bits a kernel may round the rate, the number or neither. A saved mask tells."""
        rounded = float(torch.tensor(rate, dtype=dtype))
        ways = values > rounded, values > rate, values.to(dtype) > rounded
        return next((x for x in ways if any(x.equal(own) for own in self._masks)), ways[0])
