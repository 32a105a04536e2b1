"""An update as an operator call, with how far rounding can move each element of it."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from conformance._core.arrays import wide_blocks
from conformance._core.contract import Array, Part
from conformance._spec.call import Call, TensorCheck
from conformance._spec.causes.fit import Hypothesis
from conformance._spec.optimizers.causes import optimizer_hypotheses
from conformance._spec.optimizers.equations import SGD, Adam
from conformance._spec.optimizers.update import Clipping, Optimizer, state_parts
from conformance._spec.precision import PRECISIONS, Precision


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
    others_decay: float = 0.0
    """For diagnosis, if this parameter is one of those that get none."""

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
    name: str, update: Update, precision: Precision, *arrays: Array, doubt: float = 0.0
) -> TensorCheck:
    """`arrays` are the weight, the unclipped gradient and the state; then the target's results."""
    names = ("weight", "gradient", *state_parts(update.optimizer))
    before, after = list(arrays[: len(names)]), arrays[len(names) :]
    if update.clipping:
        before[1] = update.clipping(before[1].astype(np.float64))
    call = Call(update, "apply", dict(zip(names, before, strict=True)))
    expected = call()
    # SGD's tolerance has no square that could underflow, so it needs no float64.
    least = np.float32 if isinstance(update.optimizer, SGD) else np.float64
    sizes = [x.astype(np.promote_types(x.dtype, least), copy=False) for x in before]
    allowed = of_update(precision, update, doubt, sizes, expected)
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


def of_update(
    precision: Precision, update: Update, doubt: float, before: list[Any], after: Any
) -> list[Any]:
    """The tolerances of the new weight and state. The arrays are NumPy's or a device's."""
    if isinstance(update.optimizer, SGD):
        return of_sgd(precision, update.optimizer, update.count, doubt, *before)
    return of_adam(precision, update.optimizer, update.count, doubt, before, after)


def of_norm(
    precision: Precision, squares: dict[str, float], gradient: Callable[[str], Array]
) -> float:
    """The relative error of the gradients' joint norm, if each one's squares are summed apart."""
    error = sum(
        precision.of_sum(gradient(name).size) * total + droppable(precision, gradient(name), total)
        for name, total in squares.items()
    )
    return error / 2 / (sum(squares.values()) or 1) + precision.of_sum(len(squares))


def droppable(precision: Precision, gradient: Array, total: float) -> float:
    """A running sum that reaches `total` may drop each square that is below its last digit."""
    squares = (block * block for block in wide_blocks(gradient))
    return sum(float((x * (x < precision.unit * total)).sum()) for x in squares)


def of_sgd(
    precision: Precision, sgd: SGD, count: int, doubt: float, w: Array, g: Array, v: Array
) -> list[Any]:
    """For the new weight and velocity. `doubt` is the relative error of the gradient."""
    size = abs(w)
    fresh = (precision.few + doubt) * abs(g) + precision.few * sgd.weight_decay * size
    if count and sgd.dampening:
        fresh *= 1 - sgd.dampening
    velocity = fresh + precision.few * sgd.momentum * abs(v) + precision.tiny
    direction = fresh + sgd.momentum * velocity if sgd.nesterov else velocity
    return [
        3 * precision.unit * size + 2 * sgd.learning_rate * direction + precision.tiny,
        velocity,
    ]


def of_adam(
    precision: Precision, adam: Adam, count: int, doubt: float, before: list[Array], after: Array
) -> list[Any]:
    """For the new weight, mean and square, whose exact values are the rows of `after`."""
    w, g, old_mean = map(abs, before[:3])
    _, new_mean, new_square = after
    coupled = 0.0 if adam.decoupled else adam.weight_decay
    # Where the decay cancels the gradient, their rounding is all that is left, and Adam divides
    # by it.
    fresh = (precision.few + doubt) * g + precision.few * coupled * w
    taken = abs(before[1] + coupled * before[0]) if coupled else g
    mean = precision.few * adam.beta1 * old_mean + (1 - adam.beta1) * fresh + precision.tiny
    square = (
        precision.few * new_square + (1 - adam.beta2) * fresh * (2 * taken + fresh) + precision.tiny
    )

    (first, of_first), (second, of_second) = (
        _bias_correction(precision, beta, count) for beta in (adam.beta1, adam.beta2)
    )
    root = (new_square / second) ** 0.5
    of_root = square / (second * new_square.clip(square)) ** 0.5 + of_second / 2 * root
    direction = abs(new_mean) / (root + adam.eps)
    step = (mean + direction * of_root) / ((root - of_root).clip(0) + adam.eps)
    step += (precision.few + of_first) * direction
    shrink = adam.learning_rate * (adam.weight_decay - coupled)
    # Decoupled decay rounds the weight twice, in the target and in a float64 reference alike.
    own = (6 if adam.decoupled else 3) * precision.unit + precision.few * shrink
    weight = own * w + adam.learning_rate / first * step
    return [weight + precision.tiny, mean, square]


def _bias_correction(precision: Precision, beta: float, count: int) -> tuple[float, float]:
    """1 - beta^t and its relative error. The power may be a running product, and is close to 1."""
    power = beta ** (count + 1)
    unit = min(precision.unit, PRECISIONS["float32"].unit)
    return 1 - power, (count + 2) * unit * power / (1 - power)
