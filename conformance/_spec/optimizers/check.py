"""An update as an operator call, so that it is judged and explained like any other."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from conformance._core.arrays import Array
from conformance._core.contract import Part
from conformance._spec.call import Call, TensorCheck
from conformance._spec.causes.fit import Hypothesis
from conformance._spec.optimizers import bounds as update_bounds
from conformance._spec.optimizers.causes import optimizer_hypotheses
from conformance._spec.optimizers.equations import SGD
from conformance._spec.optimizers.update import Clipping, Optimizer, state_parts
from conformance._spec.precision import Precision


@dataclass(frozen=True)
class Update:
    """The reference's update as a function, with the new weight and state as its rows."""

    optimizer: Optimizer
    count: int = 0
    """The steps taken before this one."""
    clipping: Clipping | None = None
    """What the gradient has been through before `apply` gets it."""
    schedule: tuple[float, ...] = ()
    """Every step's rate, for diagnosis. This step's is the optimizer's."""

    @property
    def kept(self) -> tuple[Part, ...]:
        """SGD without momentum need not keep a velocity."""
        stateless = isinstance(self.optimizer, SGD) and not self.optimizer.momentum
        return () if stateless else state_parts(self.optimizer)

    def apply(self, *arguments: Array) -> Any:
        """From the weight, the gradient, and SGD's velocity or Adam's mean and square."""
        rows = self.optimizer.step(self.count, *(np.asarray(x, np.float64) for x in arguments))
        return np.array(rows[: 1 + len(self.kept)])

    def causes(self, check: TensorCheck, call: Call) -> Iterator[Hypothesis]:
        return optimizer_hypotheses(check)


def update_check(
    name: str, update: Update | Optimizer, precision: Precision, *arrays: Array, doubt: float = 0.0
) -> TensorCheck:
    """`arrays` are the weight, the unclipped gradient and the state; then the target's results."""
    if not isinstance(update, Update):
        update = Update(update)
    optimizer, names = update.optimizer, ("weight", "gradient", *state_parts(update.optimizer))
    before, after = list(arrays[: len(names)]), arrays[len(names) :]
    if update.clipping:
        before[1] = update.clipping(before[1].astype(np.float64))
    call = Call(update, "apply", dict(zip(names, before, strict=True)))
    expected = call()
    if isinstance(optimizer, SGD):
        allowed = update_bounds.of_sgd(precision, optimizer, update.count, doubt, *before)
    else:
        allowed = update_bounds.of_adam(precision, optimizer, update.count, doubt, before, expected)
    what = ", ".join(("new value", *update.kept))
    return TensorCheck(
        "update",
        name,
        " and ".join(what.rsplit(", ", 1)),
        np.array(after),
        expected,
        np.array(allowed[: len(after)]),
        call,
        {"unclipped": arrays[1]},
    )
