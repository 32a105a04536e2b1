"""Replay of updates that are right, and of updates with a fault planted in them."""

import dataclasses

import numpy as np
import pytest

from conformance import Batch
from conformance._io.inputs import make_inputs, make_setup
from conformance._judge.judge import Judge
from conformance._spec.causes.explain import find_cause
from conformance._spec.optimizers.check import Update, update_check
from conformance._spec.optimizers.equations import SGD, Adam
from conformance._spec.optimizers.update import NormClipping, ValueClipping
from conformance._spec.precision import PRECISIONS
from conformance._spec.reference.trainer import build
from conformance._training.worker.replay.update import UpdateReplay
from operator_cases import draw
from optimizer_cases import HEAD, MLP_HEAD, SETTINGS, make_recipe

BOUNDS = PRECISIONS["float32"]
W, G, M = (np.float32(draw(500, seed=seed) / 30) for seed in range(3))
G *= np.logspace(-6, 0, 500, dtype=np.float32)
M, S = M * abs(G), G**2 / 300
RATES = (2**-5, 2**-6, 2**-7, 2**-8)
BETAS = (float(np.float32(0.9)), float(np.float32(0.999)))
ADAM = Update(Adam(RATES[2], *BETAS, 1e-8, 2**-6), 2, schedule=RATES)
ADAMW = Update(dataclasses.replace(ADAM.optimizer, decoupled=True), 2)
NESTEROV = Update(SGD(0.125, 0.5, 0.25, nesterov=True), 2)
DAMPED = Update(SGD(0.125, 0.5, 0.25, dampening=0.25), 2)
BY_NORM = dataclasses.replace(NESTEROV, clipping=NormClipping(1.0, 4.0))
BY_VALUE = dataclasses.replace(ADAM, clipping=ValueClipping(2**-7))


def stepped(update, gradient=None, count=None, **settings):
    """The update in float32 arithmetic, with something changed."""
    state = (M,) if isinstance(update.optimizer, SGD) else (M, S)
    if gradient is None:
        gradient = update.clipping(G) if update.clipping else G
    optimizer = dataclasses.replace(update.optimizer, **settings)
    after = optimizer.step(update.count if count is None else count, W, gradient, *state)
    return update_check("w", update, BOUNDS, W, G, *state, *after)


def adamw_dividing_by(denominator):
    _, mean, square = stepped(ADAMW).found
    first, second = (1 - beta**3 for beta in BETAS)
    weight = W * (1 - 2**-13) - RATES[2] / first * mean / denominator(square, second)
    return update_check("w", ADAMW, BOUNDS, W, G, M, S, weight, mean, square)


@pytest.mark.parametrize("update", [ADAM, ADAMW, NESTEROV, DAMPED, BY_NORM, BY_VALUE])
def test_a_right_update_is_inside_its_bounds(update):
    assert stepped(update).excess() <= 1


def test_adams_bounds_hold_where_decay_cancels_the_gradient():
    update, zero = Update(Adam(0.125, *BETAS, 1e-12, float(np.float32(0.01)))), 0 * W
    gradient = -update.optimizer.weight_decay * W
    after = update.optimizer.step(0, W, gradient, zero, zero)
    check = update_check("w", update, BOUNDS, W, gradient, zero, zero, *after)
    assert abs(check.found - check.expected).max() > 0.01
    assert check.excess() <= 1


@pytest.mark.parametrize("count", [0, 1, 9, 999])
def test_adams_bounds_hold_for_powers_that_are_running_products(count):
    update = dataclasses.replace(ADAMW, count=count)
    _, mean, square = stepped(update).found
    first, second = (1 - np.cumprod(np.full(count + 1, beta, "f4"))[-1] for beta in BETAS)
    weight = W * (1 - 2**-13) - RATES[2] / first * mean / (np.sqrt(square / second) + 1e-8)
    assert update_check("w", update, BOUNDS, W, G, M, S, weight, mean, square).excess() <= 1


FAULTS = {
    "eps is inside the root": adamw_dividing_by(lambda x, c: np.sqrt(x / c + 1e-8)),
    "eps is added before the bias": adamw_dividing_by(lambda x, c: (np.sqrt(x) + 1e-8) / c**0.5),
    "the square has no bias correction": adamw_dividing_by(lambda x, _: np.sqrt(x) + 1e-8),
    "there is no bias correction": stepped(ADAM, count=10**6),
    "the bias correction counts one step too many": stepped(ADAM, count=3),
    "the bias correction counts one step too few": stepped(ADAM, count=1),
    "the bias correction stays at the first": stepped(ADAM, count=0),
    "weight decay is decoupled": stepped(ADAM, decoupled=True),
    "weight decay is coupled": stepped(ADAMW, decoupled=False),
    "weight decay is dropped": stepped(ADAMW, weight_decay=0),
    "weight decay is 0.01; the recipe says 0.015625": stepped(ADAMW, weight_decay=0.01),
    "beta1 is 0.85; the recipe says 0.9": stepped(ADAM, beta1=0.85),
    "beta2 is 0.99; the recipe says 0.999": stepped(ADAM, beta2=0.99),
    "eps is 1e-7; the recipe says 1e-8": stepped(ADAMW, eps=1e-7),
    "eps is 1e-3; the recipe says 1e-8": stepped(ADAMW, eps=1e-3),
    "the learning rate is 7.82e-3": stepped(ADAM, learning_rate=7.82e-3),
    "the learning rate is the previous step's": stepped(ADAM, learning_rate=RATES[1]),
    "the learning rate is the next step's": stepped(ADAM, learning_rate=RATES[3]),
    "momentum is plain, not Nesterov's": stepped(NESTEROV, nesterov=False),
    "dampening is dropped": stepped(DAMPED, dampening=0),
    "dampening is 0.2; the recipe says 0.25": stepped(DAMPED, dampening=0.2),
    "the first step is damped too": stepped(Update(DAMPED.optimizer), damped_first_step=True),
    "clipping is dropped": stepped(BY_VALUE, G),
    "clipping comes after weight decay": stepped(BY_NORM, (G + W / 4) / 4.000001, weight_decay=0),
    "the clipping limit is 2; the recipe says 1": stepped(BY_NORM, G / 2),
    "the clipping limit is 0.01; the recipe": stepped(BY_VALUE, np.clip(G, -0.01, 0.01)),
    "no known cause fits": stepped(ADAM, G + W * W),
}


@pytest.mark.parametrize("cause", FAULTS)
def test_a_fault_is_found_and_named(cause):
    assert FAULTS[cause].excess() > 1
    assert find_cause([FAULTS[cause]])[1].text.startswith(cause)


def replay_first_update(tmp_path, name, conventions, spoil=lambda _: None, head=HEAD, **changes):
    recipe = make_recipe(tmp_path, SETTINGS[name], head=head)
    setup = make_setup(recipe, mode="", dtype="float32", device="cpu", threads=1)
    inputs, judge = make_inputs(recipe), Judge()
    trainer = build(dataclasses.replace(setup, **changes), conventions)
    trainer.load(inputs.weights, {})
    replay = UpdateReplay(trainer, setup, 0)
    trainer.train_step(Batch(inputs.batches["images"][0], inputs.batches["labels"][0]))
    spoil(trainer)
    judge.enter(0, replay.checks(inputs.weights))
    return list(judge.conventions), [(x.where, x.cause) for x in judge.findings]


def test_a_convention_hides_no_fault_however_small(tmp_path):
    def spoil(trainer):
        trainer.read("fc.weight", "velocity")[-1, -1] *= 1.001

    conventions, findings = replay_first_update(
        tmp_path, "damped", ["damped_first_step"], spoil, MLP_HEAD
    )
    assert conventions == ["damped_first_step"]
    assert [where for where, _ in findings] == ["fc.weight"]


def test_a_fault_on_top_of_a_convention_is_named(tmp_path):
    _, findings = replay_first_update(
        tmp_path, "damped", ["damped_first_step"], head=MLP_HEAD, weight_decay=0.0
    )
    assert findings[0] == ("hidden.weight", "weight decay is dropped")


def test_the_doubt_about_the_norm_leaves_a_wrong_limit_in_sight(tmp_path):
    _, findings = replay_first_update(tmp_path, "nesterov", [], clip_norm=0.998)
    assert findings[0] == ("conv1.weight", "the clipping limit is 0.998; the recipe says 1")
