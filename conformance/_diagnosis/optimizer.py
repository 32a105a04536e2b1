"""Known ways to get SGD wrong."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from conformance._diagnosis.fit import Fit, Guess, Hypothesis, number
from conformance._diagnosis.general import ROUNDINGS
from conformance._replay.claim import Claim


def optimizer_hypotheses(claim: Claim) -> Iterator[Hypothesis]:
    assert claim.call is not None
    sgd = claim.call.operator.optimizer
    w, g, v = (np.asarray(x, np.float64) for x in claim.call.arguments.values())

    def step(
        rate: float = sgd.learning_rate,
        momentum: float = sgd.momentum,
        decay: Any = sgd.weight_decay * w,
        gradient: Any = g,
        dampening: float = 0.0,
        nesterov: bool = False,
        shrink: float = 0.0,
    ) -> Any:
        velocity = momentum * v + (1 - dampening) * (gradient + decay)
        direction = gradient + decay + momentum * velocity if nesterov else velocity
        return np.array([w * (1 - shrink) - rate * direction, velocity][: len(claim.found)])

    rate, decay = sgd.learning_rate, sgd.weight_decay
    yield Guess("the parameter is not updated", lambda: np.array([w, v][: len(claim.found)]))
    yield Guess("the parameter is not updated", lambda: step(rate=0))
    yield Guess("weight decay is dropped", lambda: step(decay=0))
    yield Guess("weight decay is applied twice", lambda: step(decay=2 * decay * w))
    yield Guess("weight decay is applied twice", lambda: step(shrink=rate * decay))
    yield Guess("weight decay is decoupled", lambda: step(decay=0, shrink=rate * decay))
    yield Guess("weight decay is L1, not L2", lambda: step(decay=decay * np.sign(w)))
    yield Guess("momentum is Nesterov's", lambda: step(nesterov=True))
    yield Guess("the velocity is reset: momentum is lost", lambda: step(momentum=0))
    yield Guess("the step goes up the gradient", lambda: step(gradient=-g))
    for name, value, predict in (
        ("the learning rate", rate, lambda x: step(rate=x)),
        ("weight decay", decay, lambda x: step(decay=x * w)),
        ("momentum", sgd.momentum, lambda x: step(momentum=x)),
    ):
        yield Fit(f"{name} is {{}}; the recipe says {number(value)}", predict, value)
    yield Fit("momentum has a dampening of {}", lambda x: step(dampening=x), 0.0)
    yield Fit("the optimizer takes the gradient scaled by {}", lambda x: step(gradient=x * g), 1.0)
    yield Fit("the weight also shrinks by a share of {}", lambda x: step(shrink=x), 0.0)
    rows = np.array([[1.0], [0.0]][: len(claim.found)])
    yield Fit("the new weight is scaled by {}", lambda x: step() * (1 + (x - 1) * rows), 1.0)
    for text, rounding in ROUNDINGS:
        rounded = step(gradient=rounding(g))
        yield Guess(f"the optimizer takes the gradient {text}", rounded.copy)
