"""Workers that are forked from one import of their framework."""

import os

import psutil
import pytest

from conformance._core.errors import WorkerFailed
from conformance._io.recipes import load_recipe
from conformance._io.targets import find_target
from conformance._runtime.progress import Progress
from conformance._runtime.settings import make_settings
from conformance._training.pool import Pool, RunRequest
from support import MLP, sabotaged

NOTING = """
import importlib, os
module, built = importlib.import_module({module!r}), []
def build(setup, real=module.build):
    built.append(setup)
    with open({notes!r}, "a") as notes:
        print(os.getppid(), len(built), file=notes)
    print("builds in", setup.dtype)
    if setup.dtype == "float64":
        os.kill(os.getpid(), 11)
    return real(setup)
module.build = build
"""


@pytest.mark.parametrize("name", ["paddle", pytest.param("torch", marks=pytest.mark.slow)])
def test_runs_share_an_import_and_nothing_else(tmp_path, name, monkeypatch):
    target, notes = find_target(f"{name}_dynamic"), tmp_path / "notes"
    python = sabotaged(
        tmp_path, name, NOTING.format(module=target.adapter.module, notes=str(notes))
    )
    (path := tmp_path / "mlp.toml").write_text(MLP)
    given = target, load_recipe(str(path))
    before = set(psutil.Process().children(recursive=True))
    with Pool(make_settings([f"{name}={python}"], threads=2), Progress(None)) as pool:
        runs = [pool.run(RunRequest(*given, "float32"))]
        monkeypatch.setenv("PYTEST_CURRENT_TEST", "the next test of the suite (call)")
        runs.append(pool.run(RunRequest(*given, "float32", replay=(0,))))
        with pytest.raises(WorkerFailed, match="crashed with SIGSEGV") as failure:
            pool.run(RunRequest(*given, "float64"))
        runs.append(pool.run(RunRequest(*given, "float32", graph=True)))
        runs.append(pool.run(RunRequest(*given, "float32", attempt=1)))
    assert "builds in float64" in str(failure.value)
    assert "builds in float32" not in str(failure.value)
    assert all(run.info.losses == runs[-1].info.losses for run in runs)
    rows = [map(int, line.split()) for line in notes.read_text().splitlines()]
    (first, second, crashed, later, repeated), counts = zip(*rows, strict=True)
    assert counts == (1,) * 5
    assert first == second == crashed != later != repeated == os.getpid()
    assert set(psutil.Process().children(recursive=True)) <= before
