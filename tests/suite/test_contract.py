"""The seam for third parties: the guide's adapter, the contract tests, and declarations."""

import dataclasses
import subprocess
import sys
from types import SimpleNamespace

import numpy as np
import pytest

from conformance import Adapter, Environment, Target, Unavailable
from conformance._io.inputs import make_setup
from conformance._io.targets import _problems
from conformance._spec.reference.trainer import ReferenceTrainer
from conformance._training.clauses import _recipe
from conformance._training.worker.clauses import Broken, Clauses
from support import CLONE, conformance

EXAMPLE = CLONE / "examples" / "adapter"
BIASED = """
[[divergence]]
name = "biased_running_variance"
framework = "autograd"
versions = ">=1"
devices = ["cpu"]
kind = "convention"
summary = "its own entry"
reproduction = ""
prints = "1"
should_print = "2"
"""


def install(folder):
    pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--no-build-isolation"]
    subprocess.run([*pip, "--target", folder, EXAMPLE], check=True)
    return folder / "conformance_autograd"


def edit(path, old, new):
    assert old in path.read_text()
    path.write_text(path.read_text().replace(old, new))


@pytest.mark.slow
def test_the_guides_adapter_installs_and_conforms(tmp_path):
    install(tmp_path)
    chosen = "smoke or (clause and not batch_norm and not plain_sgd)"
    markers = "autograd_dynamic or (autograd and contract)"
    result = conformance("test", "-m", markers, "-k", chosen, PYTHONPATH=tmp_path)
    assert result.returncode == 0, result.stdout
    for row in ("meaning   float64  ok", "replay    float32  ok", "gradients of all 174 layers"):
        assert row in result.stdout
    assert "its trainer has no `resume`" in result.stdout


@pytest.mark.slow
def test_an_adapter_brings_its_own_divergences(tmp_path):
    package = install(tmp_path)
    edit(package / "trainer.py", "variance * count / (count - 1)", "variance")
    command = ("test", "-m", "autograd", "-k", "smoke and replay")
    assert "variance is biased" in conformance(*command, PYTHONPATH=tmp_path).stdout
    (tmp_path / "own.toml").write_text(BIASED)
    edit(package / "__init__.py", "requires=", f"divergences='{tmp_path}/own.toml', requires=")
    result = conformance(*command, PYTHONPATH=tmp_path)
    assert result.returncode == 0
    assert "known divergence: autograd: its own entry" in result.stdout
    edit(tmp_path / "own.toml", '"autograd"', '"torch"')
    assert "is the autograd adapter's" in conformance(*command, PYTHONPATH=tmp_path).stdout


@pytest.mark.slow
def test_an_ignored_setting_and_an_early_import_break_the_contract(tmp_path):
    package = install(tmp_path)
    edit(package / "trainer.py", "extras = setup.nesterov,", "extras =")
    with (package / "__init__.py").open("a") as file:
        print("import autograd", file=file)
    chosen = ("-m", "autograd and contract", "-k", "nesterov or imports")
    result = conformance("test", *chosen, PYTHONPATH=tmp_path)
    assert result.returncode == 1
    assert "nesterov: Follow the setting, or raise `Unavailable`" in result.stdout
    assert "importing conformance_autograd imports autograd" in result.stdout


class Faulty(ReferenceTrainer):
    """The reference, with `fault(trainer, method, arguments, result)` giving each result."""

    def __init__(self, setup, fault):
        super().__init__(setup, (), None)
        for name in ("load", "read", "train_step", "evaluate", "evidence"):
            own = getattr(self, name)
            setattr(self, name, lambda *x, own=own, name=name: fault(self, name, x, own(*x)))


def on(method, change):
    return lambda trainer, name, given, result: (
        change(trainer, given, result) if name == method else result
    )


def tapping(change):
    return on("train_step", lambda _, given, loss: (change(given[1]), loss)[1])


@pytest.mark.parametrize(
    ("clause", "fault", "message"),
    [
        ("tensors", on("read", lambda t, x, y: y.T), r"\[7, 7, 3, 64\], but should be"),
        ("tensors", on("load", lambda t, x, y: t._values.update(x[0])), "shares memory"),
        ("velocities", on("read", lambda t, x, y: y + 1), "must be zeros before"),
        ("train_step", on("train_step", lambda t, x, y: np.float32(y)), "not a float"),
        ("train_step", on("read", lambda t, x, y: 0 * y), "leaves conv1.weight, .* unchanged"),
        ("evaluate", on("evaluate", lambda t, x, y: y._replace(top5=50.0)), "not from 0 to 1"),
        ("evaluate", on("evaluate", lambda t, x, y: (t.train_step(x[0]), y)[1]), "changes conv1"),
        ("batch_size", on("evaluate", lambda t, x, y: y._replace(logits=y.logits[:1])), "logits"),
        ("taps", tapping(lambda taps: taps.outputs.update(stem=0)), "'stem'"),
        ("evidence", on("evidence", lambda *_: None), "must return a sentence"),
    ],
)
def test_a_broken_clause_is_named(pool, clause, fault, message):
    with pytest.raises(Broken, match=message):
        getattr(clauses(pool, fault), clause)()


def clauses(pool, fault=lambda *x: x[-1], static=False, folder="", **module):
    recipe = _recipe("contract")
    setup = make_setup(recipe, mode="x", dtype="float32", device="cpu", threads=1)
    job = {"name": "x", "inputs": pool.inputs_folder(recipe), "static": static}
    found = Clauses(job, dataclasses.replace(setup, graph_folder=folder))
    found._module = SimpleNamespace(**{"build": lambda _: Faulty(setup, fault)} | module)
    found.build()
    return found


def test_the_other_clauses_can_break_or_be_lacking(pool, tmp_path):
    versions = Environment(versions={"y": "1"})
    found = clauses(pool, static=True, folder=tmp_path, environment=lambda *_: versions)
    for clause, message in (
        (found.environment, "under 'x'"),
        (found.device, "accepts the device"),
        (found.taps, "is a rehearsal"),
        (found.float64, "is float32 in float64"),
        (lambda: clauses(pool, build=lambda _: object()), "has no `load`"),
    ):
        with pytest.raises(Broken, match=message):
            clause()
    with pytest.raises(Unavailable, match="graph_folder"):
        found.graphs()
    with pytest.raises(Unavailable, match="lack the gradients of relu"):
        clauses(pool, tapping(lambda taps: taps.gradients.pop("relu"))).taps()


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"name": "static"}, "the suite's own markers"),
        ({"name": "my backend"}, "in a pytest marker"),
        ({"axes": ("rank",)}, "Did you mean `ranks`"),
        ({"targets": [Target("a")]}, "not a tuple"),
        ({"targets": ("a",)}, "at least one `conformance.Target`"),
        ({"targets": (Target("a"), Target("a"))}, "two targets"),
        ({"targets": (Target("a", agrees_with="b"),)}, "no other mode `b`"),
    ],
)
def test_a_mistake_in_a_declaration_is_named(changes, message):
    right = Adapter(name="x", targets=(Target("a"),), module="x", requires="x", install="")
    assert not list(_problems(right))
    assert message in next(_problems(dataclasses.replace(right, **changes)))
