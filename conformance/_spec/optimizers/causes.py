"""Known ways to get an update wrong: its optimizer, its clipping and its schedule."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from conformance._core.contract import Array
from conformance._spec.call import TensorCheck
from conformance._spec.causes.explain import ROUNDINGS
from conformance._spec.causes.fit import Fit, Guess, Hypothesis, Kind, number
from conformance._spec.optimizers.equations import SGD, Adam
from conformance._spec.optimizers.update import Float32ScalarAdam, NormClipping


class _Step:
    """The update behind a check, to be run again with something changed."""

    def __init__(self, check: TensorCheck) -> None:
        assert check.call is not None
        self.update = check.call.operator
        arguments = check.call.arguments.values()
        self.weight, self.gradient, *self.state = (np.asarray(x, np.float64) for x in arguments)

    def __call__(self, gradient: Any = None, shrink: float = 0.0, **settings: Any) -> Any:
        """`settings` are the optimizer's. The weight also loses a share `shrink` of itself."""
        gradient = self.gradient if gradient is None else gradient
        optimizer = replace(self.update.optimizer, **settings)
        rows = optimizer.step(self.update.count, self.weight, gradient, *self.state)
        return np.array([rows[0] - shrink * self.weight, *rows[1 : 1 + len(self.update.kept)]])

    def fit(self, text: str, key: str, start: float | None = None) -> Fit:
        value = getattr(self.update.optimizer, key)
        return Fit(
            f"{text} is {{}}; the recipe says {number(value)}",
            # A Python float would raise where a wild value divides by zero.
            lambda x: self(**{key: np.float64(x)}),
            value if start is None else start,
        )


def optimizer_hypotheses(check: TensorCheck) -> Iterator[Hypothesis]:
    step = _Step(check)
    optimizer, w, g = step.update.optimizer, step.weight, step.gradient
    rows = len(check.found)
    yield Guess("the parameter is not updated", lambda: np.array([w, *step.state][:rows]))
    yield from _about_schedule(step)
    yield Guess("the parameter is not updated", lambda: step(learning_rate=0))
    yield from _about_decay(step)
    own = (
        _about_sgd(step, optimizer) if isinstance(optimizer, SGD) else _about_adam(step, optimizer)
    )
    yield from own
    yield Guess("the step goes up the gradient", lambda: step(-g))
    yield from _about_clipping(step, check)
    yield step.fit("the learning rate", "learning_rate")
    yield step.fit("weight decay", "weight_decay")
    yield from _about_settings(step)
    yield Fit("the optimizer takes the gradient scaled by {}", lambda x: step(x * g), 1.0)
    yield Fit("the weight also shrinks by a share of {}", lambda x: step(shrink=x), 0.0)
    first = np.eye(rows, 1)
    yield Fit("the new weight is scaled by {}", lambda x: step() * (1 + (x - 1) * first), 1.0)
    for text, rounding in ROUNDINGS:
        yield Guess(f"the optimizer takes the gradient {text}", partial(step, rounding(g)))


def _about_schedule(step: _Step) -> Iterator[Hypothesis]:
    count, schedule = step.update.count, step.update.schedule
    for other, text in (
        (count - 1, "the previous step's: the schedule is late, or stands still"),
        (count + 1, "the next step's: the schedule is one step early"),
    ):
        if 0 <= other < len(schedule):
            yield Guess(
                f"the learning rate is {text}", partial(step, learning_rate=schedule[other])
            )


def _about_decay(step: _Step) -> Iterator[Hypothesis]:
    optimizer = step.update.optimizer
    decay = optimizer.weight_decay
    shrink = optimizer.learning_rate * decay
    if others := step.update.others_decay:
        text = "weight decay is on the wrong group: the recipe gives norms and biases none"
        yield Guess(text, lambda: step(weight_decay=others))
    yield Guess("weight decay is dropped", lambda: step(weight_decay=0))
    yield Guess("weight decay is applied twice", lambda: step(weight_decay=2 * decay))
    yield Guess("weight decay is applied twice", lambda: step(shrink=shrink))
    if isinstance(optimizer, Adam) and optimizer.decoupled:
        yield Guess("weight decay is coupled: Adam, not AdamW", lambda: step(decoupled=False))
        text = "weight decay is not scaled by the learning rate"
        yield Guess(text, lambda: step(weight_decay=0, shrink=decay))
    else:
        yield Guess("weight decay is decoupled", lambda: step(weight_decay=0, shrink=shrink))
        l1 = step.gradient + decay * np.sign(step.weight)
        yield Guess("weight decay is L1, not L2", lambda: step(l1, weight_decay=0))


def _about_sgd(step: _Step, sgd: SGD) -> Iterator[Hypothesis]:
    kind = "plain, not Nesterov's" if sgd.nesterov else "Nesterov's"
    yield Guess(f"momentum is {kind}", lambda: step(nesterov=not sgd.nesterov))
    yield Guess("the first step is damped too", lambda: step(damped_first_step=True), Kind.VARIANT)
    yield Guess("dampening is dropped", lambda: step(dampening=0))
    yield Guess("the velocity is reset: momentum is lost", lambda: step(momentum=0))


def _about_adam(step: _Step, adam: Adam) -> Iterator[Hypothesis]:
    count, arguments = step.update.count, (step.weight, step.gradient, *step.state)
    _, mean, square = step()
    first, second = (1 - beta ** (count + 1) for beta in (adam.beta1, adam.beta2))

    def dividing(first: float, denominator: Array) -> Callable[[], Any]:
        shrink = adam.learning_rate * adam.weight_decay * adam.decoupled
        weight = step.weight * (1 - shrink) - adam.learning_rate / first * mean / denominator
        return lambda: np.array([weight, mean, square])

    def by(optimizer: Adam, count: int) -> Callable[[], Any]:
        return partial(replace(step.update, optimizer=optimizer, count=count).apply, *arguments)

    root, raw = np.sqrt(square / second), np.sqrt(square)
    yield Guess(
        "Adam's scalars are rounded to float32",
        by(Float32ScalarAdam(**vars(adam)), count),
        Kind.VARIANT,
    )
    yield Guess("there is no bias correction", dividing(1, raw + adam.eps))
    yield Guess("the mean has no bias correction", dividing(1, root + adam.eps))
    yield Guess("the square has no bias correction", dividing(first, raw + adam.eps))
    yield Guess(
        "eps is inside the root", dividing(first, np.sqrt(root**2 + adam.eps)), Kind.VARIANT
    )
    early = (raw + adam.eps) / np.sqrt(second)
    yield Guess("eps is added before the bias correction", dividing(first, early), Kind.VARIANT)
    yield Guess("the bias correction counts one step too many", by(adam, count + 1))
    if count:
        yield Guess("the bias correction stays at the first step's", by(adam, 0))
        yield Guess("the bias correction counts one step too few", by(adam, count - 1))
        reset = (step.weight, step.gradient, 0 * mean, 0 * square)
        for restart in (0, count):
            restarted = replace(step.update, count=restart)
            yield Guess("the averages are reset", partial(restarted.apply, *reset))


def _about_settings(step: _Step) -> Iterator[Hypothesis]:
    optimizer = step.update.optimizer
    if isinstance(optimizer, Adam):
        yield step.fit("beta1", "beta1")
        yield step.fit("beta2", "beta2")
        # The fit crosses only a couple of decades.
        yield from (step.fit("eps", "eps", x) for x in (None, 1e-10, 1e-8, 1e-6, 1e-4, 1e-2))
        return
    yield step.fit("momentum", "momentum")
    if optimizer.dampening:
        yield step.fit("dampening", "dampening")
    else:
        damped = partial(step, damped_first_step=True)
        yield Fit("momentum has a dampening of {}", lambda x: damped(dampening=x), 0.0)


def _about_clipping(step: _Step, check: TensorCheck) -> Iterator[Hypothesis]:
    if (clipping := step.update.clipping) is None:
        return
    raw, limit = check.neighbours["unclipped"].astype(np.float64), clipping.limit
    yield Guess("clipping is dropped", lambda: step(raw))
    optimizer = step.update.optimizer
    if not (isinstance(optimizer, Adam) and optimizer.decoupled):
        decayed = clipping(raw + optimizer.weight_decay * step.weight)
        yield Guess("clipping comes after weight decay", lambda: step(decayed, weight_decay=0))
    if isinstance(clipping, NormClipping):
        exact = replace(clipping, exact=True)
        yield Guess("clipping adds no 1e-6 to the norm", lambda: step(exact(raw)))
        alone = replace(clipping, norm=float(check.neighbours.get("own norm", np.nan)))
        yield Guess("each gradient is clipped by its own norm", lambda: step(alone(raw)))
        yield Guess("clipping is by value", lambda: step(np.clip(raw, -limit, limit)))
        least = float(check.neighbours.get("least norm", clipping.norm))
        yield Fit(
            f"clipping takes the norm as {{}}, not {number(clipping.norm)}: one running sum over "
            "all gradients can lose that much; or the limit is too high",
            lambda x: step(replace(clipping, norm=np.clip(x, least, clipping.norm))(raw)),
            (least + clipping.norm) / 2,
        )
    text = f"the clipping limit is {{}}; the recipe says {number(limit)}"
    yield Fit(text, lambda x: step(replace(clipping, limit=x)(raw)), limit)
