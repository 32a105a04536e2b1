"""The optimizer settings on the real frameworks."""

import dataclasses

import pytest

from conformance._core.errors import Skipped
from conformance._io.goldens.golden import save_golden
from conformance._io.targets import find_target
from conformance._runtime.progress import Progress
from conformance._training.checker import Checker, every_step
from conformance._training.goldens import GoldenStore
from conformance._training.measure import measure_golden
from conformance._training.pool import Pool, RunRequest
from optimizer_cases import (
    ADAM,
    ADAMW,
    COSINE,
    HEAD,
    MLP_HEAD,
    SETTINGS,
    SGD,
    STEP,
    UNUSUAL,
    make_recipe,
)
from support import python_for, sabotaged

SLOW = pytest.mark.slow
DYNAMIC = ("torch_dynamic", "paddle_dynamic", "oneflow_dynamic")
PADDLE = ("paddle_dynamic", "paddle_static", "paddle_program", "paddle_prim")
RECIPES = SETTINGS | {
    "graph damped": f"{SGD}; dampening = 0.1; {STEP}",
    "graph nesterov": f"{SGD}; nesterov = true; {COSINE}; warm_up_steps = 1; warm_up_start = 0",
    "graph adam": f"{ADAM}; {UNUSUAL}; {STEP}",
    "graph adamw": f"{ADAMW}; {COSINE}",
    "undecayed nesterov": "learning_rate = 0.01; momentum = 0.9; nesterov = true",
}


def prepare(tmp_path, pool, target, settings, implementation="default", steps=3, head=MLP_HEAD):
    python_for(target.split("_")[0])
    recipe = make_recipe(tmp_path, f'implementation = "{implementation}"; {settings}', steps, head)
    return Checker(pool, GoldenStore(tmp_path, pool)), find_target(target), recipe


@pytest.mark.parametrize(
    ("target", "name", "implementation"),
    [
        ("torch_dynamic", "adamw", "fused"),
        ("paddle_dynamic", "adam", "multi_tensor"),
        ("oneflow_dynamic", "damped", "plain"),
    ],
)
def test_the_second_step_replays(tmp_path, pool, target, name, implementation):
    checker, target, recipe = prepare(tmp_path, pool, target, RECIPES[name], implementation, 2)
    verdict = checker.judge_replay(RunRequest(target, recipe, "float32", replay=(1,)))
    assert verdict.findings == []


@SLOW
@pytest.mark.parametrize(
    ("target", "name", "implementation"),
    [
        ("torch_dynamic", "nesterov", "fused"),
        ("torch_dynamic", "undecayed nesterov", "multi_tensor"),
        ("torch_dynamic", "damped", "multi_tensor"),
        ("torch_dynamic", "adam", "plain"),
        ("torch_aot", "nesterov", "plain"),
        ("torch_aot", "damped", "fused"),
        ("torch_aot", "adam", "fused"),
        ("torch_aot", "adamw", "multi_tensor"),
        *((x, "nesterov", "plain" if "program" in x else "multi_tensor") for x in PADDLE),
        ("paddle_dynamic", "adam", "plain"),
        ("paddle_static", "adam", "multi_tensor"),
        ("paddle_program", "graph adam", "plain"),
        ("paddle_prim", "adam", "plain"),
        *((x, "adamw", "default") for x in PADDLE),
        *(("oneflow_dynamic", name, "default") for name in SETTINGS),
        ("oneflow_static", "graph damped", "plain"),
        ("oneflow_static", "graph nesterov", "fused"),
        ("oneflow_static", "graph adam", "fused"),
        ("oneflow_static", "graph adamw", "default"),
    ],
)
def test_every_step_replays(tmp_path, pool, target, name, implementation):
    checker, target, recipe = prepare(tmp_path, pool, target, RECIPES[name], implementation)
    assert checker.judge_replay(every_step(target, recipe, "float32")).findings == []


@SLOW
@pytest.mark.parametrize("name", SETTINGS)
def test_the_frameworks_follow_a_new_golden(tmp_path, pool, name):
    head = HEAD if name == "adamw" else MLP_HEAD
    recipe = make_recipe(tmp_path, SETTINGS[name], head=head)
    save_golden(tmp_path / recipe.name, measure_golden(recipe, pool))
    for each in DYNAMIC:
        if (each, name) != ("paddle_dynamic", "damped"):
            checker, target, recipe = prepare(tmp_path, pool, each, SETTINGS[name], head=head)
            for dtype in ("float64", "float32"):
                verdict = checker.golden(target, recipe, dtype)
                assert (verdict.findings, verdict.notices) == ([], []), (each, dtype)


@SLOW
def test_a_oneflow_graph_loses_part_of_the_norm(tmp_path, pool):
    settings = f"{SGD}; clip_norm = 1"
    checker, target, recipe = prepare(tmp_path, pool, "oneflow_static", settings, head=HEAD)
    verdict = checker.judge_replay(RunRequest(target, recipe, "float32", replay=(0,)))
    first = verdict.findings[0]
    assert "`graph_norm_drops_squares` shows" in verdict.notices[0]
    assert (first.phase, first.where) == ("update", "conv1.weight")
    assert "one running sum over all gradients" in first.cause


@pytest.mark.parametrize(
    ("target", "settings", "implementation", "reason"),
    [
        ("paddle_dynamic", SETTINGS["damped"], "default", "has no dampening"),
        ("oneflow_dynamic", SGD, "fused", "ignores an eager optimizer's fused=True"),
        *(
            pytest.param(*case, marks=SLOW)
            for case in (
                ("paddle_program", SGD, "multi_tensor", "ignores use_multi_tensor"),
                ("paddle_program", SETTINGS["adam"], "default", "no ClipGradByValue"),
                ("paddle_dynamic", ADAMW, "multi_tensor", "no multi-tensor AdamW"),
                ("paddle_dynamic", ADAM, "fused", "no fused form"),
                ("oneflow_dynamic", SGD, "multi_tensor", "no eager multi-tensor"),
                ("oneflow_static", SETTINGS["adam"], "default", "clips only by norm"),
                ("oneflow_static", SGD, "multi_tensor", "no multi-tensor form of this update"),
                ("oneflow_static", ADAMW, "fused", "fused neither"),
            )
        ),
    ],
    ids=lambda value: "" if "=" in value else value,
)
def test_what_a_framework_lacks_is_a_skip(tmp_path, pool, target, settings, implementation, reason):
    checker, target, recipe = prepare(tmp_path, pool, target, settings, implementation)
    with pytest.raises(Skipped, match=reason):
        checker.run(target, recipe, "float32")


LATE_SCHEDULE = """
import paddle
scheduler = paddle.optimizer.lr.LRScheduler
def step(self):
    self.last_lr = self.get_lr() if self.last_epoch >= 0 else self.base_lr
    self.last_epoch += 1
scheduler.step = step
"""


@SLOW
def test_a_late_schedule_is_found_though_the_first_and_last_steps_are_right(tmp_path, pool):
    pythons = {"paddle": str(sabotaged(tmp_path, "paddle", LATE_SCHEDULE))}
    recipe = make_recipe(tmp_path, f'{SGD}; [schedule]; name = "step"; period = 2', 4, MLP_HEAD)
    with Pool(dataclasses.replace(pool.settings, pythons=pythons), Progress(None)) as own:
        target = find_target("paddle_dynamic")
        checker = Checker(own, GoldenStore(tmp_path, own), {(target, recipe)})
        verdict = checker.judge_replay(checker.request(target, recipe, "float32"))
    first = verdict.findings[0]
    assert (first.step, first.phase) == (2, "update")
    assert "the schedule is late" in first.cause
