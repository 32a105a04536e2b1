"""Text files that list paths and labels, with chainer-compiler's ``mean.bin`` if there is one."""

import os
import re
import unicodedata
from collections.abc import Iterator
from itertools import chain
from pathlib import Path

import numpy as np

from conformance._core.errors import CannotJudge
from conformance._io.data.catalogue import EVAL_NAMES, Catalogue, Split
from conformance._io.data.columns import WHOLE, Columns, IsImage, find_label, find_path, is_heading
from conformance._io.data.decoding import is_named_as_image
from conformance._io.data.listing import child
from conformance._io.files import read_lines
from conformance._io.guard import protect

MEAN_SHAPE = (3, 256, 256)
NAMES = ("train.txt", "train_list.txt", "train.csv", "train.tsv")

_LINE = re.compile(r"""(?P<path>.*?[^\s,;])[\s,;]+"?(?P<label>[-+]?[0-9]{1,18})(\.0*)?"?[,;]*""")
_COMMENT = re.compile(r"\s*#(?!N/A\b|[A-Z/0]+[!?])")
"""A spreadsheet's ``#N/A`` or ``#REF!`` does not start a comment."""


def read(path: Path, catalogue: Catalogue) -> None:
    """`path` is the training list. Its validation list is named alike, as val.txt is."""
    catalogue.kind = "a list"
    _read_list(path, "train", catalogue)
    name = path.name.lower()
    alike = [name.replace("train", word) for word in EVAL_NAMES if "train" in name]
    if not catalogue.counts["eval"] and (held_out := child(path.parent, alike)):
        _read_list(held_out, "eval", catalogue)
    if mean := child(path.parent, ["mean.bin"]):
        _read_mean(mean, catalogue)


def _read_list(path: Path, split: Split, catalogue: Catalogue) -> None:
    protect([path])
    roots = [path.parent, path.with_suffix(""), Path.cwd()]
    heading, rows = _rows(path, roots)
    if (first := next(rows, None)) is None:
        raise CannotJudge(f"{path} lists no images. Write a `path label` line for each.")

    def exists(name: str) -> bool:
        return _locate(name, roots) is not None

    def is_image(name: str) -> bool:
        return is_named_as_image(name.strip('"')) or exists(name)

    plain, columns = _LINE.fullmatch(first[1].strip()), None
    if not (plain and exists(plain["path"])):
        columns = find_path(first[1], exists, is_image)
    if columns:
        cells = (columns.cells(line, is_image) for _, line in _rows(path, roots)[1])
        find_label(columns, heading, cells, path)
        catalogue.notes += filter(None, [columns.note])
    splits = columns.splits if columns and split == "train" else {}
    left_out = 0
    for number, line in chain([first], rows):
        place = f"{path}, line {number}"
        name, label, word = _parse(line, columns, is_image, place)
        if (found := _locate(name, roots)) is None:
            raise CannotJudge(
                f"{place}: there is no file {name!r} in {roots[0]}. Correct the path."
            )
        # All lines of a list start from one folder.
        roots[:] = [found[0]]
        if own := splits.get(word) if splits else split:
            catalogue.add_file(own, label, found[1], place)
        else:
            protect([found[1]])
            left_out += 1
    if left_out:
        catalogue.notes.append(f"passed over {left_out} lines of {path} that are of another split")


def _rows(path: Path, roots: list[Path]) -> tuple[str, Iterator[tuple[int, str]]]:
    """The heading, and the lines that name an image with their numbers."""

    def names_an_image(line: str) -> bool:
        return bool((parts := _LINE.fullmatch(line.strip())) and _locate(parts["path"], roots))

    lines = enumerate(read_lines(path), start=1)
    filled = ((number, x) for number, x in lines if x.strip().strip(",;"))
    rows = (x for x in filled if not _COMMENT.match(x[1]) or names_an_image(x[1]))
    heading = ""
    for row in rows:
        if not is_heading(row[1]):
            return heading, chain([row], rows)
        heading = row[1]
    return heading, rows


def _parse(
    line: str, columns: Columns | None, is_image: IsImage, place: str
) -> tuple[str, int, str]:
    """The path, the label, and the split's word if there is one."""
    if not columns and (parts := _LINE.fullmatch(line.strip())):
        return parts["path"], int(parts["label"]), ""
    if columns:
        cells = dict(enumerate(columns.cells(line, is_image)))
        if columns.path in cells and (label := WHOLE.fullmatch(cells.get(columns.label, ""))):
            return cells[columns.path], int(label[1]), cells.get(columns.split, "").lower()
    raise CannotJudge(
        f"{place}: {line.strip()[:80]!r} is not a path and a whole number. Correct the line, or "
        "start it with # if it is a heading."
    )


def _locate(written: str, roots: list[Path]) -> tuple[Path, str] | None:
    paths = ((root, os.path.join(root, name)) for root in roots for name in _spellings(written))
    return next(((root, path) for root, path in paths if os.path.isfile(path)), None)


def _spellings(name: str) -> Iterator[str]:
    """As written; unquoted; with Windows' separators; with accents composed, or not."""
    yield name
    if len(name) > 2 and name[0] == name[-1] == '"':
        name = name[1:-1].replace('""', '"')
        yield name
    yield from (unicodedata.normalize(form, name.replace("\\", "/")) for form in ("NFC", "NFD"))


def _read_mean(path: Path, catalogue: Catalogue) -> None:
    protect([path])
    size, wanted = path.stat().st_size, 4 * int(np.prod(MEAN_SHAPE))
    mean = np.fromfile(path, "<f4") if size == wanted else None
    if mean is None or not np.isfinite(mean).all():
        raise CannotJudge(
            f"{path} should be 3 x 256 x 256 finite float32 values, {wanted} bytes without a "
            f"header; it has {size} bytes. Replace it, or move it away."
        )
    catalogue.mean = mean.reshape(MEAN_SHAPE)
    catalogue.notes.append(
        f"with {path}, images are centre crops of (pixel - mean) / 255, without augmentation"
    )
