"""IDX files, as MNIST and Fashion-MNIST have them, gzipped or not."""

import gzip
import io
import math
import re
import struct
import zlib
from pathlib import Path

from conformance._core.errors import CannotJudge
from conformance._io.data.catalogue import Catalogue, Split
from conformance._io.data.listing import child

_NAME = re.compile(r"(.*)images([-._])idx3-ubyte(\.gz)?", re.IGNORECASE)
_MAX_SIDE = 4096
_AGAIN = "Download or copy the file again."


def recognises(path: Path) -> bool:
    return _NAME.fullmatch(path.name) is not None


def read(files: list[Path], catalogue: Catalogue) -> None:
    catalogue.kind = "IDX files"
    chosen: dict[Split, Path] = {}
    # Names are sorted, so an unpacked file comes before its .gz.
    for path in files:
        split: Split = "eval" if re.search("t10k|test|val", path.name.lower()) else "train"
        first = chosen.setdefault(split, path)
        if first.name not in (path.name, path.stem):
            raise CannotJudge(
                f"{path.parent} holds more than one data set: {first.name} and {path.name}. "
                "Give each a folder of its own."
            )
    for split, path in chosen.items():
        _read_pair(path, _labels_of(path), split, catalogue)


def _labels_of(images: Path) -> Path:
    name = _NAME.sub(r"\1labels\2idx1-ubyte", images.name).lower()
    if (path := child(images.parent, (name, f"{name}.gz"))) is None:
        raise CannotJudge(f"{images} has no labels. Put {name} or {name}.gz beside it.")
    return path


def _read_pair(path: Path, labels: Path, split: Split, catalogue: Catalogue) -> None:
    with _open(path) as image_file, _open(labels) as label_file:
        images, numbers = _IdxReader(path, image_file, 3), _IdxReader(labels, label_file, 1)
        count, height, width = images.shape
        if count != numbers.shape[0]:
            raise CannotJudge(
                f"{path} has {count} images, but {labels} has {numbers.shape[0]} labels. "
                "Use two files that belong together."
            )
        if not (0 < height <= _MAX_SIDE and 0 < width <= _MAX_SIDE):
            raise CannotJudge(
                f"{path}: images of {height} x {width} are outside the limits of 1 to "
                f"{_MAX_SIDE} px. {_AGAIN}"
            )
        for _ in range(count):
            place = f"{labels}, offset {numbers.offset}"
            catalogue.add_pixels(split, numbers.next()[0], images.next(), (1, height, width), place)
        images.require_end()
        numbers.require_end()


def _open(path: Path) -> io.BufferedIOBase:
    with path.open("rb") as file:
        # Browsers unpack a download and keep its name.
        packed = file.read(2) == b"\x1f\x8b"
    return gzip.open(path) if packed else path.open("rb")


class _IdxReader:
    """Reads one record at a time. Offsets count the unpacked bytes."""

    def __init__(self, path: Path, file: io.BufferedIOBase, dimensions: int) -> None:
        self._path, self._file, self.offset = path, file, 0
        if self._take(4) != bytes([0, 0, 8, dimensions]):
            raise CannotJudge(
                f"{path}, offset 0: it is no IDX file of bytes in {dimensions} dimensions. {_AGAIN}"
            )
        self.shape = struct.unpack(f">{dimensions}I", self._take(4 * dimensions))

    def next(self) -> bytes:
        return self._take(math.prod(self.shape[1:]))

    def require_end(self) -> None:
        """This also makes gzip test its checksum."""
        if self._read(1):
            raise CannotJudge(
                f"{self._path}, offset {self.offset}: there is more than the {self.shape[0]} "
                "records that its header counts. Correct the header."
            )

    def _take(self, size: int) -> bytes:
        if len(content := self._read(size)) < size:
            raise CannotJudge(f"{self._path}, offset {self.offset}: it is truncated. {_AGAIN}")
        self.offset += size
        return content

    def _read(self, size: int) -> bytes:
        try:
            return self._file.read(size)
        except (EOFError, gzip.BadGzipFile, zlib.error) as error:
            raise CannotJudge(
                f"{self._path}, offset {self.offset}: it is truncated or damaged ({error}). "
                + _AGAIN
            ) from None
