"""An untapped eval and step from the stable state, with each result held to the reference's."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from conformance._core.arrays import best_factor, in_dtype
from conformance._core.contract import Array, Setup, Trainer
from conformance._judge.judge import Judge
from conformance._spec.call import TensorCheck
from conformance._spec.causes.explain import find_cause
from conformance._spec.conventions import BIASED_RUNNING_VARIANCE
from conformance._spec.models import model_of
from conformance._spec.models.network import Network, winograd_layers
from conformance._spec.precision import PRECISIONS, precision_of
from conformance._training.worker.graph.causes import Causes
from conformance._training.worker.graph.expected import EVAL_LOGITS, StableStep, shared_expected
from conformance._training.worker.monitored import breaches
from conformance._training.worker.replay.update import UpdateReplay

_NOISE_FACTOR = 8
"""A bound is so many times the error of the reference's own low-precision step."""
_FLOOR, _SHORT_FLOOR = 5e-5, 0.03
"""And at least this share of its tensor, for kernels that round in ways that NumPy does not."""
_WINOGRAD_FROM = 1.35
"""Times the errors of the reference's step with direct convolutions.

Simulated direct runs have 0.7 to 1. Winograd runs that need the wider bounds have 1.8 or more.
"""


def check_graph(
    trainer: Trainer,
    setup: Setup,
    count: int | None,
    sizes: tuple[int, int],
    seed: int,
    states: str,
    progress: Callable[[str], None],
) -> dict[str, Any]:
    """It overwrites the weights, so it comes last. The optimizer goes on after `count` steps.

    Without `count` the update is left out: replay has judged the real one, which has no taps.
    `sizes` are those of a training and an eval batch that have run, so nothing is compiled again.
    `states` is the folder of the stable states.
    """
    model, winograd = model_of(setup), list[str]()
    judge = Judge(precision_of(setup).name, model.layer_of)
    if not (omitted := model.graph_problem(setup, sizes[0])):
        progress("working out the stable state")
        expected = shared_expected(setup, sizes[0], seed, Path(states))
        progress("a step from the stable state")
        winograd = _enter_checks(judge, trainer, setup, count, sizes[1], expected)
        trainer.evidence()
    return judge.report() | {"omitted": omitted, "winograd": winograd}


def _enter_checks(
    judge: Judge,
    trainer: Trainer,
    setup: Setup,
    count: int | None,
    eval_size: int,
    expected: StableStep,
) -> list[str]:
    """Return the layers that were allowed the errors of Winograd's algorithm."""
    network, batch = Network.of(setup, training=False), in_dtype(expected.batch, setup.dtype)
    model = network.model
    rows = np.arange(eval_size) % len(batch[0])
    held_out = model.batch(*(x[rows] for x in batch))
    update = None if count is None else UpdateReplay(trainer, setup, count)
    earlier = len(breaches(trainer))
    trainer.load(expected.values, {})
    evaluation = trainer.evaluate(held_out)
    logits = np.array(evaluation.logits)
    loss = trainer.train_step(batch)

    check = partial(_check, bool(setup.precision))
    found = {name: trainer.read(name) for name in model.buffers}
    found |= {name: trainer.read(name, "gradient") for name in reversed(model.parameters)}
    winograd = winograd_layers(setup) if _shows_winograd(expected, found) else []
    results, noise = expected.results, expected.winograd_noise if winograd else expected.noise
    checks = {}
    for name, x in found.items():
        phase, what = (
            ("buffers", "new value") if name in model.buffers else ("backward", "gradient")
        )
        checks[name] = own = check(phase, name, what, x, results[name], noise[name])
        if name in expected.biased:
            biased = check(phase, name, what, x, expected.biased[name], noise[name])
            if biased.excess() <= 1 < own.excess():
                checks[name] = replace(own, right_under=(BIASED_RUNNING_VARIANCE,))
            elif biased.excess() < own.excess() <= 1:
                # Over many values the two agree within the bound, and that gap is no rounding.
                checks[name] = biased
    judge.explain = Causes(setup, expected, found, checks)
    true = network.loss_of(results[model.output].astype(np.float64), batch)
    # The running statistics come first: they show where a forward pass went wrong.
    judge.enter(0, (checks[name] for name in model.buffers))
    judge.enter(0, [_loss_check("forward", loss, true, noise[model.output])])
    judge.enter(0, (checks[name] for name in reversed(model.parameters)))
    judge.explain = find_cause
    judge.enter(0, update.checks(expected.values) if update else ())
    judge.findings += [replace(x, step=0) for x in breaches(trainer)[earlier:]]
    theirs, spread = results[EVAL_LOGITS][rows], noise[EVAL_LOGITS]
    judge.enter(0, [check("eval", "logits", "output", logits, theirs, spread)])
    true = network.loss_of(theirs.astype(np.float64), held_out)
    judge.enter(0, [_loss_check("eval", evaluation.loss, true, spread)])
    return winograd


def _shows_winograd(expected: StableStep, found: Mapping[str, Array]) -> bool:
    """Whether most running means are further off than direct convolutions leave them.

    No fault of the backward pass can bring that about, and none in a few of the statistics.
    """
    means = [name for name in expected.winograd_noise if name.endswith("running_mean")]
    if not means or any(found[name].shape != expected.results[name].shape for name in means):
        return False
    ratios = []
    for name in means:
        # Operands that are cut off scale the batch's share of the mean, which is no noise.
        parts = np.stack([expected.results[name], expected.values[name]], axis=1).astype(np.float64)
        error = found[name] - parts[:, 0]
        if not np.isfinite(error).all():
            return False
        error -= parts @ np.linalg.lstsq(parts, error, rcond=None)[0]
        ratios.append(np.sqrt(np.square(error).mean()) / expected.noise[name][1])
    return bool(np.median(ratios) > _WINOGRAD_FROM)


def _loss_check(phase: str, found: float, loss: float, noise: Array) -> TensorCheck:
    """A loss moves by about as much as one logit."""
    allowed = max(_FLOOR * float(loss), _NOISE_FACTOR * float(noise[1]))
    return TensorCheck(phase, "loss", "value", np.asarray(found), np.asarray(loss), allowed)


def _check(
    short: bool, phase: str, where: str, what: str, found: Array, expected: Array, noise: Array
) -> TensorCheck:
    """In float32, about each element. In a short format those are too noisy, so about the whole."""
    allowed = max(_FLOOR * float(np.abs(expected).max()), _NOISE_FACTOR * float(noise[0]))
    whole = TensorCheck(phase, where, what, found, expected, allowed + PRECISIONS["float32"].tiny)
    if not short or found.shape != expected.shape or not np.isfinite(found).all():
        return whole
    energies = np.square(expected, dtype=np.float64).reshape(len(expected), -1).sum(axis=1)
    if not (energy := energies.sum()):
        return whole
    spread = float(noise[1] / np.sqrt(energy / expected.size))
    distance = float(np.linalg.norm(found - expected.astype(np.float64)) / np.sqrt(energy))
    if distance > (allowed := max(_SHORT_FLOOR, _NOISE_FACTOR * spread)):
        return TensorCheck(phase, where, what, np.array(1 + distance), np.array(1.0), allowed)
    # The channels' errors cancel in the scale, the more so the more channels have a share in it.
    left = max(0.6, 6 * float(np.linalg.norm(energies) / energy))
    allowed = max(_SHORT_FLOOR, left * spread)
    return TensorCheck(
        phase, where, what, np.array(best_factor(found, expected)), np.array(1.0), allowed
    )
