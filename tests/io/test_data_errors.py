"""Bad data is reported with its place, and never dropped or run."""

import contextlib
import io
import os
import pickle
import random
import shutil
import tarfile
from pathlib import Path

import numpy as np
import pytest

import data_files as files
from conformance._core.errors import CannotJudge
from conformance._io.data import archives
from data_files import LABELS, PIXELS, WRITERS, encoded, put, read_all

PICTURE = encoded(PIXELS["eval"][0])
BINARY, PYTHON = "cifar-10-batches-bin/data_batch_2.bin", "cifar-10-batches-py/data_batch_2"
JPEG = "train/1 类/图 3.JPEG"


def cut(content):
    return content[:-20]


def line(text):
    return lambda content: content + b"\n" + (text.encode() if isinstance(text, str) else text)


@pytest.mark.parametrize(
    ("write", "name", "spoil", "message"),
    [
        (files.cifar_binary, BINARY, cut, "2.bin, offset 3073: the record is truncated"),
        (files.cifar_binary, BINARY, lambda x: b"\x0a" + x[1:], "offset 0: the label 10 is out"),
        (files.cifar_binary, BINARY, lambda x: b"", "2.bin is empty"),
        (files.cifar_python, PYTHON, cut, r"batch_2, offset \d+: it is truncated"),
        (files.cifar_python, PYTHON, lambda x: pickle.dumps([1]), "batch_2 is no CIFAR-10"),
        (files.idx, "t10k-images-idx3-ubyte", cut, "ubyte, offset 2064: it is truncated"),
        (files.idx, "train-images-idx3-ubyte.gz", cut, r"gz, offset \d+: it is truncated"),
        (files.idx, "t10k-images-idx3-ubyte", lambda x: x + b"\0", "more than the 3 records"),
        (files.idx, "t10k-labels-idx1-ubyte", lambda x: x[:-1] + b"\xff", "offset 10: the label"),
        (files.idx, "t10k-labels-idx1-ubyte", lambda x: files.idx_bytes([1]), "has 1 labels"),
        (files.idx, "t10k-labels-idx1-ubyte", None, "has no labels"),
        (files.idx, "t10k-labels-idx1-ubyte", lambda x: b"<html>", "offset 0: it is no IDX"),
        (files.ofrecord, "val/part-0", cut, r"part-0, offset \d{4}: the record is truncated"),
        (files.ofrecord, "val/part-0", lambda x: files.record(PICTURE, -1), "label -1 is out"),
        (files.ofrecord, "val/part-0", lambda x: files.record(b"x", 1), "offset 0: the image"),
        (files.ofrecord, "val/part-0", lambda x: files.record(PICTURE, 1, key="y"), "has 'y'"),
        (files.ofrecord, "val/part-0", lambda x: x[:8] + b"\xff" + x[9:], "0: the record is dam"),
        (files.class_folders, JPEG, lambda x: x[:999], "图 3.JPEG: the image is unreadable"),
        (files.class_folders, JPEG, lambda x: b"", "图 3.JPEG: .* it is empty"),
        (files.class_folders, "val/other/x.png", lambda x: PICTURE, "x.png has no class"),
        (files.class_folders, "train/x.png", lambda x: PICTURE, "x.png has no class"),
        (files.lists, "train.txt", line("gone.jpg 1"), "line 12: there is no file 'gone.jpg'"),
        (files.lists, "train.txt", line(f"my images/{JPEG} 102"), "line 12: .* 102 is out"),
        (files.lists, "train.txt", line(f"my images/{JPEG} cat"), "line 12: .* whole number"),
        (files.lists, "train.txt", line("图 1".encode("gbk") + b"\xff"), "line 12, is not UTF-8"),
        (files.lists, "train.txt", line("x" * 9000), "line 12, is over the limit"),
        (files.lists, "val.txt", lambda x: b"\n", "val.txt lists no images"),
        (files.lists, f"my images/{JPEG}", lambda x: b"x", "line 4: .*JPEG: the image is unr"),
        (files.lists, "mean.bin", lambda x: bytes(12), "mean.bin should be .* it has 12 bytes"),
        (files.flowers, "setid.mat", cut, r"setid.mat, offset \d+: it is truncated"),
        (files.flowers, "setid.mat", None, "has no setid.mat"),
        (files.flowers, "jpg/image_00005.jpg", None, "image_00005.jpg in `trnid`, but there is no"),
    ],
)
def test_bad_data_is_named_with_its_place(tmp_path, write, name, spoil, message):
    path = write(tmp_path) / name
    if spoil:
        put(path, spoil(path.read_bytes() if path.exists() else b""))
    else:
        path.unlink()
    with pytest.raises(CannotJudge, match=message):
        read_all(tmp_path, classes=102)


def test_flowers_count_their_labels_from_one(tmp_path):
    with pytest.raises(CannotJudge, match="entry 2: the label 0 is out of range"):
        read_all(files.flowers(tmp_path, [1, 0] + [1] * 12))


def test_too_many_classes_name_the_flag(tmp_path):
    with pytest.raises(CannotJudge, match="Pass --classes 3"):
        read_all(files.class_folders(tmp_path), classes=2)


def test_what_is_no_data_set_is_refused(tmp_path):
    files.idx(tmp_path / "two" / "a")
    files.idx(tmp_path / "two" / "b")
    put(tmp_path / "flat" / "x.png", PICTURE)
    for name, message in (
        ("absent", "there is no data set"),
        ("flat", "holds no data set"),
        ("flat/x.png", "is no data set"),
        ("two", "Name one data set"),
    ):
        with pytest.raises(CannotJudge, match=message):
            read_all(tmp_path / name)


def test_missing_files_of_a_series_are_said(tmp_path):
    (files.cifar_binary(tmp_path / "a") / BINARY).unlink()
    (files.ofrecord(tmp_path / "b") / "train" / "part-00000").unlink()
    assert "only 4 of the 5" in read_all(tmp_path / "a")[2][0]
    assert "part 0 is missing" in read_all(tmp_path / "b")[2][0]


def test_a_pickle_runs_nothing(tmp_path):
    class Payload:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    put(files.cifar_python(tmp_path / "data") / PYTHON, pickle.dumps({"data": Payload()}))
    with pytest.raises(CannotJudge, match="no CIFAR-10 batch"):
        read_all(tmp_path / "data")
    assert not (tmp_path / "ran").exists()


def test_an_archive_is_named_and_must_be_whole(tmp_path, monkeypatch):
    root = files.cifar_binary(tmp_path / "data")
    whole = Path(shutil.make_archive(tmp_path / "whole", "tar", root))
    with tarfile.open(whole) as tar:
        last = tar.getmembers()[-1].offset
    with pytest.raises(CannotJudge, match=r"cut\.tar is truncated"):
        read_all(put(tmp_path / "cut.tar", whole.read_bytes()[:last]))
    put(root / BINARY, b"\1")
    with pytest.raises(CannotJudge, match=f"bad.zip/{BINARY}, offset 0"):
        read_all(Path(shutil.make_archive(tmp_path / "bad", "zip", root)))
    monkeypatch.setattr(archives, "MAX_BYTES", 1000)
    with pytest.raises(CannotJudge, match="Unpack it yourself"):
        read_all(whole)


def test_an_archive_writes_nothing_outside_its_folder(tmp_path):
    with tarfile.open(tmp_path / "up.tar", "w") as tar:
        tar.addfile(tarfile.TarInfo(f"../../..{tmp_path}/escaped"), io.BytesIO())
    with pytest.raises(CannotJudge, match="lies outside it"):
        read_all(tmp_path / "up.tar")
    assert not (tmp_path / "escaped").exists()


@pytest.mark.parametrize("write", WRITERS)
def test_any_damage_gives_a_message_or_every_image(tmp_path, write):
    chance, root = random.Random(5), write(tmp_path)
    paths = sorted(x for x in root.rglob("*") if x.is_file())
    tables = [x for x in paths if x.suffix.lower() not in (".jpg", ".jpeg")] or paths
    for _ in range(60):
        path = chance.choice(tables)
        original = path.read_bytes()
        damaged = np.frombuffer(original, np.uint8).copy()
        damaged[chance.randrange(min(len(damaged), 300))] = chance.choice([0, 127, 128, 255])
        path.write_bytes(damaged.tobytes())
        with contextlib.suppress(CannotJudge):
            labels = read_all(root)[1]
            # A MATLAB file has no checksum, and may truly list fewer.
            assert write is files.flowers or len(labels["train"]) == len(LABELS["train"])
        path.write_bytes(original)
