"""The optimizer and schedule settings of a recipe, up to the setup that they become."""

import dataclasses

import numpy as np
import pytest

from conformance import Setup
from conformance._core.errors import CannotJudge
from conformance._io.inputs import make_setup, scheduled_rates
from conformance._io.recipes import load_recipe
from conformance._io.targets import REFERENCE
from conformance._training.checker import Checker
from conformance._training.measure import measure_golden, variant_requests
from optimizer_cases import ADAM, COSINE, SETTINGS, SGD, STEP, make_recipe
from support import SMOKE

PLAIN = "learning_rate = 1"


def setup_of(recipe):
    return make_setup(recipe, mode="", dtype="float64", device="cpu", threads=1)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (f"{ADAM}; momentum = 0.9", '`optimizer.momentum` has no effect.*name` to "sgd"'),
        (f"{SGD}; beta1 = 0.9", '`optimizer.beta1` has no effect.*"adam" or "adamw"'),
        (f"{PLAIN}; nesterov = true", "`optimizer.nesterov` needs momentum"),
        (f"{PLAIN}; dampening = 0.1", "`optimizer.dampening` needs momentum"),
        (f"{SGD}; nesterov = true; dampening = 0.1", "not defined with `optimizer.dampening`"),
        (f"{SGD}; clip_norm = 1; clip_value = 1", "exclude each other"),
        (f"{SGD}; clip_norm = 0", "optimizer.clip_norm"),
        (f"{ADAM}; beta2 = 1", "optimizer.beta2"),
        (f'{PLAIN}; name = "adamw"', "Set `optimizer.weight_decay`"),
        (f'{PLAIN}; name = "Adam"', "`optimizer.name` cannot be 'Adam'. Did you mean `adam`"),
        (f'{PLAIN}; implementation = "foreach"', "Choose from: default, plain, multi_tensor"),
        (f'{PLAIN}; [schedule]; name = "cos"', "Did you mean `cosine`"),
        (f"{PLAIN}; {COSINE}; factor = 0.1", '`schedule.factor` has no effect.*to "step"'),
        (f"{PLAIN}; {STEP}; minimum = 0.1", '`schedule.minimum` has no effect.*to "cosine"'),
        (f"{PLAIN}; [schedule]; period = 2", "`schedule.period` has no effect"),
        (f"{PLAIN}; [schedule]; warm_up_start = 0.5", "or set `schedule.warm_up_steps`"),
        (f'{PLAIN}; [schedule]; name = "step"', "Set `schedule.period` to at most 2"),
        (f'{PLAIN}; [schedule]; name = "step"; period = 3', "would never drop"),
        (f"{PLAIN}; {COSINE}; period = 1", "would rise again"),
        (f"{PLAIN}; {COSINE}; minimum = 1", "Set `schedule.minimum` below"),
        (f"{PLAIN}; {COSINE}; warm_up_steps = 2", "needs two steps after the warm-up"),
    ],
)
def test_a_bad_setting_names_the_key_and_the_fix(tmp_path, settings, message):
    with pytest.raises(CannotJudge, match=message):
        make_recipe(tmp_path, settings)


def test_a_setting_that_needs_a_second_step_is_refused_without_one(tmp_path):
    with pytest.raises(CannotJudge, match="beta1` has no effect on the first step"):
        make_recipe(tmp_path, f"{ADAM}; beta1 = 0.5", steps=1)


@pytest.mark.parametrize("name", SETTINGS)
def test_it_survives_export_and_its_scalars_are_exact_in_float32(tmp_path, name):
    recipe = make_recipe(tmp_path, SETTINGS[name])
    (tmp_path / "recipe.toml").write_bytes(recipe.to_toml())
    exported = load_recipe(str(tmp_path / "recipe.toml"))
    assert (exported, exported.digest) == (recipe, recipe.digest)
    setup = setup_of(recipe)
    scalars = [x for x in vars(setup).values() if isinstance(x, float)] + list(setup.schedule)
    scalars += [1 - setup.dampening, 1 - setup.beta1, 1 - setup.beta2]
    assert scalars == [float(np.float32(x)) for x in scalars]


def test_a_setup_has_the_defaults_of_a_recipe():
    optional = (x for x in dataclasses.fields(Setup) if x.default is not dataclasses.MISSING)
    assert [x.name for x in optional if getattr(setup_of(SMOKE), x.name) != x.default] == []


@pytest.mark.parametrize(
    ("schedule", "rates", "replayed"),
    [
        ("", [], (0, 5)),
        ("warm_up_steps = 4; warm_up_start = 0", [0, 0.25, 0.5, 0.75, 1, 1], (0, 1, 5)),
        ('name = "step"; period = 3; factor = 0.5', [1, 1, 1, 0.5, 0.5, 0.5], (0, 2, 3, 5)),
        ('name = "cosine"; warm_up_steps = 3', [0.1, 0.4, 0.7, 1, 0.75, 0.25], (0, 1, 5)),
    ],
)
def test_the_rates_and_the_steps_that_are_replayed(tmp_path, schedule, rates, replayed):
    recipe = make_recipe(tmp_path, f"{PLAIN}; [schedule]; {schedule}", steps=6)
    assert scheduled_rates(recipe) == pytest.approx(rates)
    checker = Checker(None, None, {(REFERENCE, recipe)})
    assert checker.request(REFERENCE, recipe, "float32").replay == replayed


def test_only_variants_that_matter_and_that_a_framework_has_are_stored(tmp_path):
    assert set(variant_requests(make_recipe(tmp_path, SETTINGS["adamw"]))) == {
        (),
        ("biased_running_variance",),
        ("exact_clip_norm",),
        ("biased_running_variance", "exact_clip_norm"),
        ("float32_adam_scalars",),
    }


def test_a_limit_that_is_never_reached_gets_no_golden(tmp_path, pool):
    with pytest.raises(CannotJudge, match="so clipping would go untested"):
        measure_golden(make_recipe(tmp_path, f"{SGD}; clip_norm = 1e6", steps=1), pool)
