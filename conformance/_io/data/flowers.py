"""Oxford Flowers-102: numbered images, their labels from 1, and the official splits."""

from collections.abc import Callable
from pathlib import Path

from conformance._core.errors import CannotJudge
from conformance._io.data.catalogue import Catalogue, Split
from conformance._io.data.listing import child
from conformance._io.data.matlab import read_vectors
from conformance._io.guard import protect

LABELS, SPLITS = "imagelabels.mat", "setid.mat"
_CLASSES = 102
_KEYS: dict[Split, str] = {"train": "trnid", "eval": "valid"}


def read(folder: Path, catalogue: Catalogue, unpack: Callable[[Path], Path]) -> None:
    catalogue.kind = "Flowers-102"
    labels_path, splits_path = (_require(folder, name) for name in (LABELS, SPLITS))
    protect([labels_path, splits_path])
    labels = _whole_numbers(labels_path, "labels")
    for number, label in enumerate(labels, start=1):
        if not 1 <= label <= _CLASSES:
            raise CannotJudge(
                f"{labels_path}, entry {number}: the label {label} is out of range. "
                f"Flowers-102's go from 1 to {_CLASSES}. Download the file again."
            )
    catalogue.require_classes(max(labels, default=0), labels_path)
    images = _require(folder, "jpg", "102flowers", "102flowers.tgz", "102flowers.tar")
    images = images if images.is_dir() else unpack(images)
    images = child(images, ["jpg"]) or images
    for split, key in _KEYS.items():
        for number in _whole_numbers(splits_path, key):
            path = images / f"image_{number:05}.jpg"
            if not 1 <= number <= len(labels) or not path.is_file():
                lacks = "file" if 1 <= number <= len(labels) else f"label in {labels_path}"
                raise CannotJudge(
                    f"{splits_path} lists {path} in `{key}`, but there is no such {lacks}. "
                    "Download the data set again."
                )
            catalogue.add_file(split, labels[number - 1] - 1, path)


def _require(folder: Path, *names: str) -> Path:
    if (path := child(folder, names)) is None:
        raise CannotJudge(
            f"{folder} has no {names[0]}. Flowers-102 needs {LABELS}, {SPLITS}, and jpg/ or "
            "102flowers.tgz."
        )
    return path


def _whole_numbers(path: Path, key: str) -> list[int]:
    vectors = read_vectors(path)
    if key not in vectors or not all(float(x).is_integer() for x in vectors[key]):
        raise CannotJudge(f"{path} holds no whole numbers called `{key}`. Download it again.")
    return [int(x) for x in vectors[key]]
