"""Users' data sets: recognising one, and cataloguing its images."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path

from conformance._core.errors import CannotJudge
from conformance._core.text import one_line
from conformance._io.data import archives, cifar, flowers, folders, idx, lists, ofrecord
from conformance._io.data.catalogue import Catalogue
from conformance._io.data.decoding import is_image
from conformance._io.data.listing import child, entries
from conformance._io.data.splits import split_folders
from conformance._io.files import read_start, reading
from conformance._io.guard import protect
from conformance._io.leftovers import scratch_folder

_KNOWN = (
    "Known are CIFAR-10, class folders, lists of `path label` lines, OFRecord parts, Flowers-102 "
    "and IDX files, and tar or zip archives of these."
)
_MAX_DEPTH = 6

Unpack = Callable[[Path], Path]


@contextmanager
def open_data(path: Path, classes: int) -> Iterator[Catalogue]:
    """Errors inside the block name a file of an archive as ``ARCHIVE/member``."""
    unpacked: dict[str, str] = {}

    def named(text: str) -> str:
        for folder, archive in reversed(unpacked.items()):
            text = text.replace(folder, archive)
        return text

    with ExitStack() as stack:

        def unpack(archive: Path) -> Path:
            protect([archive])
            folder = stack.enter_context(scratch_folder())
            unpacked[str(folder)] = one_line(archive)
            archives.unpack(archive, folder)
            return folder

        catalogue = stack.enter_context(closing(Catalogue(classes)))
        try:
            _fill(catalogue, path, unpack)
            catalogue.notes = [named(one_line(note)) for note in catalogue.notes]
            yield catalogue
        except CannotJudge as error:
            raise type(error)(named(str(error))) from None


def _fill(catalogue: Catalogue, path: Path, unpack: Unpack) -> None:
    if not path.exists():
        raise CannotJudge(f"there is no data set at {path}. Correct --data or `data.path`.")
    try:
        inner: Path | None = path
        with reading(path):
            for _ in range(_MAX_DEPTH):
                inner = inner and _read(inner, catalogue, unpack)
    except CannotJudge as error:
        raise CannotJudge(one_line(error)) from None
    if not catalogue.counts["train"]:
        found = f" It was read as {catalogue.kind}." * bool(catalogue.kind)
        raise CannotJudge(f"{path} holds no training images.{found} {_KNOWN}")


def _read(path: Path, catalogue: Catalogue, unpack: Unpack) -> Path | None:
    """Read the data set, or return the folder or archive that it lies in."""
    if not path.is_dir():
        return _read_file(path, catalogue, unpack)
    found, splits = entries(path), split_folders(path)
    parts = {k: [x for x in entries(v) if ofrecord.recognises(x)] for k, v in splits.items()}
    if files := [x for x in found if cifar.recognises(x)]:
        protect(files)
        cifar.read(files, catalogue)
    elif files := [x for x in found if idx.recognises(x) and x.is_file()]:
        protect(files)
        idx.read(files, catalogue)
    elif child(path, (flowers.LABELS, flowers.SPLITS)):
        flowers.read(path, catalogue, unpack)
    elif parts["train"]:
        if not all(parts.values()):
            raise CannotJudge(f"{splits['eval']} has no OFRecord parts. Add them, or remove it.")
        protect(x for own in parts.values() for x in own)
        ofrecord.read(parts, catalogue)
    elif listed := child(path, lists.NAMES):
        lists.read(listed, catalogue)
    elif splits["train"] == path and (inner := _wrapped(path, found)):
        return inner
    else:
        folders.read(splits, catalogue, is_split=splits["train"] != path)
    return None


def _read_file(path: Path, catalogue: Catalogue, unpack: Unpack) -> Path | None:
    protect([path])
    name = path.name.lower()
    if name in (flowers.LABELS, flowers.SPLITS, "102flowers.tgz"):
        return path.parent
    if archives.is_archive(path):
        return unpack(path)
    if cifar.recognises(path) or idx.recognises(path):
        return path.parent
    if ofrecord.recognises(path):
        ofrecord.read({"train": [path]}, catalogue)
        return None
    if is_image(str(path)) or "\0" in read_start(path):
        raise CannotJudge(f"{path} is no data set. {_KNOWN}")
    lists.read(path, catalogue)
    return None


def _wrapped(path: Path, found: list[Path]) -> Path | None:
    """The one folder or archive inside a download's folder, which may also hold a README."""
    inside = [x for x in found if x.is_dir()]
    packed = [x for x in found if archives.is_archive(x)]
    if len(inside) == 1 and (len(packed) != 1 or any(inside[0].iterdir())):
        return inside[0]
    if len(inside) <= 1 and len(packed) == 1:
        return packed[0]
    if not inside:
        raise CannotJudge(f"{path} holds no data set, or more than one archive. {_KNOWN}")
    # Two data sets side by side must not pass for two classes.
    for folder in inside[:8]:
        names = entries(folder)
        readers = (cifar, idx, ofrecord)
        if split_folders(folder)["train"] != folder or any(
            reader.recognises(x) for reader in readers for x in names
        ):
            raise CannotJudge(f"{path} holds several folders. Name one data set, such as {folder}.")
    return None
