"""What the trusted model gives in float64, and how far rounding can move it."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np

from conformance._errors import CannotJudge
from conformance._goldens.measure import METHODS, running_bounds
from conformance._models.side import Side
from conformance._models.survey import Survey
from conformance._models.tape import stretches
from conformance._models.worker.groups import group
from conformance._models.worker.training import condense

if TYPE_CHECKING:
    from conformance._contract import Array

    Arrays = dict[str, Array]

_METHOD = METHODS["float32"]
_MIRRORED_PAIRS = 2
_TRAINING_RUNS = 3
_LOSS_MARGIN = 24
"""Once training is chaotic, a right loss is one more draw; it tops 24 times three others' largest
once in about 17,000 tries."""
_ASYMMETRY = 0.1
_FLOOR = 0.01


@dataclass(frozen=True)
class Expected:
    value: Array
    scale: float
    """How far it moves for each unit of relative noise, plus its own size."""
    jumps: Any
    """How far each element leaps if rounding crosses a kink, such as a ReLU's."""


@dataclass(frozen=True)
class Replay:
    tape: Arrays
    """The groups `value` and `gradient`, by port."""
    moved: Arrays
    """The buffers after a step, on which the eval runs."""
    expected: dict[str, Expected]
    """By ``<phase>:<port or tensor>``."""
    condensed: bool
    """The values are sketches."""

    @property
    def ports(self) -> list[str]:
        return list(group(self.tape, "value"))


@dataclass(frozen=True)
class Training:
    names: dict[str, list[str]]
    """The tensors behind "gradients" and "buffers"."""
    trajectory: Arrays
    bounds: dict[str, list[float]]


def measure_replay(side: Side, survey: Survey, graph: str, tape: Arrays, condensed: bool) -> Replay:
    view: Callable[[Array], Any] = condense if condensed else np.asarray
    side.keep(value=group(tape, "value"), gradient=group(tape, "gradient"))
    cut = partial(side.cut, graph, stretches(tape, survey))
    moved = {k: x.astype(np.float32) for k, x in group(cut(), "buffers").items()}
    side.keep(moved=moved)
    plain = {name: view(x) for name, x in cut().items()}
    for name in [name for name, x in plain.items() if not np.isfinite(x).all()]:
        if not name.startswith("eval:"):
            raise CannotJudge(f"the trusted {side.factory} is not finite at {name}. Mend it.")
        # The stretched input lies outside the layer's domain.
        del plain[name]

    def moves(noise: float, seed: int) -> Arrays:
        found = cut(noise, seed)
        return {k: np.asarray(view(found.pop(k)) - x, np.float32) for k, x in plain.items()}

    slopes, jumps = dict.fromkeys(plain, 0.0), dict[str, Any].fromkeys(plain, 0.0)
    for seed in range(_MIRRORED_PAIRS):
        ups, downs = (moves(sign * _METHOD.noise, seed) for sign in (1, -1))
        for name in plain:
            slope, jump = split_moves(ups.pop(name), downs.pop(name))
            slopes[name], jumps[name] = max(slopes[name], slope), np.maximum(jumps[name], jump)
    expected = {
        name: Expected(
            x, slopes[name] / _METHOD.noise + float(np.abs(x).max(initial=0)), jumps[name]
        )
        for name, x in plain.items()
    }
    return Replay(tape, moved, expected, condensed)


def split_moves(up: Array, down: Array) -> tuple[float, Any]:
    """Under mirrored noise a smooth result moves both ways alike. Any other has met a kink."""
    size = np.maximum(np.abs(up), np.abs(down))
    smooth = np.abs(up + down) <= _ASYMMETRY * size
    slope = float(size.max(where=smooth, initial=0))
    leaps = ~smooth & (size > _ASYMMETRY * slope)
    return slope, size * leaps if leaps.any() else 0.0


def measure_training(side: Side, survey: Survey, paired: set[str]) -> Training:
    own = {name: x for name, x in survey.tensors.items() if name in paired}
    names = {
        "gradients": [name for name, x in own.items() if x.treatment.startswith("trained")],
        "buffers": [name for name, x in own.items() if x.treatment == "buffer"],
    }
    plain = side.train(names)
    if not all(np.isfinite(x).all() for x in plain.values()):
        raise CannotJudge(
            f"the trusted {side.factory} is not finite in training (losses "
            f"{plain['loss'].ravel().tolist()}). Lower --lr."
        )
    runs = (side.train(names, _METHOD.noise, seed) for seed in range(_TRAINING_RUNS))
    errors, bounds = [relative_errors(run, plain) for run in runs], {}
    for quantity in plain:
        margin = _LOSS_MARGIN if quantity.endswith("loss") else _METHOD.margin
        bounds[quantity] = running_bounds([x[quantity] for x in errors], _METHOD.noise, margin)
    return Training(names, plain, bounds)


def relative_errors(found: Arrays, expected: Arrays) -> Arrays:
    """[step, tensor]. A tensor may be exactly zero, so none counts as tiny beside the others."""
    errors = {}
    for quantity, right in expected.items():
        lengths = np.linalg.norm(right, axis=2)
        floor = _FLOOR * lengths.sum(axis=1, keepdims=True) / max(lengths.shape[1], 1)
        floor += _FLOOR if quantity.endswith("loss") else np.finfo(np.float32).tiny
        with np.errstate(all="ignore"):
            error = np.linalg.norm(found[quantity] - right, axis=2) / (lengths + floor)
        errors[quantity] = np.where(np.isnan(error), np.inf, error)
    return errors
