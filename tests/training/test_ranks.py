import json
import os
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import pytest

from axis_faults import CLEARED_BETWEEN_MICRO_BATCHES, LEFT_OUT, RANK_FAULTS, dying
from conformance import Batch
from conformance._core.errors import CannotJudge
from conformance._io.inputs import make_inputs, make_setup
from conformance._io.recipes import load_recipe
from conformance._runtime import launcher, rendezvous
from conformance._spec.models.resnet50 import RESNET50
from conformance._spec.reference import trainer as reference
from support import (
    COMMAND,
    MLP,
    conformance,
    diagnosed,
    one_step,
    python_for,
    sabotaged,
    shell_script,
)

slow = pytest.mark.slow
TWO = ("--ranks", 2, "--dtype", "float32")
FOUND = {
    "summed": ("backward", "fc.weight", "summed over the 2 ranks"),
    "left_out": ("backward", LEFT_OUT, "left out of the all-reduce"),
    "same_shard": ("forward", "conv1", "the same shard"),
}


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def workers_in(folder):
    found = psutil.process_iter(["cmdline"])
    return [x for x in found if any(str(folder) in word for word in x.info["cmdline"] or ())]


def test_the_reference_averages_shards_that_each_have_their_own_statistics(tmp_path):
    recipe = load_recipe(str(one_step(tmp_path, 8)), {"ranks": 2, "accumulate": 2})
    inputs = make_inputs(recipe)
    batch = Batch(inputs.batches["images"][0].astype(float), inputs.batches["labels"][0])

    def trainer(recipe):
        built = reference.build(make_setup(recipe, mode="", dtype="float64", device="", threads=1))
        built.load(inputs.weights, {})
        return built

    split, alone = trainer(recipe), trainer(recipe.unsplit)
    loss, losses, gradients, buffers = split.train_step(batch), [], [], []
    for shard in batch.split(4):
        alone.load({k: x for k, x in inputs.weights.items() if k not in RESNET50.buffers}, {})
        losses.append(alone.train_step(shard))
        gradients.append(alone.read("conv1.weight", "gradient"))
        buffers.append(alone.read("layer4.2.bn3.running_var"))
    assert loss == pytest.approx(np.mean(losses), rel=1e-9)
    error = split.read("conv1.weight", "gradient") - np.mean(gradients, 0)
    assert np.abs(error).max() < 1e-7 * np.abs(gradients).max()
    np.testing.assert_allclose(split.read("layer4.2.bn3.running_var"), buffers[1], rtol=1e-9)


@pytest.mark.parametrize(
    ("framework", "recipe"),
    [
        ("paddle", "gpt2"),
        *(pytest.param(x, "smoke", marks=slow) for x in ("paddle", "torch", "oneflow")),
    ],
)
def test_two_ranks_are_held_to_the_shipped_golden(tmp_path, framework, recipe):
    python_for(framework)
    flags = ("--target", f"{framework}_dynamic", "--ranks", 2, "--replay-every", 3)
    result = conformance("run", recipe, *flags, "--out", tmp_path, "--json")
    assert result.returncode == 0, result.stdout + result.stderr
    verdicts = json.loads(result.stdout)["runs"][0]["verdicts"]
    assert [(x["check"], x["axes"]) for x in verdicts] == [
        ("replay", "2 ranks"),
        ("precision", "2 ranks"),
        ("graph", "2 ranks"),
    ]
    assert "measured for this run" not in verdicts[1]["summary"]


@pytest.mark.parametrize(
    ("framework", "fault"),
    [pytest.param(*key, marks=[slow] * (key != ("torch", "summed"))) for key in RANK_FAULTS],
)
def test_a_planted_fault_is_placed_and_explained(tmp_path, framework, fault):
    code = RANK_FAULTS[framework, fault]
    recipe = one_step(tmp_path, text=MLP) if fault == "summed" else None
    status, document = diagnosed(tmp_path, f"{framework}_dynamic", *TWO, fault=code, recipe=recipe)
    assert status == 1, document
    first, (phase, where, cause) = document["findings"][0], FOUND[fault]
    assert (first["step"], first["phase"], first["where"]) == (0, phase, where)
    assert cause in first["cause"]


@pytest.mark.slow
def test_replicas_that_part_fail_a_run_that_nothing_else_judges(tmp_path):
    python = sabotaged(tmp_path, "torch", RANK_FAULTS["torch", "left_out"])
    flags = ("--target", "torch_dynamic", "--python", f"torch={python}", "--out", tmp_path / "out")
    result = conformance("run", one_step(tmp_path), *TWO, *flags)
    assert result.returncode == 1
    assert f"{LEFT_OUT}, backward (1 of 161 parameters differ" in result.stdout
    assert "rank 1 has another gradient" in result.stdout


@slow
def test_a_fault_on_one_rank_names_that_rank(tmp_path):
    fault = """
import os, torch
create = torch.nn.BatchNorm2d.__init__
if os.environ["RANK"] == "1":
    torch.nn.BatchNorm2d.__init__ = lambda self, width, eps, momentum: create(self, width, 0.1)
"""
    first = diagnosed(tmp_path, "torch_dynamic", *TWO, fault=fault)[1]["findings"][0]
    assert first["where"] == "bn1"
    assert (
        first["cause"] == "eps is 0.1; the recipe says 1e-5; 1 of 2 shards are wrong, first rank 1"
    )


@slow
def test_replicas_must_also_update_alike(tmp_path):
    fault = """
import os, torch
create = torch.optim.SGD.__init__
if os.environ["RANK"] == "1":
    torch.optim.SGD.__init__ = lambda self, own, lr, **rest: create(self, own, 1.001 * lr, **rest)
"""
    first = diagnosed(tmp_path, "torch_dynamic", *TWO, fault=fault)[1]["findings"][0]
    assert (first["phase"], first["where"]) == ("update", "fc.bias")
    assert first["cause"] == "rank 1 has another new value from the same gradient"


@pytest.mark.parametrize(
    ("target", "flags"),
    [
        ("paddle_dynamic", ["--channels-last"]),
        pytest.param("torch_dynamic", ["--channels-last", "--ranks", 2], marks=slow),
        pytest.param("paddle_static", ["--ranks", 2], marks=slow),
        pytest.param("oneflow_dynamic", ["--ranks", 2], marks=slow),
    ],
)
def test_accumulation_conforms(tmp_path, target, flags):
    flags = ("--accumulate", 2, "--dtype", "float32", *flags)
    status, document = diagnosed(tmp_path, target, *flags, recipe=one_step(tmp_path, 8))
    assert status == 0, document
    assert "2 micro-batches" in document["verdicts"][0]["axes"]


def test_gradients_that_do_not_accumulate_are_caught(tmp_path):
    flags = ("--accumulate", 2, "--dtype", "float32", "--channels-last")
    given = {"fault": CLEARED_BETWEEN_MICRO_BATCHES, "recipe": one_step(tmp_path, text=MLP)}
    document = diagnosed(tmp_path, "torch_dynamic", *flags, **given)[1]
    assert document["findings"][0]["where"] == "fc.weight"
    assert "the last micro-batch's alone" in document["findings"][0]["cause"]


@pytest.mark.parametrize(
    ("command", "rank", "how", "message"),
    [
        ("run", 1, "os.kill(os.getpid(), 9)", "rank 1 was killed (SIGKILL)"),
        pytest.param("diagnose", 1, "raise ValueError('no')", "rank 1 raised", marks=slow),
        pytest.param("diagnose", 1, "os.abort()", "rank 1 crashed with SIGABRT", marks=slow),
        pytest.param("diagnose", 0, "os.kill(os.getpid(), 9)", "rank 0 was killed", marks=slow),
        pytest.param("run", 0, "os._exit(3)", "rank 0 crashed: it exited with", marks=slow),
        pytest.param("run", 0, "raise ValueError('no')", "rank 0 raised ValueError", marks=slow),
        pytest.param("run", 1, "raise ValueError('no')", "rank 1 raised ValueError", marks=slow),
        pytest.param(
            "diagnose",
            1,
            "raise ConnectionError('no')",
            "rank 1 raised ConnectionError",
            marks=slow,
        ),
    ],
)
def test_a_dead_rank_ends_the_run_and_leaves_no_process(tmp_path, command, rank, how, message):
    python = sabotaged(tmp_path, "torch", dying(rank, how))
    flags = ["--target", "torch_dynamic", "--python", f"torch={python}"]
    flags += ["--out", tmp_path / "out"] * (command == "run")
    result = conformance(command, one_step(tmp_path, text=MLP), *TWO, *flags)
    assert result.returncode == 2
    assert message in result.stderr
    assert "| its last words" in result.stderr
    assert not workers_in(tmp_path)


@slow
def test_a_rank_that_hangs_ends_the_run_too(tmp_path):
    python = sabotaged(tmp_path, "torch", dying(1, "signal.pause()"))
    flags = ("--target", "torch_dynamic", "--python", f"torch={python}", "--worker-timeout", 30)
    result = conformance("diagnose", one_step(tmp_path, text=MLP), *TWO, *flags)
    assert "some rank hung" in result.stderr
    assert not workers_in(tmp_path)


LAUNCHERS = {
    "torch": "-m torch.distributed.run --nnodes 2 --node-rank {node} --master-addr 127.0.0.1 "
    "--master-port {port} --no-python",
    "paddle": "-m paddle.distributed.launch --nnodes 2 --rank {node} --nproc_per_node 1 "
    "--host 127.0.0.1 --master 127.0.0.1:{port}",
    # OneFlow's DDP aborts, in any script, if two nodes have one address.
    "oneflow": "-m oneflow.distributed.launch --nproc_per_node 2 "
    "--master_addr 127.0.0.1 --master_port {port} --no_python",
}


@slow
@pytest.mark.parametrize("framework", LAUNCHERS)
def test_the_frameworks_own_launcher_spreads_a_run(tmp_path, framework):
    python, port, nodes = python_for(framework), free_port(), []
    words = [
        *COMMAND,
        "run",
        one_step(tmp_path, text=MLP),
        "--target",
        f"{framework}_dynamic",
        *TWO,
    ]
    own = " ".join(map(str, [*words, "--replay-every", 1, "--out", "out"]))
    script = shell_script(
        tmp_path / "train", f"cd node-${{PADDLE_TRAINER_ID:-$RANK}}; exec {own} >said 2>&1"
    )
    variables = {launcher.PORT_VARIABLE: str(free_port()), "GLOO_SOCKET_IFNAME": "lo"}
    variables[f"CONFORMANCE_PYTHON_{framework.upper()}"] = python
    libraries = os.path.join(python, "../../lib/python3.10/site-packages/nvidia/{}/lib")
    if framework == "oneflow":
        folders = (os.path.abspath(libraries.format(x)) for x in ("cublas", "cudnn"))
        variables["LD_LIBRARY_PATH"] = os.pathsep.join(folders)
    for node in range(2):
        (tmp_path / f"node-{node}").mkdir()
    for node in range(1 + ("{node}" in LAUNCHERS[framework])):
        command = [python, *LAUNCHERS[framework].format(node=node, port=port).split(), script]
        nodes.append(subprocess.Popen(command, cwd=tmp_path, env=os.environ | variables))
    try:
        statuses = [node.wait(300) for node in nodes]
    finally:
        for node in nodes:
            node.terminate()
    said = [(tmp_path / f"node-{node}" / "said").read_text() for node in range(2)]
    assert set(statuses) == {0}, said
    assert "replay, float32: conforms" in said[0]
    assert "rank 0, which has the verdict" in said[1]
    run = json.loads((tmp_path / f"node-0/out/{framework}_dynamic/run.json").read_text())
    assert run["platform"]["ranks"] == "2"
    assert not (tmp_path / "node-1" / "out").exists()


@slow
def test_a_launched_rank_that_dies_says_why_and_ends_rank_0(tmp_path):
    python = sabotaged(tmp_path, "torch", dying(1, "os.kill(os.getpid(), 9)"))
    flags = ("--target", "torch_dynamic", "--python", f"torch={python}", "--out", tmp_path / "out")
    words = ("run", one_step(tmp_path, text=MLP), *TWO, *flags)
    shared = {"WORLD_SIZE": 2, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port()}
    shared |= {launcher.PORT_VARIABLE: free_port(), "GLOO_SOCKET_IFNAME": "lo"}
    with ThreadPoolExecutor(2) as threads:
        first, second = threads.map(lambda x: conformance(*words, RANK=x, **shared), range(2))
    assert (first.returncode, second.returncode) == (2, 2)
    assert "rank 1 has ended" in first.stderr
    assert "was killed (SIGKILL)" in second.stderr
    assert not workers_in(tmp_path)


@pytest.mark.parametrize(
    ("words", "variables", "message"),
    [
        (["run", "--out", "out"], {"WORLD_SIZE": 4}, "Pass --ranks 4"),
        (["run", "--out", "out"], {"RANK": "first"}, "incomplete or wrong (RANK=first"),
        (["run", "--out", "out", "--target", "torch_aot"], {}, "Name one framework's --target"),
        (["run", "--out", "out", "--worker-timeout", 0.2], {}, "rank 1 did not join within 0.2 s"),
        (["run", "--out", "out", "--worker-timeout", 0.2], {"RANK": 1}, "rank 0 did not answer"),
        (["diagnose"], {}, "only `conformance run` can be spread"),
    ],
)
def test_a_wrong_launch_names_the_fix(tmp_path, words, variables, message):
    usual = {"RANK": 0, "WORLD_SIZE": 2, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port()}
    usual |= {launcher.PORT_VARIABLE: free_port(), "CONFORMANCE_PYTHON_TORCH": sys.executable}
    flags = (one_step(tmp_path, text=MLP), "--target", "torch_dynamic", "--ranks", 2)
    result = conformance(*words, *flags, cwd=tmp_path, **usual | variables)
    assert result.returncode == 2
    assert message in result.stderr


def test_a_port_that_is_taken_names_the_variable():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        launch = launcher.Launch(0, 0, 2, "127.0.0.1", taken.getsockname()[1])
        with pytest.raises(CannotJudge, match=launcher.PORT_VARIABLE):
            rendezvous.gather(launch, "torch_dynamic", 1)


def test_ranks_take_the_devices_from_the_given_one_on():
    found = [launcher.device_of(x, 1) for x in ("cpu", "cuda", "cuda:2", "npu")]
    assert found == ["cpu", "cuda:1", "cuda:3", "npu:1"]


def test_a_batch_that_does_not_split_is_refused():
    with pytest.raises(CannotJudge, match=r"a batch of 4 cannot be split .* a multiple of 3"):
        load_recipe("smoke", {"ranks": 3})
    with pytest.raises(CannotJudge, match="a single value"):
        load_recipe("smoke", {"ranks": 4, "image_size": 32})
