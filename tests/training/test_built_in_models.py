"""A model is a value, and an operator one file: the MLP and its GELU go through every check."""

import sys
import venv
from pathlib import Path

import numpy as np
import pytest

from conformance._core.errors import CannotJudge
from conformance._io.recipes import load_recipe
from conformance._io.targets import REFERENCE
from conformance._runtime.progress import Progress
from conformance._runtime.settings import make_settings
from conformance._search.trial import Trials
from conformance._spec.operators import all_operators
from conformance._training.checker import every_step
from conformance._training.pool import Pool
from support import MLP, conformance, diagnosed, resident, sabotaged, shell_script

TANH_FOR_EXACT = """
import torch
gelu = torch.nn.functional.gelu
torch.nn.functional.gelu = lambda x, approximate="none": gelu(x, approximate="tanh")
"""


@pytest.fixture
def recipe(tmp_path):
    (path := tmp_path / "mlp.toml").write_text(MLP)
    return path


@pytest.mark.parametrize("target", ["paddle_static", "oneflow_static"])
def test_it_conforms(tmp_path, recipe, target):
    status, document = diagnosed(tmp_path, target, recipe=recipe)
    assert (status, document["verdict"]) == (0, "conforms")


def test_a_wrong_gelu_is_replayed_and_explained(tmp_path, recipe):
    status, document = diagnosed(tmp_path, "torch_dynamic", fault=TANH_FOR_EXACT, recipe=recipe)
    first = document["findings"][0]
    assert (status, first["step"], first["phase"], first["where"]) == (1, 0, "forward", "gelu")
    assert first["cause"] == "GELU is tanh's approximation, not exact"


def test_the_search_names_the_same_cause(tmp_path):
    python, gelu = sabotaged(tmp_path, "torch", TANH_FOR_EXACT), all_operators()["gelu"]
    case = gelu.simplest.but(values="normal", width=9)
    with resident("torch_dynamic", tmp_path, f"torch={python}") as worker:
        trials = Trials(worker, gelu, [])
        assert not trials.run(case.but(approximate="tanh")).faults
        assert trials.cause(case, trials.run(case)) == "GELU is tanh's approximation, not exact"


def test_an_adapter_that_lacks_the_model_is_skipped_with_the_reason(recipe):
    result = conformance("diagnose", recipe, "--target", "chainer_dynamic")
    assert "the chainer adapter lacks the model `mlp`" in result.stderr


def test_another_models_key_is_refused(recipe):
    recipe.write_text(MLP.replace("[model]", "[model]\nbn_eps = 1e-3"))
    with pytest.raises(CannotJudge, match=r'`model\.bn_eps` has no effect.*"resnet50"'):
        load_recipe(str(recipe))


def test_a_worker_needs_only_numpy(tmp_path, recipe, monkeypatch):
    venv.create(bare := tmp_path / "bare", symlinks=True)
    packages = bare / "lib" / "python{}.{}".format(*sys.version_info) / "site-packages"
    for part in Path(np.__file__).parents[1].glob("numpy*"):
        (packages / part.name).symlink_to(part)
    script = f'touch {tmp_path}/ran; exec {bare}/bin/python -I "$@"'
    monkeypatch.setattr(sys, "executable", str(shell_script(tmp_path / "python", script)))
    with Pool(make_settings(threads=1), Progress(None)) as pool:
        info = pool.run(every_step(REFERENCE, load_recipe(str(recipe)), "float32")).info
    assert (tmp_path / "ran").exists()
    assert (info.replay.steps, info.replay.findings, info.graph.findings) == ([0, 1], [], [])
