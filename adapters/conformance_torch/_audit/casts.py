"""Autocast keeps its 16-bit copy of a weight for as long as its block lasts."""

from collections.abc import Iterator, Sequence
from typing import Any

from conformance_torch._audit import internals
from conformance_torch._audit.tensors import is_dense, is_plain, unseen

_KEY = "conformance weight"


def outdated(nodes: Sequence[Any]) -> Iterator[Any]:
    """The weights that have changed since a cast of theirs was first in a backward pass."""
    for node in (x for x in nodes if x.name() == internals.CAST):
        weight = getattr(node.next_functions[0][0], "variable", None)
        if weight is not None and is_plain(weight) and is_dense(weight):
            with unseen():
                total = float(weight.detach().sum().real)
            if abs(node.metadata.setdefault(_KEY, total) - total) > 0:
                yield weight
