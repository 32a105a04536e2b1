"""A gradient hook on a compiled graph's output sees only what comes from outside that graph.

If the graph also uses that output itself, eager mode would give the hook the total.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch

from conformance import Auditor
from conformance_torch._audit import internals
from conformance_torch._audit.gradients import nodes_behind

_CAUSE = (
    "a gradient hook was registered on a tensor after the graph that made it had also used it, so "
    "the hook misses that share of the gradient. In eager mode it gets the total. Register it "
    "before the graph break"
)


def used_within(outputs: Sequence[Any]) -> list[int]:
    """The outputs of an eager run from which another one is computed."""
    edges = {edge for node in nodes_behind(outputs) for edge in node.next_functions}
    return [i for i, x in enumerate(outputs) if x.grad_fn and (x.grad_fn, x.output_nr) in edges]


class LateHooks:
    def __init__(self, auditor: Auditor) -> None:
        self._auditor, self._tensors = auditor, list[tuple[Any, Any]]()

    def add(self, tensors: Sequence[Any]) -> None:
        self._tensors += [(x, self._auditor.site()) for x in tensors]

    def clear(self) -> None:
        self._tensors = []

    @contextmanager
    def checking(self) -> Iterator[None]:
        """Around a backward pass. A hook that only looks at the gradient changes no training."""
        hooked = [(hooks, site) for x, site in self._tensors if (hooks := internals.hooks_of(x))]
        originals = [dict(hooks) for hooks, _ in hooked]
        for hooks, site in hooked:
            hooks.update({key: partial(self._run, hook, site) for key, hook in hooks.items()})
        try:
            yield
        finally:
            for (hooks, _), original in zip(hooked, originals, strict=True):
                hooks.update({key: hook for key, hook in original.items() if key in hooks})

    def _run(self, hook: Callable[[Any], Any], site: Any, gradient: Any) -> Any:
        result = hook(gradient)
        self._auditor.guarded(self._compare)(gradient, result, site)
        return result

    def _compare(self, gradient: Any, result: Any, site: Any) -> None:
        if result is None or result is gradient:
            return
        if gradient is None or not gradient.count_nonzero():
            why = "has an output whose gradient hook gets none of the gradient"
            self._auditor.unjudged("backward", "torch.compile", why, site)
        elif not torch.equal(result, gradient):
            self._auditor.report("backward", "torch.compile", _CAUSE, site)
