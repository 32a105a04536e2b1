"""What both models are given: their first weights, and a value and a gradient at each point."""

from collections.abc import Mapping

import numpy as np

from conformance._core.contract import Array, Arrays
from conformance._port.files.survey import Shape, Survey
from conformance._port.worker.groups import group
from conformance._port.worker.masks import unmasked

_SPREAD = 0.1
_JITTER = 2.0**-10
_GRADIENT_JITTER = 2.0**-4
"""A real gradient often sums to zero, as behind a norm, and would hide a fault in a bias's."""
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
    sizes = {
        name: (_JITTER if name.startswith("value:") else _GRADIENT_JITTER) * _mean(unmasked(x))
        for name, x in tape.items()
    }
    found = _shifted(tape, sizes)
    # Before another norm, a real gradient is also orthogonal to its value, and hides the scale's.
    for name, x in group(tape, "value").items():
        found[f"gradient:{name}"] += np.float32(sizes[f"gradient:{name}"] / 4) * np.sign(x)
    # A loss may take probabilities, and refuse any beyond 1.
    for name in (
        k
        for k, x in tape.items()
        if k.startswith("value:") and 0 <= x.min(initial=1) < x.max(initial=0) <= 1
    ):
        found[name] = np.where(found[name] < 1, found[name], 2 * tape[name] - found[name])
    return found


def stretches(tape: Arrays, survey: Survey) -> dict[str, float]:
    """By point, the factor for its value in the eval, so that it reaches limits such as ReLU6's.

    What a layer without weights gives may be bounded, and the code after it may rely on that.
    """
    found = {}
    for name, x in group(tape, "value").items():
        layer, _, side, _ = name.rsplit("/", 3)
        if (side == "input" or survey.layers.get(layer)) and (size := np.abs(x).max(initial=0)):
            doublings = int(np.log2(_FARTHEST / min(size, _FARTHEST)))
            found[name] = 2.0 ** min(_MOST_DOUBLINGS, doublings)
    return found


def quantiles(tape: Arrays) -> Arrays:
    """Without masks: one drawn at random could cover a whole row."""
    return {name: np.quantile(unmasked(x), _LEVELS).astype(np.float32) for name, x in tape.items()}


def drawn(levels: Arrays, shapes: Mapping[str, Shape]) -> Arrays:
    """A tape that a golden need not store: seeded numbers, distributed as the real ones were.

    Stored goldens rest on each bit of it.
    """
    random, tape = np.random.RandomState(2), {}
    for name in sorted(levels):
        uniform = random.random_sample(shapes[name.partition(":")[2]])
        tape[name] = np.asarray(np.interp(uniform, _LEVELS, levels[name]))
    return _shifted(tape, {name: _JITTER * _mean(x) for name, x in tape.items()})


def _mean(x: Array) -> float:
    return float(np.abs(x).mean(dtype=np.float64))


def _shifted(tape: Arrays, sizes: Mapping[str, float]) -> Arrays:
    random = np.random.RandomState(1)
    return {
        name: np.asarray(x + sizes[name] * random.random_sample(x.shape), np.float32)
        for name, x in tape.items()
    }
