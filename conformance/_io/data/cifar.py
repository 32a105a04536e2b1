"""CIFAR-10, in its Python and its binary version."""

import re
from pathlib import Path

from conformance._core.errors import CannotJudge
from conformance._io.data.catalogue import Catalogue, Split
from conformance._io.files import check_size
from conformance._io.pickles import Damaged, as_array, as_text, unpickle

_SHAPE = (3, 32, 32)
_PIXELS = 3 * 32 * 32
_CLASSES = 10
_MAX_PICKLE_BYTES = 2**28
_NAME = re.compile(r"(data_batch_\d+|test_batch)(\.bin)?", re.IGNORECASE)
_AGAIN = "Download or copy the file again."


def recognises(path: Path) -> bool:
    return _NAME.fullmatch(path.name) is not None


def read(files: list[Path], catalogue: Catalogue) -> None:
    binary = [path for path in files if path.suffix]
    catalogue.kind = f"CIFAR-10 ({'binary' if binary else 'Python'})"
    files = binary or files
    training = [path for path in files if path.name.lower().startswith("data")]
    if 0 < len(training) < 5:
        catalogue.notes.append(f"only {len(training)} of the 5 training files are there")
    for path in files:
        split: Split = "train" if path in training else "eval"
        (_read_binary if binary else _read_pickle)(path, split, catalogue)


def _read_binary(path: Path, split: Split, catalogue: Catalogue) -> None:
    with path.open("rb") as file:
        while record := file.read(1 + _PIXELS):
            place = f"{path}, offset {file.tell() - len(record)}"
            if len(record) <= _PIXELS:
                raise CannotJudge(
                    f"{place}: the record is truncated, with {len(record)} of {1 + _PIXELS} "
                    f"bytes. {_AGAIN}"
                )
            _add(catalogue, split, record[0], record[1:], place)
        if not file.tell():
            raise CannotJudge(f"{path} is empty. {_AGAIN}")


def _read_pickle(path: Path, split: Split, catalogue: Catalogue) -> None:
    check_size(path, path.stat().st_size, _MAX_PICKLE_BYTES)
    with path.open("rb") as file:
        try:
            batch = unpickle(file)
            batch = {as_text(k): x for k, x in batch.items()} if isinstance(batch, dict) else {}
            pixels, listed = as_array(batch.get("data")), as_array(batch.get("labels"))
        except Damaged as error:
            raise CannotJudge(
                f"{path}, offset {file.tell()}: it is truncated or damaged ({error}). {_AGAIN}"
            ) from None
    labels = batch.get("labels") if listed is None else listed.tolist()
    if (
        pixels is None
        or not isinstance(labels, list)
        or (pixels.dtype.name, pixels.shape) != ("uint8", (len(labels), _PIXELS))
        or any(type(label) is not int for label in labels)
    ):
        raise CannotJudge(
            f"{path} is no CIFAR-10 batch: it should hold `data`, uint8 [N, {_PIXELS}], and N "
            f"whole `labels`. {_AGAIN}"
        )
    for row, label in enumerate(labels):
        _add(catalogue, split, label, pixels[row].tobytes(), f"{path}, row {row}")


def _add(catalogue: Catalogue, split: Split, label: int, pixels: bytes, place: str) -> None:
    if label >= _CLASSES:
        raise CannotJudge(f"{place}: the label {label} is out of range for CIFAR-10. {_AGAIN}")
    catalogue.add_pixels(split, label, pixels, _SHAPE, place)
