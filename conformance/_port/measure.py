"""What the trusted model gives in float64, and how far rounding can move it."""

from collections.abc import Collection, Iterator
from functools import partial
from typing import Any

import numpy as np

from conformance._core.contract import Array, Arrays
from conformance._core.errors import CannotJudge
from conformance._judge.noise import METHODS, running_bounds
from conformance._port.checks.precision import sketch_errors
from conformance._port.checks.tensors import UNSTEADY, parts
from conformance._port.client import PortClient
from conformance._port.files.golden import TrustedReplay, TrustedTensor, TrustedTraining
from conformance._port.files.survey import Survey
from conformance._port.files.tape import stretches
from conformance._port.worker.groups import group
from conformance._port.worker.masks import find_cutoff

_METHOD = METHODS["float32"]
_MIRRORED_PAIRS = 2
_TRAINING_RUNS = 3
_LOSS_MARGIN = 24
"""Once training is chaotic, a right loss is one more draw; it tops 24 times three others' largest
once in about 17,000 tries."""
_ASYMMETRY = 0.1
_RESIDUE = 2.0**-20


def measure_replay(
    side: PortClient,
    survey: Survey,
    graph: str,
    tape: Arrays,
    condensed: bool,
    uncut: Collection[str],
) -> TrustedReplay:
    """`uncut` are the ports that the tape leaves out because they hold NaN."""
    side.keep(value=group(tape, "value"), gradient=group(tape, "gradient"))
    cut = partial(side.cut, graph, stretches(tape, survey))
    moved = {k: x.astype(np.float32) for k, x in group(cut(), "buffers").items()}
    side.keep(moved=moved)
    results = cut()
    # In the eval, a stretched input may lie outside its layer's domain.
    undefined = [name for name, x in results.items() if np.isnan(x).any()]
    names = [name for name in results if name not in undefined]
    undefined += [f"forward:{name}" for name in sorted(uncut)]
    cutoffs = {name: size for name in names if (size := find_cutoff(results[name]))}

    def viewed(found: Arrays) -> Iterator[tuple[str, Array]]:
        for name in names:
            own = parts(found.pop(name), cutoffs.get(name), condensed)
            yield from ((name + suffix, x) for suffix, x in own.items())

    def moves(noise: float, seed: int) -> Arrays:
        return {k: np.asarray(x - plain[k], np.float32) for k, x in viewed(cut(noise, seed))}

    plain = dict(viewed(results))
    slopes, jumps = dict.fromkeys(plain, 0.0), dict[str, Any].fromkeys(plain, 0.0)
    for seed in range(_MIRRORED_PAIRS):
        ups, downs = (moves(sign * _METHOD.noise, seed) for sign in (1, -1))
        for name in plain:
            slope, jump = split_moves(ups.pop(name), downs.pop(name))
            slopes[name], jumps[name] = max(slopes[name], slope), np.maximum(jumps[name], jump)
    expected = {
        name: TrustedTensor(
            x, slopes[name] / _METHOD.noise + float(np.abs(x).max(initial=0)), jumps[name]
        )
        for name, x in plain.items()
    }
    return TrustedReplay(tape, moved, expected, condensed, cutoffs, undefined)


def split_moves(up: Array, down: Array) -> tuple[float, Any]:
    """Under mirrored noise a result moves both ways alike, unless it is not differentiable."""
    size = np.maximum(np.abs(up), np.abs(down))
    if not np.isfinite(size).all():
        size = np.where(np.isfinite(size), size, np.inf)
        up, down = (np.where(np.isinf(size), 0, x) for x in (up, down))
    smooth = (np.abs(up + down) <= _ASYMMETRY * size) & (size < np.inf)
    slope = float(size.max(where=smooth, initial=0))
    jumps = ~smooth & (size > _ASYMMETRY * slope)
    return slope, np.where(jumps, size, 0) if jumps.any() else 0.0


def measure_training(
    side: PortClient, survey: Survey, paired: set[str], outputs: list[str] | None
) -> TrustedTraining:
    own = {name: x for name, x in survey.tensors.items() if name in paired}
    names = {
        "gradients": [name for name, x in own.items() if x.treatment.startswith("trained")],
        "buffers": [name for name, x in own.items() if x.treatment == "buffer"],
    }
    names |= {} if outputs is None else {"outputs": outputs}
    plain = side.train(names)
    if not all(np.isfinite(x).all() for x in plain.values()):
        raise CannotJudge(
            f"the trusted {side.factory} is not finite in training (losses "
            f"{plain['loss'].ravel().tolist()}). Lower the learning rate."
        )
    runs = [side.train(names, _METHOD.noise, 0)]
    if zero := _cancelled(names["gradients"], plain["gradients"][0], runs[0]["gradients"][0]):
        return measure_training(side, survey, paired - zero, outputs)
    runs += (side.train(names, _METHOD.noise, seed) for seed in range(1, _TRAINING_RUNS))
    errors, bounds = [sketch_errors(run, plain) for run in runs], {}
    for quantity in plain:
        margin = _LOSS_MARGIN if quantity.endswith("loss") else _METHOD.margin
        bounds[quantity] = running_bounds([x[quantity] for x in errors], _METHOD.noise, margin)
    return TrustedTraining(names, plain, bounds)


def _cancelled(names: list[str], plain: Array, perturbed: Array) -> set[str]:
    """The weights whose gradient is only rounding residue, such as a bias before a batch norm.

    Adam would make full steps of it, so they are not trained. Replay judges their gradients.
    """
    lengths, moves = (np.linalg.norm(x, axis=1) for x in (plain, perturbed - plain))
    zero = (UNSTEADY * lengths < moves) & (moves < _RESIDUE * lengths.max(initial=0))
    return {name for name, x in zip(names, zero, strict=True) if x}
