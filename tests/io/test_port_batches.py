"""A user's own batches, from files."""

import numpy as np
import pytest
import safetensors.numpy

from conformance._core.errors import CannotJudge
from conformance._port.files.batches import checked, read_batches
from data_files import class_folders
from support import MLP, conformance, one_step

BATCH = {"ids": np.array([[1, 2]], np.int32), "mask": np.array([[True, False]]), "x": np.ones(2)}
SAVERS = {
    "plain.npz": lambda path, x: np.savez(path, **x),
    "small.npz": lambda path, x: np.savez_compressed(path, **x),
    "batch.safetensors": lambda path, x: safetensors.numpy.save_file(x, path),
}


@pytest.mark.parametrize("name", SAVERS)
def test_a_file_is_one_batch_and_a_cut_one_is_refused(tmp_path, name):
    SAVERS[name](path := tmp_path / name, BATCH)
    [batch] = checked(read_batches(path), name)
    assert {k: x.tolist() for k, x in batch.items()} == {k: x.tolist() for k, x in BATCH.items()}
    assert [batch[x].dtype.name for x in BATCH] == ["int64", "bool", "float32"]
    path.write_bytes(path.read_bytes()[:-9])
    with pytest.raises(CannotJudge, match="is damaged"):
        read_batches(path)


def test_an_export_of_tokens_has_a_batch_for_each_step(tmp_path):
    assert conformance("export", "gpt2", "--out", tmp_path).returncode == 0
    shapes = dict.fromkeys(("input_ids", "attention_mask", "labels"), (8, 24))
    batches = read_batches(tmp_path / "batches.safetensors")
    assert [{k: x.shape for k, x in batch.items()} for batch in batches] == [shapes] * 10


def test_an_export_of_images_has_its_short_batch_without_the_padding(tmp_path):
    recipe, data = one_step(tmp_path, 6, text=MLP), class_folders(tmp_path / "data")
    flags = ("--data", data, "--epochs=1", "--out", tmp_path / "out")
    assert conformance("export", recipe, *flags).returncode == 0
    batches = read_batches(tmp_path / "out" / "batches.safetensors")
    assert [(len(x["images"]), len(x["labels"]), len(x)) for x in batches] == [(6, 6, 2), (4, 4, 2)]


def test_a_pickle_is_never_loaded(tmp_path):
    np.savez(path := tmp_path / "a.npz", x=np.array([{}], object))
    with pytest.raises(CannotJudge, match="holds no arrays"):
        read_batches(path)


def test_a_file_is_limited_by_what_it_unpacks_to(tmp_path, monkeypatch):
    monkeypatch.setattr("conformance._port.files.batches._MOST_BYTES", 2**20)
    np.savez_compressed(path := tmp_path / "a.npz", x=np.zeros(2**18))
    with pytest.raises(CannotJudge, match="over the limit of 1 MiB"):
        read_batches(path)


@pytest.mark.parametrize(
    ("batches", "message"),
    [
        ([], "gives no arrays"),
        ([BATCH] * 17, "limit of 16 batches"),
        ([BATCH, {"ids": BATCH["ids"]}], "batch 1 of mine has"),
        ([{"x": np.array([np.nan])}], "`x` is empty, holds NaN"),
        ([{"x": np.array(["word"])}], "other things than numbers"),
        ([{"z": np.array([1j])}], "`z` is complex128. Give its real"),
        ([{"ids": np.array([1, 2**63], np.uint64)}], "`ids` holds 9223372036854775808, but"),
        ([BATCH | {"n": np.array(2**64 - 1, ">u8")}], "`n` holds 18446744073709551615, but"),
        ([{"x": np.array([-np.inf, 1, 1e300])}], r"`x` holds 1e\+300, but .* Scale or clip it"),
        ([BATCH, BATCH | {"x": np.array([-1e39], np.longdouble)}], "`x` holds -.* in float32"),
        ([{"x": np.array([0, 1e-300])}], "`x` holds 1e-300, but .* Scale it up"),
        ([{"x": np.array([1.2345e-44])}], "`x` holds 1.2345e-44"),
    ],
)
def test_bad_batches_are_refused(batches, message):
    with pytest.raises(CannotJudge, match=message):
        checked(batches, "mine")


def test_a_cast_that_only_rounds_is_made():
    given = {
        "ids": np.array([2**63 - 1], np.uint64),
        "mask": np.array([-np.inf, 0, np.finfo(np.float32).min], np.float64),
        "softmax": np.array([1, 1e-300]),
        "subnormal": np.array([2.0**-140], np.float32),
        "scalar": np.array(1e300),
    }
    [batch] = checked([given], "mine")
    expected = {name: x.tolist() for name, x in given.items()} | {"softmax": [1, 0]}
    assert {name: x.tolist() for name, x in batch.items()} == expected
