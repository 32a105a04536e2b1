"""What both models are given: their first weights, and a value and a gradient at each port."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING

import numpy as np

from conformance._models.survey import Shape, Survey
from conformance._models.worker.groups import group

if TYPE_CHECKING:
    from conformance._contract import Array

    Arrays = dict[str, Array]

_SPREAD = 0.1
_JITTER = 2.0**-10
_FARTHEST = 24
_MOST_DOUBLINGS = 5
_LEVELS = np.linspace(0, 1, 33)


def first_weights(found: Arrays, survey: Survey) -> Arrays:
    """In float32. Constant parameters are spread out, since zeros and ones would hide faults."""
    random, weights = np.random.RandomState(0), {}
    for name, x in found.items():
        if survey.tensors[name].treatment != "buffer" and x.size > 1 and x.min() == x.max():
            x = x + random.uniform(-_SPREAD, _SPREAD, x.shape) * (abs(x.flat[0]) or 1)
        weights[name] = np.asarray(x, np.float32)
    return weights


def jittered(tape: Arrays) -> Arrays:
    """Without ties and exact zeros, where frameworks may rightly choose different gradients."""
    random, result = np.random.RandomState(1), {}
    for name, x in tape.items():
        size = _JITTER * float(np.abs(x).mean(dtype=np.float64))
        result[name] = np.asarray(x + size * random.random_sample(x.shape), np.float32)
    return result


def stretches(tape: Arrays, survey: Survey) -> dict[str, float]:
    """By port, the factor for its value in the eval, so that far kinks such as ReLU6's are reached.

    What a layer without weights gives may be bounded, and the code after it may rely on that.
    """
    found = {}
    for name, x in group(tape, "value").items():
        layer, _, side, _ = name.rsplit("/", 3)
        if (side == "input" or survey.layers.get(layer)) and (size := np.abs(x).max(initial=0)):
            found[name] = 2.0 ** max(0, min(_MOST_DOUBLINGS, int(np.log2(_FARTHEST / size))))
    return found


def quantiles(tape: Arrays) -> Arrays:
    return {name: np.quantile(x, _LEVELS).astype(np.float32) for name, x in tape.items()}


def drawn(levels: Arrays, shapes: Mapping[str, Shape]) -> Arrays:
    """A tape that a golden need not store: seeded numbers, distributed as the real ones were."""
    random, tape = np.random.RandomState(2), {}
    for name in sorted(levels):
        uniform = random.random_sample(shapes[name.partition(":")[2]])
        tape[name] = np.asarray(np.interp(uniform, _LEVELS, levels[name]))
    return jittered(tape)
