"""Commands print and write all that they did. Those that read files are with those files."""

import gzip
import json
import shutil

import numpy as np
import pytest
from holding import LIVE, again, assert_kept, bring, read, recorded
from recording import MODELS, RELEASED, digest_exports, shrink_checkpoint

from support import conformance, python_for

SLOW = pytest.mark.slow


def test_export(tmp_path):
    assert_kept(*again("export", tmp_path))
    assert digest_exports(tmp_path / "export") == read(RELEASED / "digests.json")["export"]


def test_an_error(tmp_path):
    old, new = again("error", tmp_path)
    assert_kept(old, new, {"error"})
    assert "missing.csv" in new["error"]


def test_run_and_the_files_that_it_writes(tmp_path):
    bring(tmp_path, "golden")
    assert_kept(*again("run", tmp_path, "--golden-dir", "golden"), LIVE)
    shrink_checkpoint(tmp_path / "run" / "reference" / "checkpoint.safetensors")
    measured = {"seconds", "memory_bytes", "peak_memory_bytes", "log_bytes", "checksum"}
    free = LIVE | measured | {"command", "data_offsets", "ts", "dur", "pid", "tid", "no operators"}
    assert_kept(written_by_run(RELEASED), written_by_run(tmp_path), free)


def written_by_run(root):
    folder = root / "run" / "reference"
    tensors = json.loads(gzip.decompress((folder / "checkpoint-header.json.gz").read_bytes()))
    with np.load(folder / "tensors.npz") as file:
        sketches = {name: [x.dtype.str, *x.shape] for name, x in file.items()}
    return {
        "run": read(folder / "run.json"),
        "log": [json.loads(x) for x in (folder / "log.jsonl").read_text().splitlines()],
        "sketches": sketches,
        "checkpoint": json.loads(tensors.pop("__metadata__")["conformance"]),
        "tensors": tensors,
        "trace": read(root / "trace.json"),
    }


@pytest.fixture(scope="module")
def diagnosis(tmp_path_factory):
    python_for("torch")
    return again("diagnose", tmp_path_factory.mktemp("diagnose"))


@SLOW
def test_diagnose(diagnosis):
    old, new = diagnosis
    checks = {x["check"] for x in old["verdicts"]}
    assert_kept(old, new | {"verdicts": [x for x in new["verdicts"] if x["check"] in checks]}, LIVE)


@SLOW
def test_diagnose_keeps_each_verdict_at_its_index(diagnosis):
    old, new = ([x["check"] for x in document["verdicts"]] for document in diagnosis)
    assert new[: len(old)] == old


@SLOW
def test_diagnose_of_a_model(tmp_path):
    python_for("torch")
    shutil.copy(MODELS / "small_torch.py", tmp_path)
    old, new = again("diagnose-model", tmp_path)
    # The trusted side runs too, and its noise is measured.
    assert_kept(old, new, LIVE | {"allowed", "expected"})
    assert new["pairing"]["layers"] == old["pairing"]["layers"]


@pytest.mark.parametrize(
    ("name", "table", "key", "found"),
    [
        ("doctor-quick", "frameworks", "framework", "installed"),
        pytest.param("doctor", "targets", "target", "usable", marks=SLOW),
    ],
)
def test_doctor(name, table, key, found):
    """Which frameworks are there depends on the machine, so a row is held to one of its kind."""
    old = recorded(name)
    result = conformance(*old["line"].split(), "--json")
    old, new = old["output"], json.loads(result.stdout)
    before, now = old.pop(table), new.pop(table)
    assert_kept(old, new)
    assert {x[key] for x in before} <= {x[key] for x in now}
    assert result.returncode == (0 if any(x[found] for x in now if x[key] != "reference") else 2)
    kinds = {False: {key: "", found: False, "reason": ""}} | {x[found]: x for x in before}
    for row in now:
        assert_kept(kinds[row[found]], row, {key, "python", "folder", "reason", "versions"})
