"""Finding a script's ranks, however they are started."""

import json
import os
import subprocess

import pytest

from conformance._runtime import slurm
from conformance._runtime.launcher import LOOPBACK, PORT_VARIABLE, local_variables
from support import COMMAND, conformance, python_for

SLOW = pytest.mark.slow
WORK = """
import os, sys, torch, torch.distributed as dist, torch.multiprocessing as mp
def work(rank, how):
    dist.init_process_group("gloo", init_method=how, rank=rank, world_size=2)
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(8, 8))
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    torch.manual_seed(rank)
    for step in range(5):
        if "raises" in sys.argv and (rank, step) == (1, 1):
            raise ValueError("a planted error")
        optimizer.zero_grad()
        (model.module if "bypass" in sys.argv else model)(torch.randn(4, 8)).sin().mean().backward()
        optimizer.step()
store = f"file://{os.path.dirname(__file__)}/store"
if __name__ == "__main__":
    %s
"""
SPAWNS = 'mp.start_processes(work, (store,), 2, start_method=sys.argv[1]); print("the end")'
FROM_VARIABLES = 'work(int(os.environ["RANK"]), "env://")'


@pytest.fixture
def written(tmp_path):
    def write(text):
        (path := tmp_path / "train.py").write_text(text)
        return path

    return write


def audited(*words, framework="torch"):
    result = conformance("audit", "--json", "--python", python_for(framework), *words)
    return json.loads(result.stdout) | {"stderr": result.stderr}


def free_port():
    return local_variables(1)[0]["MASTER_PORT"]


@pytest.mark.parametrize(("word", "verdict"), [("right", "conforms"), ("bypass", "differs")])
def test_forked_ranks_are_compared_and_stopped_together(audit, written, word, verdict):
    result = audit(written(WORK % SPAWNS), "fork", word)
    assert result["verdict"] == verdict, result
    assert "2 ranks compared" in result["summary"]
    assert "the end" not in result["output"]
    assert "Traceback" not in result["output"]


@SLOW
@pytest.mark.parametrize("method", ["spawn", "forkserver"])
def test_spawned_ranks_are_compared(written, method):
    result = audited(written(WORK % SPAWNS), method, "bypass")
    assert "none is averaged" in result["findings"][0]["cause"], result


@SLOW
def test_a_real_run_follows_its_ranks_to_the_end(audit, written):
    result = audit("--every", 2, written(WORK % SPAWNS), "fork")
    assert (result["verdict"], result["steps"], result["audited"]) == ("conforms", 5, 3), result
    assert "the end" in result["output"]


@SLOW
def test_a_forked_rank_that_raises_is_named(audit, written):
    result = audit(written(WORK % SPAWNS), "fork", "raises")
    assert (result["statuses"], "on rank 1" in result["error"]) == ([2], True), result


@SLOW
def test_a_rank_that_is_not_followed_leaves_a_doubt(audit, written):
    code = """if sys.argv[1:]:
        work(1, store)
    else:
        os.system(f"{sys.executable} {__file__} second &")
        work(0, store)"""
    result = audit(written(WORK % code))
    assert (result["verdict"], "rank 1 of 2 was not seen" in result["doubt"]) == (
        "inconclusive",
        True,
    )


@pytest.mark.parametrize(("factor", "verdict"), [(1, "conforms"), (1.01, "differs")])
def test_a_lone_child_is_audited(audit, script, factor, verdict):
    code = f"""
        import multiprocessing
        square = custom(torch.square, lambda dy, x: {factor} * 2 * dy * x)
        child = multiprocessing.get_context("fork").Process(target=train, args=[square, 5])
        child.start()
        child.join()
    """
    assert audit(script(code))["verdict"] == verdict


def test_a_loaders_workers_are_left_alone(audit, script):
    result = audit(
        script("""
            class Rows(torch.utils.data.Dataset):
                __len__, __getitem__ = lambda _: 64, lambda _, i: nn.Tanh()(torch.randn(8))
            for x in torch.utils.data.DataLoader(Rows(), 8, num_workers=2):
                optimizer.zero_grad(); model(x).square().mean().backward(); optimizer.step()
        """)
    )
    assert (result["verdict"], "process" in result["summary"]) == ("conforms", False), result


@SLOW
def test_lightning_starts_its_own_ranks(written):
    code = f"""
import os, torch, lightning
os.environ["MASTER_PORT"] = "{free_port()}"
class Model(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(8, 8)
    def training_step(self, x):
        return self.layer(x).square().mean()
    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)
trainer = lightning.Trainer(accelerator="cpu", devices=2, max_steps=5, logger=False)
trainer.fit(Model(), torch.utils.data.DataLoader(torch.randn(64, 8), 4))
"""
    result = audited(written(code))
    assert (result["verdict"], "2 ranks compared in 3 steps" in result["summary"]) == (
        "conforms",
        True,
    )


@SLOW
@pytest.mark.parametrize(
    "launcher",
    [
        "torch.distributed.run --nproc-per-node 2 --master-addr {} --master-port {}",
        "accelerate.commands.launch --multi_gpu --num_processes 2 --main_process_ip {} "
        "--main_process_port {}",
    ],
)
def test_a_launcher_can_be_audited_itself(written, launcher):
    words = launcher.format(LOOPBACK, free_port()).split()
    result = audited("-m", *words, written(WORK % FROM_VARIABLES), "bypass")
    assert "none is averaged" in result["findings"][0]["cause"], result


PADDLE = """
import sys, numpy as np, paddle
paddle.distributed.init_parallel_env()
layers = paddle.nn.Linear(6, 8), paddle.nn.Tanh(), paddle.nn.Linear(8, 3)
wrapped = paddle.DataParallel(model := paddle.nn.Sequential(*layers))
optimizer = paddle.optimizer.AdamW(0.01, parameters=model.parameters())
random = np.random.default_rng(paddle.distributed.get_rank())
for step in range(5):
    x = paddle.to_tensor(random.standard_normal((4, 6), np.float32))
    ((model if "bypass" in sys.argv else wrapped)(x) ** 2).mean().backward()
    optimizer.step()
    optimizer.clear_grad()
"""


@SLOW
@pytest.mark.parametrize(("word", "verdict"), [("right", "conforms"), ("bypass", "differs")])
def test_paddles_launcher(written, word, verdict):
    words = ["--nproc_per_node", 2, "--master", f"{LOOPBACK}:{free_port()}", "--host", LOOPBACK]
    result = audited(
        "-m", "paddle.distributed.launch", *words, written(PADDLE), word, framework="paddle"
    )
    assert (result["verdict"], "2 ranks compared" in result["summary"]) == (verdict, True), result


@SLOW
@pytest.mark.parametrize(
    ("code", "verdict"),
    [
        ('work(int(os.environ["SLURM_PROCID"]), store)', "differs"),
        (
            "m = torch.nn.Linear(2, 2); [m(torch.randn(2)).sum().backward() for _ in range(4)]",
            "conforms",
        ),
    ],
)
def test_sruns_tasks_are_ranks_if_the_framework_says_so(written, code, verdict):
    command = [
        *COMMAND,
        "audit",
        "--json",
        "--python",
        python_for("torch"),
        written(WORK % code),
        "bypass",
    ]
    shared = os.environ | {"SLURM_NTASKS": "2", PORT_VARIABLE: free_port()}
    tasks = [
        subprocess.Popen(command, env=shared | {"SLURM_PROCID": x}, stdout=subprocess.PIPE)
        for x in "01"
    ]
    outputs = [x.communicate(timeout=300)[0] for x in tasks]
    assert (json.loads(outputs[0])["verdict"], outputs[1]) == (verdict, b"")


TASK = {"SLURM_PROCID": "1", "SLURM_NTASKS": "4", "SLURM_JOB_ID": "7", "SLURM_STEP_ID": "0"}


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        ({}, (1, 4, LOOPBACK, True)),
        ({"SLURM_NNODES": "2", "SLURM_NODELIST": "r[1-2]-gpu[03,07],x"}, (1, 4, "r1-gpu03", False)),
        ({"SLURM_NNODES": "2", "MASTER_ADDR": "head", "WORLD_SIZE": "4"}, (1, 4, "head", False)),
        ({"SLURM_STEP_ID": ""}, None),
        ({"SLURM_STEP_ID": "4294967290"}, None),
        ({"SLURM_STEP_NUM_TASKS": "1"}, None),
        ({"TORCHELASTIC_RUN_ID": "none"}, None),
    ],
)
def test_slurms_variables(monkeypatch, variables, expected):
    monkeypatch.setattr(os, "environ", TASK | variables)
    found = slurm.read_launch()
    assert (found and (found.rank, found.ranks, found.host, found.on_one_machine)) == expected
