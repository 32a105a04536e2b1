"""Files that the release wrote are read, and give the results that they gave."""

import json
import shutil
import subprocess
import zipfile
from xml.etree import ElementTree

import pytest
from holding import LIVE, PROSE, again, assert_kept, bring, read, recorded
from recording import (
    MODEL_GOLDENS,
    MODELS,
    RELEASED,
    digest_exports,
    digest_goldens,
    rebuild_checkpoint,
    write_faulty_python,
)

from support import CLONE, conformance, python_for

SLOW = pytest.mark.slow
DIGESTS = read(RELEASED / "digests.json")
TIMED = {"median_seconds", "quartile_seconds", "build_seconds", "compile_seconds", "samples"}


@pytest.mark.parametrize("name", DIGESTS["goldens"])
def test_a_shipped_golden_has_the_released_numbers(name):
    assert_kept(DIGESTS["goldens"][name], digest_goldens(CLONE / "golden" / name)["."])


@pytest.mark.parametrize("recipe", ["export/recipe.toml", pytest.param("smoke.toml", marks=SLOW)])
def test_a_recipe_gives_the_same_inputs(tmp_path, recipe):
    result = conformance("export", RELEASED / recipe, "--out", "export", "--json", cwd=tmp_path)
    assert_kept(recorded("export")["output"], json.loads(result.stdout))
    assert digest_exports(tmp_path / "export") == DIGESTS["export"]
    written = (tmp_path / "export" / "recipe.toml").read_text().splitlines()
    assert set((RELEASED / "export" / "recipe.toml").read_text().splitlines()) <= set(written)


def test_compare_holds_a_run_to_a_golden(tmp_path):
    bring(tmp_path, "run", "golden")
    assert_kept(*again("compare", tmp_path, "--golden-dir", "golden"), PROSE)


def test_compare_reads_a_log_without_its_run(tmp_path):
    shutil.copy(RELEASED / "run" / "reference" / "log.jsonl", tmp_path)
    assert_kept(*again("compare-log", tmp_path), PROSE)


@pytest.mark.parametrize("form", ["html", "junit"])
def test_report_merges_results(tmp_path, form):
    bring(tmp_path, "reports", "run")
    old, new = again(f"report-{form}", tmp_path, "--html", "all.html")
    for document in (old, new):
        for result in document["results"]:
            # A run's result names the version that reads it.
            del result["environment"]["train-conformance"]
    assert_kept(old, new, PROSE)
    assert "eps is 0.01; the recipe says 1e-5" in (tmp_path / "all.html").read_text()


def test_a_checkpoint_resumes(tmp_path):
    bring(tmp_path, "run")
    folder = tmp_path / "run" / "reference"
    assert conformance("export", "smoke", "--seed=2", "--out", tmp_path / "other").returncode == 0
    rebuild_checkpoint(folder, tmp_path / "other" / "weights.safetensors")
    log = (folder / "log.jsonl").read_text()
    old, new = again("resume", tmp_path)
    assert_kept(old, new, LIVE)
    before, now = old["runs"][0]["losses"], new["runs"][0]["losses"]
    assert now[:3] == before[:3]
    # The fourth loss shows the weights and the position in the data; the fifth, the velocities.
    assert now[3] == pytest.approx(before[3], abs=1e-3)
    assert now[4] == pytest.approx(before[4], abs=1e-2)
    longer = (folder / "log.jsonl").read_text()
    assert longer.startswith(log)
    added = map(json.loads, longer.removeprefix(log).splitlines())
    assert [x["step"] for x in added if x["kind"] == "step"] == [3, 4]
    for path in tmp_path.rglob("*.safetensors"):
        path.unlink()


@SLOW
def test_a_model_golden_and_a_divergence_list_judge_a_port(tmp_path):
    python_for("paddle")
    shutil.copy(MODELS / "small_paddle.py", tmp_path)
    goldens = shutil.copytree(MODEL_GOLDENS, tmp_path / "model-goldens")
    # The changed words tell this list from the shipped one.
    listed = (RELEASED / "golden" / "divergences.toml").read_text()
    (goldens / "divergences.toml").write_text(
        listed.replace("variance is biased", "variance is OLD")
    )
    old, new = again("diagnose-model-golden", tmp_path)
    assert_kept(json.loads(json.dumps(old).replace("is biased", "is OLD")), new, LIVE)
    assert new["pairing"]["layers"] == old["pairing"]["layers"]


@SLOW
def test_a_pin_is_kept_on_another_platform_and_binds_on_its_own(tmp_path):
    python_for("torch")
    bring(tmp_path, "golden")
    path = tmp_path / "golden" / "smoke" / "torch_dynamic.json"
    file = read(path)
    [old] = file["pins"]
    old["platform"]["cpu"] = "another"
    path.write_text(json.dumps(file))
    suite = ("test", "-m", "torch_dynamic", "--golden-dir", "golden", "--threads=1")
    flags = ("-k", "smoke and (precision or pin)", "--update-golden", "--junitxml", "suite.xml")
    result = conformance(*suite, *flags, cwd=tmp_path)
    assert result.returncode == 0, result.stdout
    assert_kept(properties(RELEASED / "reports" / "suite.xml"), properties(tmp_path / "suite.xml"))
    pins = read(path)["pins"]
    assert old in pins
    [new] = [x for x in pins if x != old]
    assert_kept(old, new, LIVE | {"eval_losses"})
    # With one key more or less, a released pin would match no platform. Capitals are variables.
    assert {x for x in new["platform"] if x.islower()} == set(filter(str.islower, old["platform"]))

    # The released entry, as if it were made here, with a loss that no rounding explains.
    old |= {"platform": new["platform"], "versions": new["versions"]}
    old["losses"][0] += 0.5
    path.write_text(json.dumps(file))
    result = conformance(*suite, "-k", "smoke and pin", "--report", "pin.html", cwd=tmp_path)
    assert result.returncode == 1, result.stdout
    [row] = json.loads(conformance("report", tmp_path / "pin.html", "--json").stdout)["results"]
    assert (row["check"], row["status"], row["findings"][0]["step"]) == ("pin", "differs", 0)


def properties(path):
    """Each test's JUnit properties, with the values of those that say which test it is."""
    naming = ("target", "recipe", "check", "dtype")
    return {
        case.get("name"): {
            x.get("name"): x.get("name") in naming and x.get("value") for x in case.iter("property")
        }
        for case in ElementTree.parse(path).iter("testcase")
    }


@SLOW
def test_a_fault_is_diagnosed_as_before_and_its_case_runs_under_either_script(tmp_path):
    right = python_for("torch")
    wrong = write_faulty_python(tmp_path, right)
    old, new = again("diagnose-fault", tmp_path)
    assert_kept(old, new, LIVE | {"allowed"})
    with zipfile.ZipFile(RELEASED / "reproducer.zip") as file:
        file.extractall(folder := tmp_path / "old")
    assert_kept(read(folder / "case.json"), read(tmp_path / "case" / "case.json"), {"title"})
    today = shutil.copy(tmp_path / "case" / "reproduce.py", folder / "today.py")
    for python, script, status, word in (
        (wrong, folder / "reproduce.py", 1, "differs"),
        (wrong, today, 1, "differs"),
        (right, today, 0, "agrees"),
    ):
        result = subprocess.run([python, script], capture_output=True, text=True, cwd=tmp_path)
        assert result.returncode == status, result.stdout + result.stderr
        assert result.stdout.splitlines()[-1].startswith(word)


@SLOW
def test_bench_compares_with_a_baseline(tmp_path):
    python_for("torch")
    bring(tmp_path, "baseline.json")
    old, new = again("bench", tmp_path)
    assert_kept(old, new, LIVE | TIMED | {"warm_up", "peak_memory_bytes", "operators", "change"})
    [baseline], [timing] = read(RELEASED / "baseline.json")["timings"], new["timings"]
    assert timing["change"]["word"] in ("same", "unclear", "slower", "faster")
    for key in ("median_seconds", "compile_seconds", "peak_memory_bytes"):
        assert timing["change"][key] == baseline[key]
