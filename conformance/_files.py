"""Reading text as people save it, and writing files whole or not at all."""

import codecs
import fcntl
import os
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeVar

import msgspec

from conformance._errors import CannotJudge

MAX_TEXT_BYTES = 4 * 2**20

T = TypeVar("T")


def read_text(path: Path) -> str:
    """Decode UTF-8 or UTF-16, with or without a BOM, with any line ending."""
    try:
        with path.open("rb") as file:
            raw = file.read(MAX_TEXT_BYTES + 1)
    except OSError as error:
        raise CannotJudge(f"cannot read {path}: {error.strerror}.") from None
    if len(raw) > MAX_TEXT_BYTES:
        raise CannotJudge(f"{path} is over the limit of {MAX_TEXT_BYTES // 2**20} MiB.")
    wide = raw.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    try:
        text = raw.decode("utf-16" if wide else "utf-8-sig")
    except UnicodeDecodeError as error:
        line = raw.count(b"\n", 0, error.start) + 1
        raise CannotJudge(f"{path}, line {line}, is not UTF-8. Save the file as UTF-8.") from None
    return text.replace("\r\n", "\n").replace("\r", "\n")


def read_document(path: Path, supported: int, fix: str, *, toml: bool = False) -> dict[str, Any]:
    """Parse a JSON or TOML table whose ``format`` this release can read."""
    # Settings pasted from a web page bring no-break spaces with them.
    text = read_text(path).replace("\N{NO-BREAK SPACE}", " ")
    try:
        document = msgspec.toml.decode(text) if toml else msgspec.json.decode(text)
    except (msgspec.DecodeError, RecursionError) as error:
        problem = "not valid TOML" if toml else "truncated or not valid JSON"
        raise CannotJudge(f"{path} is {problem} ({error}). {fix}") from None
    # People write the TOML files, and may leave the first format unnamed.
    version = document.get("format", 1 if toml else None) if isinstance(document, dict) else None
    if type(version) is not int or version < 1:
        raise CannotJudge(f"{path} has no valid `format` number. {fix}")
    if version > supported:
        raise NewerFormat(
            f"{path} has format {version}, newer than this release reads ({supported}). "
            "Upgrade train-conformance."
        )
    return dict(document)


class NewerFormat(CannotJudge):
    """A later release wrote the file, so this one neither reads nor replaces it."""


def read_json(path: Path, schema: type[T], supported: int, fix: str) -> T:
    document = read_document(path, supported, fix)
    try:
        return msgspec.convert(document, schema, strict=False)
    except msgspec.ValidationError as error:
        raise CannotJudge(f"{path} is damaged ({error}). {fix}") from None


def write_json(path: Path, document: object) -> None:
    """One value a line, so that a diff shows exactly what moved."""
    write_atomically(path, msgspec.json.format(msgspec.json.encode(document), indent=2) + b"\n")


def write_atomically(path: Path, content: bytes) -> None:
    partial = path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}.partial")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            with partial.open("wb") as file:
                file.write(content)
                file.flush()
                os.fsync(file.fileno())
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)
    except OSError as error:
        raise CannotJudge(
            f"cannot write {path}: {error.strerror}. Choose a folder that is writable and has room."
        ) from None


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Exclude other threads and processes. The lock is on the folder, so it leaves no file."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        descriptor = os.open(folder, os.O_RDONLY)
    except OSError as error:
        raise CannotJudge(f"cannot use {folder} as a folder: {error.strerror}.") from None
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield
    finally:
        os.close(descriptor)
