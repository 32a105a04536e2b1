"""A function of float64 tensors, as the audit runs it: on the host, or beside the script's own."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from conformance_torch._audit import internals
from conformance_torch._audit.alone import Table, array
from conformance_torch._audit.resident import held, on_device
from conformance_torch._audit.tensors import (
    Noise,
    exact,
    in_form,
    layout_of,
    nearby,
    plain_form,
    raised,
    unseen,
)


@dataclass(frozen=True)
class Runner:
    function: Callable[[list[Any], Noise, bool], Sequence[Any]]
    """It takes the tensors, the noise, and whether the run is for a backward."""
    layouts: Sequence[Table]

    def on_host(self, *args: Any, narrow: bool = False, **noise: Any) -> list[Any]:
        """`Observed.run`."""
        with nearby(False, narrow):
            return self._run(exact, array, *args, **noise)

    def nearby(self, *args: Any, narrow: bool = False, **noise: Any) -> list[Any]:
        """`Observed.run_nearby`."""
        with nearby(True, narrow):
            return self._run(_placed, plain_form, *args, **noise)

    def on_device(self, *args: Any, **noise: Any) -> list[Any]:
        """`Observed.run`, but only the results that are read cross to the host."""
        with nearby():
            return self._run(lambda *x: _placed(on_device(*x), x[1]), held, *args, **noise)

    def _run(
        self,
        take: Callable[[Any, Table], Any],
        give: Callable[[Any], Any],
        inputs: Any,
        gradients: Any = None,
        wanted: Sequence[int] = (),
        noise: float = 0.0,
        seed: int = 0,
    ) -> list[Any]:
        with (
            unseen(saving=True),
            torch.set_grad_enabled(gradients is not None),
            internals.without_autocast(),
        ):
            tensors = [raised(take(*pair)) for pair in zip(inputs, self.layouts, strict=True)]
            leaves = [tensors[i].requires_grad_() for i in wanted]
            outputs = self.function(tensors, Noise(noise, seed), gradients is not None)
            if gradients is None:
                return [give(x) for x in outputs]
            pairs = [
                (y, raised(take(dy, layout_of(y))))
                for y, dy in zip(outputs, gradients, strict=False)
                if dy is not None and y.requires_grad
            ]
            if not pairs:
                return [None] * len(leaves)
            ends, given = zip(*pairs, strict=True)
            found = torch.autograd.grad(ends, leaves, given, allow_unused=True)
            return [None if x is None else give(x) for x in found]


def _placed(plain: Any, layout: Table) -> Any:
    """A call on a GPU may take a scalar from the CPU."""
    return in_form(plain.detach().to(layout["device"]), layout)
