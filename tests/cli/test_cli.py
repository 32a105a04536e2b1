import json
import subprocess
import sys

import numpy as np
import pytest
from safetensors.numpy import load_file

from conformance._io.recipes import load_recipe
from conformance._io.runs.run import load_run
from conformance._io.targets import all_adapters
from conformance._spec.models.resnet50 import RESNET50
from support import MLP, SMOKE, conformance, shell_script


def test_help_imports_nothing_heavy():
    script = "import sys, conformance._cli; sys.exit(bool({'numpy', 'pytest'} & set(sys.modules)))"
    assert subprocess.run([sys.executable, "-c", script]).returncode == 0


def test_a_bug_of_our_own_is_never_reported_as_a_difference():
    script = "import conformance._cli as x; x.doctor.callback = lambda **_: 1 / 0; x.main()"
    words = [sys.executable, "-c", script, "doctor", "--json"]
    result = subprocess.run(words, capture_output=True, text=True)
    assert (result.returncode, json.loads(result.stdout)["verdict"]) == (2, "inconclusive")
    assert "train-conformance itself failed" in result.stderr


def test_export(tmp_path):
    result = conformance("export", "smoke", "--out", tmp_path / "out", "--json")
    assert json.loads(result.stdout)["recipe_digest"] == SMOKE.digest
    weights = load_file(tmp_path / "out" / "weights.safetensors")
    batches = load_file(tmp_path / "out" / "batches.safetensors")
    assert {name: x.shape for name, x in weights.items()} == RESNET50.shapes(1000, 1)
    assert (batches["images"].shape, batches["labels"].shape) == ((3, 4, 3, 40, 40), (3, 4))
    assert load_recipe(str(tmp_path / "out" / "recipe.toml")) == SMOKE


def test_run_saves_each_target_and_goes_on_after_a_crash(tmp_path, run64):
    python = shell_script(tmp_path / "python", "exit 3")
    targets = ("--target", "torch_dynamic", "--target", "reference", f"--python=torch={python}")
    result = conformance("run", "smoke", *targets, "--out", tmp_path, "--json")
    assert result.returncode == 2
    assert [run["status"] for run in json.loads(result.stdout)["runs"]] == [2, 0]
    saved = load_run(tmp_path / "reference")
    assert saved.info.losses == pytest.approx(run64.info.losses, rel=1e-9)
    assert saved.tensors["logits"].shape == (2, 4, 1000)


def test_a_nan_loss_is_a_difference_and_stays_valid_json(tmp_path):
    wild = MLP.replace("0.01", "1e6").replace("steps = 2", "steps = 9")
    (tmp_path / "wild.toml").write_text(wild)
    flags = ("--target", "reference", "--dtype", "float32", "--out", tmp_path, "--json")
    result = conformance("run", tmp_path / "wild.toml", *flags)
    assert result.returncode == 1
    assert json.loads(result.stdout, parse_constant=pytest.fail)["runs"][0]["losses"][-1] == "nan"
    assert np.isnan(load_run(tmp_path / "reference").info.losses[-1])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (
            ("run", "smoke", "--target", "padle_static", "--out", "x"),
            "Did you mean `paddle_static`",
        ),
        (("diagnose", "smok", "--target", "reference"), "Did you mean `smoke`"),
        (("export", "smoke"), "Missing option '--out'"),
    ],
)
def test_bad_input_exits_2_with_one_json_document(tmp_path, arguments, message):
    result = conformance(*arguments, "--json", cwd=tmp_path)
    assert result.returncode == 2
    assert message in json.loads(result.stdout)["error"]
    assert "Traceback" not in result.stderr
    assert not list(tmp_path.iterdir())


def test_doctor_says_why_a_target_is_not_usable(tmp_path):
    python = shell_script(tmp_path / "python", "echo broken build; exit 1")
    flags = (f"--python={name}={python}" for name in (x.name for x in all_adapters()))
    result = conformance("doctor", *flags, "--json")
    targets = {row["target"]: row for row in json.loads(result.stdout)["targets"]}
    assert result.returncode == 2
    assert len(targets) == 17
    assert targets["reference"]["usable"]
    assert "broken build" in targets["oneflow_static"]["reason"]


def test_a_quick_doctor_finds_frameworks_without_importing_them(tmp_path):
    (tmp_path / "torch").mkdir()
    (tmp_path / "torch" / "__init__.py").write_text("raise SystemExit('imported')")
    with_torch = shell_script(tmp_path / "a", f'PYTHONPATH={tmp_path} exec {sys.executable} "$@"')
    without = shell_script(tmp_path / "b", f'exec {sys.executable} -S "$@"')
    flags = [f"--python={x.name}={without}" for x in all_adapters() if x.name != "torch"]
    for python, status in ((with_torch, 0), (without, 2)):
        result = conformance("doctor", "--quick", *flags, f"--python=torch={python}", "--json")
        rows = {row["framework"]: row for row in json.loads(result.stdout)["frameworks"]}
        assert result.returncode == status
        assert rows["torch"].get("folder") == (None if status else str(tmp_path / "torch"))
        assert "has no paddle. Install it there" in rows["paddle"]["reason"]
