"""No output replaces a file that this program did not write, or that has been changed since.

A lone file, such as a report, carries a seal: the digest of the rest of it. A folder that a flag
names has a record of its files' digests. A file with neither, as after a killed run, is known
only by how it starts.
"""

import hashlib
import os
import re
from collections.abc import Iterable, Mapping
from pathlib import Path

import msgspec

from conformance._core.errors import CannotJudge
from conformance._core.text import one_line
from conformance._io.files import locked, read_json, reading, write_atomically, write_json

FORMAT = 1
RECORD = ".conformance-files.json"
SEAL = b"train-conformance sha256:"
UNKNOWN_START = b"(?!)"
"""The pattern for files that nothing marks as this program's."""
_SEALED = re.compile(b"(?<=" + SEAL + b")[0-9a-f]{64}")
_BLOCK_BYTES = 2**20
_FOREIGN, _CHANGED = "train-conformance did not write", "has been changed since it was written"


class NotOurs(CannotJudge):
    """An output's place is taken by a file of the user's."""

    def __init__(self, flag: str, path: Path, why: str) -> None:
        text = f"{flag} would replace {path}, which {why}. Move it away, or choose another {flag}."
        super().__init__(one_line(text))


def sealed(markup: str, lines_before: int) -> bytes:
    """HTML, Markdown or XML, with its seal in a comment after so many lines."""
    lines = markup.encode().splitlines(keepends=True)
    head = b"".join([*lines[:lines_before], b"<!-- ", SEAL])
    tail = b"".join([b" -->\n\n", *lines[lines_before:]])
    return head + _digest(head + tail).encode() + tail


def require_replaceable(flag: str, path: Path, start: bytes) -> None:
    """Refuse a lone file unless it is missing, empty or ours. Ours match the pattern `start`."""
    if not _holds_data(flag, path := _reachable(path)):
        return
    if not _starts_with(path, start):
        raise NotOurs(flag, path, _FOREIGN)
    with reading(path):
        content = path.read_bytes()
    seal = _SEALED.search(content)
    if seal and _digest(content[: seal.start()] + content[seal.end() :]) != seal[0].decode():
        raise NotOurs(flag, path, _CHANGED)


class OutputFolder:
    """The folder that `flag` names. Its files' names are relative to it."""

    def __init__(self, flag: str, path: Path) -> None:
        self._flag, self._path = flag, _reachable(path)

    def require_replaceable(self, starts: Mapping[str, bytes]) -> None:
        """`starts` has each file's name, and the pattern with which ours of that name start."""
        record = self._read()
        for name, start in starts.items():
            path = self._path / name
            if not _holds_data(self._flag, path):
                continue
            if name in record and _file_digest(path) not in record[name]:
                raise NotOurs(self._flag, path, _CHANGED)
            if name not in record and not _starts_with(path, start):
                raise NotOurs(self._flag, path, _FOREIGN)

    def write(self, files: Mapping[str, bytes], starts: Mapping[str, bytes] | None = None) -> None:
        """Write all the files, or refuse before the first. An equal file is never in the way."""
        paths = {name: self._path / name for name in files}
        before = {name: _file_digest(x) for name, x in paths.items() if x.is_file()}
        after = {name: _digest(content) for name, content in files.items()}
        changing = (name for name in files if before.get(name) != after[name])
        self.require_replaceable({x: (starts or {}).get(x, UNKNOWN_START) for x in changing})
        # Both versions count, so that a command which is killed half-way can be repeated.
        self._update({x: sorted({before.get(x, after[x]), after[x]}) for x in files})
        for name, content in files.items():
            write_atomically(paths[name], content)

    def record(self, names: Iterable[str]) -> None:
        """Take these files, as they are now, for ours."""
        self._update({name: [_file_digest(self._path / name)] for name in names})

    def forget(self, names: Iterable[str]) -> None:
        """Before files are written bit by bit."""
        if self._read():
            self._update({name: [] for name in names})

    def _read(self) -> dict[str, list[str]]:
        path, fix = self._path / RECORD, "Remove it."
        return read_json(path, _Record, FORMAT, fix).sha256 if os.path.exists(path) else {}

    def _update(self, digests: Mapping[str, list[str]]) -> None:
        with locked(self._path):
            merged = self._read() | dict(digests)
            kept = {name: x for name, x in sorted(merged.items()) if x}
            write_json(self._path / RECORD, _Record(FORMAT, kept))


class _Record(msgspec.Struct):
    format: int
    sha256: dict[str, list[str]]


def _reachable(path: Path) -> Path:
    """`new/../x` is `x` once a command has made `new`."""
    return Path(os.path.realpath(path)) if ".." in path.parts and not path.exists() else path


def _holds_data(flag: str, path: Path) -> bool:
    if os.path.exists(path) and not os.path.isfile(path):
        raise NotOurs(flag, path, "is not a regular file")
    return os.path.isfile(path) and os.path.getsize(path) > 0


def _starts_with(path: Path, pattern: bytes) -> bool:
    with reading(path), path.open("rb") as file:
        return re.match(pattern, file.read(_BLOCK_BYTES), re.DOTALL) is not None


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()


def _file_digest(path: Path) -> str:
    digest = hashlib.sha256()
    with reading(path), path.open("rb") as file:
        while block := file.read(_BLOCK_BYTES):
            digest.update(block)
    return digest.hexdigest()
