"""What one call of a collective operator sends to each rank, and where it puts what it gets."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from conformance_torch._audit import internals
from conformance_torch._audit.alone import Table, flat
from conformance_torch._audit.operators import signature_of

_KINDS = ("reducescatter", "allgather", "allreduce", "alltoall", "broadcast")
_REDUCTIONS = ("sum", "avg", "max", "min")


class Span(NamedTuple):
    """Of a tensor's elements, in their order."""

    tensor: Any
    start: int
    stop: int


Spans = list[Span | None]


def _whole(tensor: Any) -> Span:
    return Span(tensor, 0, tensor.numel())


def _parts(given: Any, count: int, rows: Sequence[int] = ()) -> Spans:
    """One for each rank: of a list of tensors, or of one tensor's rows."""
    if not torch.is_tensor(given):
        return [_whole(x) for x in given]
    sizes = [x * math.prod(given.shape[1:]) for x in rows] or [given.numel() // count] * count
    return [Span(given, *x) for x in pairwise(accumulate(sizes, initial=0))]


@dataclass
class Route:
    """It is made before the call. A coalesced call has several entries in each of its lists."""

    name: str
    arguments: Table

    def __post_init__(self) -> None:
        given = self.arguments
        self.group = internals.process_group(given.get("process_group", given.get("group_name")))
        self.ranks, self.me = dist.get_process_group_ranks(self.group), self.group.rank()
        self.kind = next((x for x in _KINDS if x in self.name.replace("_", "")), "")
        self.reduction = _reduction(given["reduce_op"]) if "reduce_op" in given else ""
        self._root = given.get("root_rank", given.get("src"))
        if self.reduction is None or not all(map(_is_usual, flat(list(given.values())))):
            self.kind = ""

    @classmethod
    def of(cls, function: Any, args: Sequence[Any], kwargs: Table) -> "Route | None":
        """None for an operator that has no group, such as a wait."""
        arguments = dict(zip(signature_of(function)[0], args, strict=False)) | kwargs
        has_group = "process_group" in arguments or "group_name" in arguments
        return cls(function.overloadpacket.__name__, arguments) if has_group else None

    @property
    def peers(self) -> list[int]:
        """Of a send or a receive."""
        given = self.arguments
        if "send" not in self.name and "recv" not in self.name and "peer_list" not in given:
            return []
        others = given.get("peer_list") or [given[x] for x in ("src", "dst") if x in given]
        return [self.ranks[i] for i in others]

    def _tensors(self, *starts: str) -> Any:
        named = self.arguments.items()
        return next((x for k, x in named if k.startswith(starts) and flat(x)), None)

    def _entries(self, given: Any) -> list[Any]:
        return [given] if torch.is_tensor(given) or self.kind == "alltoall" else list(given)

    def sent(self) -> list[Spans]:
        count, sources = len(self.ranks), self._entries(self._tensors("input", "tensors"))
        if self.kind in ("reducescatter", "alltoall"):
            return [_parts(x, count, self.arguments.get("input_split_sizes", ())) for x in sources]
        is_silent = self.kind == "broadcast" and self.me != self._root
        return [[None if is_silent else _whole(x)] * count for x in sources]

    def received(self, result: Any) -> list[Spans]:
        """From each rank, or else their reduction."""
        given, count = self._tensors("out"), len(self.ranks)
        if given is None:
            given = self._tensors("input", "tensors") if self.name.endswith("_") else result
        targets = self._entries(given)
        if self.reduction:
            return [[_whole(x)] for x in targets]
        if self.kind == "broadcast":
            return [[_whole(x) if i == self._root else None for i in range(count)] for x in targets]
        return [_parts(x, count, self.arguments.get("output_split_sizes", ())) for x in targets]


def _reduction(given: Any) -> str | None:
    """None if it is not a known one."""
    if isinstance(given, str):
        return given if given in _REDUCTIONS else None
    return next(
        (x for x in _REDUCTIONS if given.op() == int(getattr(dist.ReduceOp, x.upper()))), None
    )


def _is_usual(tensor: Any) -> bool:
    return tensor.layout == torch.strided and not tensor.is_complex() and tensor.dtype != torch.bool
