"""Where each image of a data set lies. It is kept on disk, so memory does not grow with it."""

import hashlib
import os
import sqlite3
import tempfile
import threading
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from conformance._core.contract import Array
from conformance._core.errors import CannotJudge
from conformance._core.text import one_line, some
from conformance._io.guard import protect

Split = Literal["train", "eval"]
ImageShape = tuple[int, int, int]
_Span = tuple[Path | str, int, int]
"""A file, an offset and a size. "" is the file of raw pixels, and a size of -1 the whole file."""

MAX_IMAGE_BYTES = 2**27
_MAX_CLASSES_SHOWN = 20
EVAL_NAMES = ("val", "valid", "validation", "test")
"""Names of a validation set, in order of preference."""


@dataclass(frozen=True)
class Sample:
    place: str
    """For messages: a file, and a line or an offset."""
    label: int
    content: bytes
    shape: ImageShape | None
    """The shape of raw pixels, channels first. None if `content` is an encoded image."""


class Catalogue:
    """Readers fill it. After that, any thread may ask it for samples."""

    def __init__(self, classes: int) -> None:
        self.kind = ""
        self.counts: Counter[Split] = Counter()
        self.notes: list[str] = []
        self.class_names: list[str] = []
        self._labels: set[int] = set()
        self.mean: Array | None = None
        """A mean image, [3, 256, 256]."""
        self._classes = classes
        self._digest = hashlib.sha256()
        self._shape: dict[Split, ImageShape] = {}
        # Both files are nameless, so even a killed process leaves neither behind.
        self._pixels = tempfile.TemporaryFile()  # noqa: SIM115
        self._index = sqlite3.connect("", check_same_thread=False)
        self._lock = threading.Lock()
        self._index.execute(
            "CREATE TABLE sample (split, number, label, file, start, size, place, "
            "PRIMARY KEY (split, number)) WITHOUT ROWID"
        )

    def close(self) -> None:
        self._index.close()
        self._pixels.close()

    def fingerprint(self) -> str:
        """A digest of the training labels, and of the file names or raw pixels."""
        return self._digest.hexdigest()[:16]

    def describe_classes(self) -> str:
        """The training set's classes, for a message."""
        labels = sorted(self._labels)
        if self.class_names:
            shown = [f"{label} = {one_line(x)}" for label, x in enumerate(self.class_names)]
        elif labels == list(range(len(labels))) and len(labels) > 2:
            return f"{len(labels)} classes: 0 to {labels[-1]}"
        else:
            shown = list(map(str, labels))
        return f"{len(shown)} class{'es' * (len(shown) != 1)}: {some(shown, _MAX_CLASSES_SHOWN)}"

    def add_file(self, split: Split, label: int, path: Path | str, line: str = "") -> None:
        """`line` says where the file was listed."""
        protect([path])
        name = os.fsencode(os.path.basename(path))
        self._add(split, label, name, (path, 0, -1), f"{line}: {path}" if line else str(path))

    def add_span(
        self, split: Split, label: int, path: Path, start: int, size: int, place: str
    ) -> None:
        """An encoded image inside a larger file."""
        self._add(split, label, os.fsencode(path.name), (path, start, size), place)

    def add_pixels(
        self, split: Split, label: int, pixels: bytes, shape: ImageShape, place: str
    ) -> None:
        self._shape[split] = shape
        self._add(split, label, pixels, ("", self._pixels.tell(), len(pixels)), place)
        self._pixels.write(pixels)

    def sample(self, split: Split, number: int) -> Sample:
        with self._lock:
            query = "SELECT * FROM sample WHERE split = ? AND number = ?"
            *_, label, file, start, size, place = self._index.execute(
                query, (split, number)
            ).fetchone()
            if not file:
                self._pixels.seek(start)
                content = self._pixels.read(size)
                return Sample(os.fsdecode(place), label, content, self._shape[split])
        try:
            with open(file, "rb") as opened:
                if size < 0 and os.fstat(opened.fileno()).st_size > MAX_IMAGE_BYTES:
                    raise OSError(0, f"it is over the limit of {MAX_IMAGE_BYTES // 2**20} MiB")
                opened.seek(start)
                return Sample(os.fsdecode(place), label, opened.read(size), None)
        except OSError as error:
            where = one_line(os.fsdecode(place))
            raise CannotJudge(f"cannot read {where}: {error.strerror}.") from None

    def _add(self, split: Split, label: int, identity: bytes, span: _Span, place: str) -> None:
        if not 0 <= label < self._classes:
            fix = "Labels count from 0: correct it" + ", or raise --classes" * (label > 0)
            raise CannotJudge(
                f"{place}: the label {label} is out of range for {self._classes} classes. {fix}."
            )
        if split == "train":
            self._digest.update(b"%d:%d:%b" % (label, len(identity), identity))
        row = split, self.counts[split], label, os.fsencode(span[0]), *span[1:], os.fsencode(place)
        try:
            self._index.execute("INSERT INTO sample VALUES (?, ?, ?, ?, ?, ?, ?)", row)
        except sqlite3.Error as error:
            raise CannotJudge(
                f"cannot write the data set's index: {error}. Set TMPDIR to another place."
            ) from None
        self.counts[split] += 1
        if split == "train":
            self._labels.add(label)

    def require_classes(self, count: int, where: Path) -> None:
        """Refuse a data set that has more classes than the model."""
        if count > self._classes:
            raise CannotJudge(
                f"{where} has {count} classes, so its labels are out of range for the model's "
                f"{self._classes}. Pass --classes {count}."
            )
