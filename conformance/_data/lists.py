"""Text files of ``path label`` lines, with chainer-compiler's ``mean.bin`` if there is one."""

import os
import re
import unicodedata
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from conformance._data.catalogue import EVAL_NAMES, Catalogue, Split
from conformance._data.listing import child
from conformance._errors import CannotJudge
from conformance._files import read_lines

MEAN_SHAPE = (3, 256, 256)
NAMES = ("train.txt", "train_list.txt", "train.csv", "train.tsv")

_LINE = re.compile(r"""(?P<path>.*?[^\s,;])[\s,;]+"?(?P<label>[-+]?[0-9]{1,18})(\.0*)?"?[,;]*""")
_HEADING = re.compile(r""""?\w+"?[\s,;]+"?(label|class|target|category)\w*"?""", re.IGNORECASE)


def read(path: Path, catalogue: Catalogue) -> None:
    """`path` is the training list. Its validation list is named alike, as val.txt is."""
    catalogue.kind = "a list"
    _read_list(path, "train", catalogue)
    name = path.name.lower()
    alike = [name.replace("train", word) for word in EVAL_NAMES if "train" in name]
    if held_out := child(path.parent, alike):
        _read_list(held_out, "eval", catalogue)
    if mean := child(path.parent, ["mean.bin"]):
        _read_mean(mean, catalogue)


def _read_list(path: Path, split: Split, catalogue: Catalogue) -> None:
    roots = [path.parent, path.with_suffix(""), Path.cwd()]
    for number, text in enumerate(read_lines(path), start=1):
        line, place = text.strip(), f"{path}, line {number}"
        if not line.strip(",;"):
            continue
        parts = _LINE.fullmatch(line)
        found = parts and _locate(parts["path"], roots)
        if parts and found:
            # All lines of a list start from one folder.
            roots = [found[0]]
            catalogue.add_file(split, int(parts["label"]), found[1], place)
        elif line.startswith("#") or (not catalogue.counts[split] and _HEADING.fullmatch(line)):
            continue
        elif parts:
            raise CannotJudge(
                f"{place}: there is no file {parts['path']!r} in {roots[0]}. Correct the path."
            )
        else:
            raise CannotJudge(
                f"{place}: {line[:80]!r} is not a path and a whole number. Correct the line, or "
                "start it with # if it is a heading."
            )
    if not catalogue.counts[split]:
        raise CannotJudge(f"{path} lists no pictures. Write a `path label` line for each.")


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
    size, wanted = path.stat().st_size, 4 * int(np.prod(MEAN_SHAPE))
    mean = np.fromfile(path, "<f4") if size == wanted else None
    if mean is None or not np.isfinite(mean).all():
        raise CannotJudge(
            f"{path} should be 3 x 256 x 256 finite float32 values, {wanted} bytes without a "
            f"header; it has {size} bytes. Replace it, or move it away."
        )
    catalogue.mean = mean.reshape(MEAN_SHAPE)
    catalogue.notes.append(
        f"with {path}, pictures are centre crops of (pixel - mean) / 255, without augmentation"
    )
