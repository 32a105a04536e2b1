"""Measuring how far the model as it really trains lies from its plain, eager run."""

from collections.abc import Mapping

import numpy as np

from conformance._core.contract import Array, Arrays
from conformance._core.user_model import UserModel
from conformance._port.worker.groups import group, named
from conformance._port.worker.masks import find_cutoff, split
from conformance._port.worker.runner import Runner

ZERO_BELOW = 2.0**-14
"""Of its layer's largest gradient. A bias before a norm has none, so all of it is rounding."""


def with_raised_norm_biases(model: UserModel, weights: Arrays) -> Arrays:
    """Each norm's bias is raised by its scale.

    Fewer values then lie near a ReLU's zero, and depth hardly amplifies rounding.
    """
    norms = (name for name, x in model.modules.items() if "norm" in type(x).__name__.lower())
    return weights | {
        f"{name}.bias": weights[f"{name}.bias"] + np.abs(weights[f"{name}.weight"])
        for name in norms
        if {f"{name}.bias", f"{name}.weight"} <= weights.keys()
    }


def whole_step(runner: Runner, batch: Arrays, eager: bool) -> Arrays:
    """An eval and a training pass, named ``<phase>:<point or tensor>``."""
    model = runner.model
    evaluated = runner.whole(batch, False, eager).values
    loss, outputs, gradients = runner.whole(batch, True, eager)
    buffers = [name for name, x in model.treatments().items() if x == "buffer"]
    # A recomputed norm rightly moves its statistics twice.
    buffers = [] if getattr(model, "recomputes", False) else buffers
    return named(
        forward=outputs | {"loss": np.asarray(loss)},
        buffers={name: model.read(name).copy() for name in buffers},
        backward=gradients,
        eval=evaluated,
    )


def distances(found: Mapping[str, Array], expected: Mapping[str, Array]) -> Arrays:
    """Each tensor's relative error. One that a side lacks is zero there.

    NaN in `found` is infinitely far. NaN in `expected` leaves the error unknown, which is NaN.
    """
    largest: dict[str, float] = {}
    for name, x in group(expected, "backward").items():
        layer = f"backward:{name.rpartition('.')[0]}"
        largest[layer] = max(largest.get(layer, 0.0), _size(x))
    errors = {}
    for name in {**expected, **found}:
        right = expected[name] if name in expected else np.zeros_like(found[name])
        own, cutoff = found[name] if name in found else np.zeros_like(right), find_cutoff(right)
        phase, _, tensor = name.partition(":")
        beside = largest.get(f"{phase}:{tensor.rpartition('.')[0]}", 0.0)
        parts = zip(split(own, cutoff).values(), split(right, cutoff).values(), strict=True)
        errors[name] = np.asarray(np.max([_distance(*pair, beside) for pair in parts]))
    return errors


def _distance(found: Array, expected: Array, beside: float) -> float:
    if np.isnan(expected).any():
        return np.nan
    if found.size != expected.size:
        return np.inf
    gap, size = _size(found.reshape(expected.shape) - expected), _size(expected)
    size = beside if size < ZERO_BELOW * beside else size
    return 0.0 if not gap else gap / size if size and np.isfinite(gap) else np.inf


def _size(x: Array) -> float:
    return float(np.sqrt(np.square(x, dtype=np.float64).sum() / max(x.size, 1)))
