"""The suite under pytest-xdist."""

import os
import threading
from concurrent.futures import ThreadPoolExecutor, wait

import pytest

from conformance._core.errors import CannotJudge
from conformance._report.collect import collect
from conformance._runtime.slots import occupy
from support import conformance, sabotaged

# It notes each run, and any other run's worker that is alive when it starts.
NOTING = """
import os, pathlib, psutil, conformance_torch._trainer as module
folder = pathlib.Path({!r})
def build(setup, real=module.build):
    if any(psutil.pid_exists(int(x.suffix[1:])) for x in folder.glob("started.*")):
        (folder / "overlaps").touch()
    (folder / f"started.{{os.getpid()}}").touch()
    return real(setup)
module.build = build
"""


@pytest.fixture
def one_core():
    cores = os.sched_getaffinity(0)
    os.sched_setaffinity(0, [min(cores)])
    yield
    os.sched_setaffinity(0, cores)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("target", "chosen", "runs"),
    [
        ("torch_dynamic", "gpt2 and not resume and not replay", 2),
        ("torch_dynamic or torch_aot", "gpt2", 6),
    ],
)
def test_several_workers_give_the_serial_verdicts_from_the_same_runs(
    tmp_path, one_core, target, chosen, runs
):
    verdicts = []
    for workers in (0, 2):
        (folder := tmp_path / str(workers)).mkdir()
        python = sabotaged(folder, "torch", NOTING.format(str(folder)))
        flags = ("--python", f"torch={python}", "--report", folder / "all.html")
        result = conformance("test", "-m", target, "-k", chosen, "-n", workers, *flags)
        assert result.returncode == 0, result.stdout
        verdicts.append(sorted((x.label, x.status, x.text) for x in collect([folder], [])))
        assert len(list(folder.glob("started.*"))) == runs
        assert not (folder / "overlaps").exists()
    assert verdicts[0] == verdicts[1]


def test_ranks_wait_until_there_is_room_for_them_all(tmp_path):
    stop = threading.Event()

    def take(wanted):
        with occupy(tmp_path, wanted, 3, stop):
            return wanted

    with ThreadPoolExecutor(1) as threads:
        with occupy(tmp_path, 2, 3, stop):
            assert threads.submit(take, 1).result(60) == 1
            waiting = threads.submit(take, 8)
            assert wait([waiting], 0.2).not_done
        assert waiting.result(60) == 8
        with occupy(tmp_path, 3, 3, stop):
            stop.set()
            with pytest.raises(CannotJudge, match="interrupted"):
                threads.submit(take, 1).result(60)
