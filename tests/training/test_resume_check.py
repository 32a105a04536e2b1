"""The suite's resume check, passing and failing."""

import pytest

from conformance._core.errors import Skipped
from conformance._io.recipes import load_recipe
from conformance._io.targets import find_target
from conformance._runtime.progress import Progress
from conformance._runtime.settings import make_settings
from conformance._training.checker import Checker
from conformance._training.goldens import GoldenStore
from conformance._training.pool import Pool
from conformance._training.resume_check import check_resume
from support import MLP, python_for, sabotaged

ADAM = MLP.replace("momentum = 0.9", 'name = "adam"').replace("steps = 2", "steps = 4")
ADAM += '[schedule]\nname = "step"\nperiod = 2\n'
PLANT = "from conformance_torch._optimizer import Optimizer as O\n"
PLANT += "from conformance_torch._trainer import TorchTrainer as T\n"


def resume(tmp_path, text, target, *pythons):
    (tmp_path / "own.toml").write_text(text)
    with Pool(make_settings(pythons, threads=1), Progress(None)) as pool:
        checker = Checker(pool, GoldenStore(tmp_path, pool))
        return check_resume(checker, find_target(target), load_recipe(str(tmp_path / "own.toml")))


@pytest.mark.parametrize(
    ("text", "fault", "cause"),
    [
        (MLP, "O.load = lambda *_: None", "its velocity is not the one that it was given"),
        pytest.param(
            ADAM, "f = O.set_count; O.set_count = lambda o, _: f(o, 1)", "", marks=pytest.mark.slow
        ),
    ],
    ids=["state", "count"],
)
def test_a_trainer_that_forgets_fails(tmp_path, text, fault, cause):
    python = sabotaged(tmp_path, "torch", PLANT + fault)
    first = resume(tmp_path, text, "torch_dynamic", f"torch={python}").findings[0]
    assert first.phase == "update"
    assert cause in first.cause


@pytest.mark.slow
def test_a_trainer_without_resume_is_a_skip(tmp_path):
    python = sabotaged(tmp_path, "torch", PLANT + "del T.resume")
    with pytest.raises(Skipped, match="no `resume`"):
        resume(tmp_path, MLP, "torch_dynamic", f"torch={python}")


@pytest.mark.slow
@pytest.mark.parametrize(
    "target",
    ["torch_dynamic", "paddle_dynamic", "paddle_program", "oneflow_dynamic", "oneflow_static"],
)
def test_adam_and_a_schedule_go_on(tmp_path, target):
    python_for(target.partition("_")[0])
    assert resume(tmp_path, ADAM, target).findings == []
