"""`conformance run` on a data set: its records, its checkpoints and its replay."""

import json
import shutil
import subprocess
import time

import numpy as np
import pytest
from safetensors.numpy import load_file

import data_files as files
from conformance._io.files import claimed
from conformance._io.inputs.order import shuffled
from conformance._io.runs.run import load_run
from support import COMMAND, conformance, python_for, sabotaged

RECIPE = """\
epochs = 2
[model]
classes = 3
[init]
last_bn_scale = 0.1
[data]
path = "data"
batch_size = 6
eval_batch_size = 2
image_size = 32
augment = "pad_crop"
[optimizer]
learning_rate = 1e-4
momentum = 0.9
[schedule]
name = "step"
period = 1
factor = 0.5
"""
MLP = RECIPE.replace("[init]\nlast_bn_scale = 0.1", 'name = "mlp"')
TIMES = ("seconds", "memory_bytes")
SLOW = pytest.mark.slow


@pytest.fixture(scope="module")
def recipe(tmp_path_factory):
    folder = tmp_path_factory.mktemp("recipe")
    files.class_folders(folder / "data")
    yield files.put(folder / "own.toml", RECIPE)
    shutil.rmtree(folder)


@pytest.fixture(scope="module")
def mlp(recipe):
    return files.put(recipe.with_name("mlp.toml"), MLP)


@pytest.fixture
def out(tmp_path):
    yield tmp_path / "out"
    shutil.rmtree(tmp_path / "out", ignore_errors=True)


def arguments(recipe, out, targets, *flags):
    for framework in {x.partition("_")[0] for x in targets} - {"reference"}:
        python_for(framework)
    named = [f"--target={target}" for target in targets]
    return list(map(str, ["run", recipe, *named, "--out", out, "--dtype=float32", *flags]))


def run(recipe, out, targets, *flags, status=0):
    result = conformance(*arguments(recipe, out, targets, *flags))
    assert result.returncode == status, result.stdout + result.stderr
    return result.stdout + result.stderr


def records(folder, kind=None):
    found = map(json.loads, (folder / "log.jsonl").read_text().splitlines())
    kept = (x for x in found if x["kind"] == kind or (not kind and x["kind"] != "start"))
    return [{key: value for key, value in x.items() if key not in TIMES} for x in kept]


def kill_when(command, condition):
    with subprocess.Popen([*COMMAND, *command], stdout=subprocess.DEVNULL) as process:
        while not condition():
            assert process.poll() is None, "it ended before it could be killed"
            time.sleep(0.005)
        process.kill()


def assert_same(one, other):
    assert records(one) == records(other)
    first, second = load_run(one), load_run(other)
    for key in ("losses", "evaluations", "state_checksum"):
        assert getattr(first.info, key) == getattr(second.info, key)
    assert all(np.array_equal(x, second.tensors[name]) for name, x in first.tensors.items())


@pytest.mark.parametrize(
    ("target", "optimizer"),
    [
        ("reference", "momentum = 0.9"),
        *(
            pytest.param(target, optimizer, marks=SLOW)
            for optimizer in ("momentum = 0.9", 'name = "adam"')
            for target in (
                *("torch_dynamic", "torch_aot", "oneflow_dynamic", "oneflow_static"),
                *("paddle_dynamic", "paddle_static", "paddle_program", "paddle_prim"),
            )
        ),
    ],
)
def test_a_killed_run_resumes_and_equals_an_unbroken_one(recipe, out, target, optimizer):
    # At this size, the MLP's checkpoint takes long enough to be interrupted.
    text = MLP.replace("size = 32", "size = 224") if "adam" in optimizer else RECIPE
    recipe = files.put(recipe.with_name("x.toml"), text.replace("momentum = 0.9", optimizer))
    run(recipe, out / "whole", [target])
    folder = out / "broken" / target
    command = arguments(recipe, folder.parent, [target], "--checkpoint-every=1", "--resume")
    # While the second checkpoint is being written.
    both = ("checkpoint.safetensors", "checkpoint.partial")
    kill_when(command, lambda: all((folder / name).exists() for name in both))
    assert not (folder / "run.json").exists()
    files.put(folder / ".tmpnotes1", "mine")
    said = run(recipe, folder.parent, [target], "--resume")
    assert "resumes after" in said
    assert "3 classes: 0 = 0 类, 1 = 1 类, 2 = 2 类" in said
    kept = [".tmpnotes1", "checkpoint.safetensors", "log.jsonl", "run.json", "tensors.npz"]
    assert sorted(x.name for x in folder.iterdir()) == kept
    assert len({x.stat().st_mode for x in folder.iterdir()}) == 1
    assert_same(out / "whole" / target, folder)


@pytest.mark.slow
def test_targets_in_step_and_a_checkpoint_on_another_framework(recipe, out):
    pair = ["torch_dynamic", "paddle_dynamic"]
    run(recipe, out / "pair", pair, "--epochs=1", "--print-every=1")
    torch, paddle = (out / "pair" / name for name in pair)
    steps, [scores] = records(paddle, "step"), records(paddle, "eval")
    assert [(x["step"], x["pictures"]) for x in steps] == [(0, 6), (1, 4)]
    assert steps[0]["loss"] == pytest.approx(records(torch, "step")[0]["loss"], rel=1e-4)
    assert (scores["pictures"], scores["top5"]) == (3, 1)
    mean = (6 * steps[0]["loss"] + 4 * steps[1]["loss"]) / 10
    assert records(paddle, "epoch")[0]["loss"] == pytest.approx(mean)

    a, b = (load_file(x / "checkpoint.safetensors") for x in (torch, paddle))
    names = [x for x in a if x.startswith("model.") and "running" not in x]
    gap = np.concatenate([np.abs(a[x] - b[x]).ravel() for x in names])
    assert records(paddle, "difference")[-1]["mean"] == pytest.approx(gap.mean(dtype=float))
    assert load_run(paddle).info.usage.parameter_bytes == 4 * gap.size

    # As recorded; and without one side's record, from the two checkpoints.
    for first_step in (1, 2):
        compared = json.loads(conformance("compare", torch, paddle, "--json").stdout)
        ends = {compared[f"{x}_parameter_difference"]["step"] for x in ("smallest", "largest")}
        assert ends == {first_step, 2}
        (torch / "log.jsonl").unlink(missing_ok=True)
    assert compared["largest_parameter_difference"]["value"] == pytest.approx(gap.mean(dtype=float))

    pair = ["oneflow_dynamic", "reference"]
    run(recipe, out / "next", pair, "--resume-from", paddle, "--steps=3")
    oneflow, reference = (load_run(out / "next" / name).info for name in pair)
    assert (oneflow.first_step, len(oneflow.losses)) == (2, 1)
    assert oneflow.losses == pytest.approx(reference.losses, rel=1e-4)
    key, moved = "optimizer.velocity.fc.bias", out / "next" / pair[0] / "checkpoint.safetensors"
    after = load_file(moved)
    # Each gradient of the bias is below 1, and the rate has halved twice.
    change = b["model.fc.bias"] - after["model.fc.bias"]
    assert change == pytest.approx(1e-4 / 4 * after[key], abs=1e-8)
    assert after[key] == pytest.approx(
        load_file(moved.parents[1] / pair[1] / moved.name)[key], abs=1e-3
    )


def test_nothing_is_lost_to_a_bad_image_or_a_careless_command(mlp, out):
    shutil.copytree(mlp.with_name("data"), out / "data")
    [image] = (out / "data" / "val").rglob(f"图 {shuffled(2, 3, '0 eval')}.JPEG")
    content, flags = image.read_bytes(), ("--data", out / "data", "--epochs=1")
    image.write_bytes(content[:100])

    def refused(*more):
        return run(mlp, out, ["reference"], *flags, *more, status=2)

    message = refused()
    assert f"{image}: the image is unreadable" in message
    assert "Step 2 is saved" in message
    image.write_bytes(content)
    assert "holds a checkpoint" in refused()
    assert "`optimizer.learning_rate` was 0.0001, is 0.5" in refused("--resume", "--lr=0.5")
    assert "trained in float32" in refused("--resume", "--dtype=float64")
    extra = files.put(out / "data" / "train" / "0 类" / "new.png", content)
    assert "data or their labels are not the same" in refused("--resume")
    extra.unlink()
    run(mlp, out, ["reference"], *flags, "--resume")
    kinds = [x["kind"] for x in records(out / "reference")]
    assert kinds == ["step", "step", "epoch", "eval"]

    with (out / "reference" / "checkpoint.safetensors").open("r+b") as file:
        file.seek(-9, 2)
        file.write(b"damage")
    assert "truncated or damaged" in refused("--resume")
    assert load_run(out / "reference").info.evaluations


LATE_FAULT = """
import torch
calls, step = [], torch.optim.SGD.step
def faulty(self):
    calls.append(1)
    if len(calls) > 1:
        self.param_groups[0]["params"][0].data *= 1.001
    step(self)
torch.optim.SGD.step = faulty
"""


def test_replay_now_and_then_finds_a_late_fault(mlp, out, tmp_path):
    python = sabotaged(tmp_path, "torch", LATE_FAULT)
    flags = ("--steps=3", "--replay-every=2", "--json", f"--python=torch={python}")
    result = conformance(*arguments(mlp, out, ["torch_dynamic"], *flags))
    assert result.returncode == 1
    [verdict] = json.loads(result.stdout)["runs"][0]["verdicts"]
    first = verdict["findings"][0]
    assert (first["step"], first["phase"], first["where"]) == (2, "update", "hidden.weight")
    replays = records(out / "torch_dynamic", "replay")
    assert [(x["of"], x["conforms"]) for x in replays] == [
        ("step", True),
        ("eval", True),
        ("step", False),
    ]


def test_a_wrong_accuracy_fails_with_a_golden_and_by_itself(out, tmp_path):
    fault = "import paddle; paddle.metric.accuracy = lambda x, y, k: paddle.full([], 0.3)"
    flags = ("--json", f"--python=paddle={sabotaged(tmp_path, 'paddle', fault)}")
    result = conformance(*arguments("smoke", out, ["paddle_dynamic"], *flags))
    verdicts = json.loads(result.stdout)["runs"][0]["verdicts"]
    assert result.returncode == 1
    found = {x["check"]: x["findings"][0]["where"] for x in verdicts}
    assert found == {"precision": "top-1", "accuracy": "top-1"}


def test_two_runs_cannot_share_a_folder(recipe, out):
    with claimed(out / "reference"):
        assert "another run is writing" in run(recipe, out, ["reference"], status=2)


@SLOW
@pytest.mark.parametrize(
    "target", ["torch_aot", "paddle_static", "paddle_program", "paddle_prim", "oneflow_static"]
)
def test_static_modes_train_and_evaluate_short_batches(recipe, out, target):
    assert "replay, float32: conforms" in run(recipe, out, [target], "--replay-every=1")


@SLOW
def test_a_diverged_run_stops_and_keeps_its_last_good_checkpoint(recipe, out):
    flags = ("--lr=1e6", "--epochs=20", "--checkpoint-every=1")
    recipe = files.put(recipe.with_name("wild.toml"), RECIPE.partition("[schedule]")[0])
    assert "stopped after 10 of 40 steps" in run(recipe, out, ["reference"], *flags, status=1)
    saved = load_file(out / "reference" / "checkpoint.safetensors")
    assert all(np.isfinite(x).all() for name, x in saved.items() if name.startswith("model."))


@SLOW
def test_the_suite_on_a_users_recipe_and_data(recipe, out):
    python_for("paddle")
    flags = ("--recipe", recipe, "-m", "paddle_static")
    assert "--golden-dir" in conformance("test", *flags).stderr
    flags += ("--golden-dir", out / "goldens")
    for more in ("--update-golden", "--require-pin"):
        result = conformance("test", *flags, more)
        assert result.returncode == 0, result.stdout
    held = run(recipe, out / "run", ["paddle_static"], "--golden-dir", out / "goldens")
    assert "precision, float32: conforms" in held
    other = conformance("test", *flags, "-k", "precision", "--data", files.idx(out / "other"))
    assert (other.returncode, "the inputs have changed" in other.stdout) == (2, True)


@SLOW
@pytest.mark.parametrize("target", ["torch_dynamic", "paddle_static", "oneflow_dynamic"])
def test_two_ranks_resume_bit_for_bit_and_only_as_two(recipe, out, target):
    run(recipe, out / "whole", [target], "--ranks=2", "--steps=3")
    run(recipe, out / "parts", [target], "--ranks=2", "--steps=2")
    words = arguments(recipe, out / "parts", [target], "--steps=3", "--resume")
    assert "`parallel.ranks` was 2, is 1" in conformance(*words).stderr
    run(recipe, out / "parts", [target], "--ranks=2", "--steps=3", "--resume")
    whole, parts = (load_run(out / x / target).info for x in ("whole", "parts"))
    assert (whole.losses, whole.state_checksum) == (parts.losses, parts.state_checksum)
