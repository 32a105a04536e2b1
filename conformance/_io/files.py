"""Reading text as people save it, and writing files whole or not at all."""

import fcntl
import io
import json
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, TypeVar

import msgspec

from conformance._core.errors import CannotJudge
from conformance._io.leftovers import partial_file

MAX_TEXT_BYTES = 4 * 2**20
MAX_LINE = 8192

T = TypeVar("T")


def encoding_of(start: bytes) -> str:
    """UTF-8 or UTF-16, from a file's first four bytes by the rule of RFC 4627, section 3."""
    # A log that was truncated while open starts with a run of zeros, which is not UTF-32.
    return json.detect_encoding(start[:4].partition(b"\0\0")[0])


def read_text(path: Path, most_bytes: int = MAX_TEXT_BYTES) -> str:
    """The whole file, with every line ending turned into a line feed."""
    with reading(path), path.open("rb") as file:
        raw = file.read(most_bytes + 1)
    check_size(path, len(raw), most_bytes)
    try:
        return io.TextIOWrapper(io.BytesIO(raw), encoding_of(raw)).read()
    except UnicodeDecodeError as error:
        raise _not_utf8(path, 0, error) from None


def read_lines(path: Path) -> Iterator[str]:
    """Like `read_text`, a line at a time and for a file of any size."""
    number = 0
    with reading(path), path.open("rb") as raw:
        text = io.TextIOWrapper(raw, encoding_of(raw.peek()))
        try:
            while line := text.readline(MAX_LINE + 1):
                number += 1
                if len(line) > MAX_LINE:
                    limit = f"the limit of {MAX_LINE:,} characters"
                    raise CannotJudge(f"{path}, line {number}, is over {limit}.")
                yield line.removesuffix("\n")
        except UnicodeDecodeError as error:
            raise _not_utf8(path, number, error) from None


def read_start(path: Path) -> str:
    """The first 4 KiB of any file as text, to tell what kind of file it is."""
    with path.open("rb") as file:
        start = file.read(4096)
    return start.decode(encoding_of(start), "replace")


def _not_utf8(path: Path, lines_read: int, error: UnicodeDecodeError) -> CannotJudge:
    line = lines_read + len(error.object[: error.start + 1].splitlines())
    return CannotJudge(f"{path}, line {line}, is not UTF-8. Save the file as UTF-8.")


@contextmanager
def reading(path: Path) -> Iterator[None]:
    """Turn an `OSError` into a message that names the file."""
    try:
        yield
    except OSError as error:
        raise CannotJudge(f"cannot read {error.filename or path}: {error.strerror}.") from None


def check_size(what: Path | str, size: int, most_bytes: int) -> None:
    if size > most_bytes:
        raise CannotJudge(f"{what} is over the limit of {most_bytes // 2**20} MiB.")


def read_document(
    path: Path, supported: int, fix: str, *, toml: bool = False, most_bytes: int = MAX_TEXT_BYTES
) -> dict[str, Any]:
    """Parse a JSON or TOML table whose ``format`` this release can read."""
    # Settings pasted from a web page bring no-break spaces with them.
    text = read_text(path, most_bytes).replace("\N{NO-BREAK SPACE}", " ")
    try:
        document = msgspec.toml.decode(text) if toml else msgspec.json.decode(text)
    except (msgspec.DecodeError, RecursionError) as error:
        problem = "not valid TOML" if toml else "truncated or not valid JSON"
        raise CannotJudge(f"{path} is {problem} ({error}). {fix}") from None
    except ValueError:
        # Python converts no more than some thousand digits.
        line = max(text.split("\n"), key=lambda x: sum(map(str.isdigit, x.partition("#")[0])))
        raise CannotJudge(f"{path}: the number in `{line[:40]}...` is too large. {fix}") from None
    for key in _huge_keys(document, "") if toml else ():
        raise CannotJudge(f"{path}: the number in `{key}` is too large for 64 bits. {fix}")
    # People write the TOML files, and may leave the first format unnamed.
    check_format(path, {"format": 1} | document if toml else document, supported, fix)
    return dict(document)


def _huge_keys(value: object, at: str) -> Iterator[str]:
    if isinstance(value, dict):
        for key, item in value.items():
            yield from _huge_keys(item, f"{at}.{key}" if at else key)
    elif isinstance(value, list):
        for item in value:
            yield from _huge_keys(item, at)
    elif isinstance(value, int) and not -(2**63) <= value < 2**63:
        yield at


def check_format(path: Path, document: object, supported: int, fix: str) -> None:
    version = document.get("format") if isinstance(document, dict) else None
    if type(version) is not int or version < 1:
        raise CannotJudge(f"{path} has no valid `format` number. {fix}")
    if version > supported:
        raise NewerFormat(
            f"{path} has format {version}, newer than this release reads ({supported}). "
            "Upgrade train-conformance."
        )


class NewerFormat(CannotJudge):
    """A later release wrote the file, so this one neither reads nor replaces it."""


def read_json(
    path: Path, schema: type[T], supported: int, fix: str, most_bytes: int = MAX_TEXT_BYTES
) -> T:
    document = read_document(path, supported, fix, most_bytes=most_bytes)
    try:
        return msgspec.convert(document, schema, strict=False)
    except msgspec.ValidationError as error:
        raise CannotJudge(f"{path} is damaged ({error}). {fix}") from None


def encode_json(document: object) -> bytes:
    """One value a line, so that a diff shows exactly what moved."""
    return msgspec.json.format(msgspec.json.encode(document), indent=2) + b"\n"


def write_json(path: Path, document: object) -> None:
    write_atomically(path, encode_json(document))


def write_atomically(path: Path, content: bytes) -> None:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with partial_file(path) as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
            os.replace(file.name, path)
    except OSError as error:
        raise write_failure(path, error) from None


def write_failure(path: Path, error: Exception) -> CannotJudge:
    reason = getattr(error, "strerror", error)
    return CannotJudge(f"cannot write {path}: {reason}. Choose a writable folder that has room.")


@contextmanager
def locked(folder: Path, wait: bool = True) -> Iterator[None]:
    """Exclude other threads and processes. The lock is on the folder, so it leaves no file."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        descriptor = os.open(folder, os.O_RDONLY)
    except OSError as error:
        raise CannotJudge(f"cannot use {folder} as a folder: {error.strerror}.") from None
    try:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
        except BlockingIOError:
            raise CannotJudge(
                f"another run is writing to {folder}. Wait for it, or choose another --out."
            ) from None
        yield
    finally:
        os.close(descriptor)


@contextmanager
def claimed(folder: Path) -> Iterator[Path]:
    """A folder for one writer, which is removed again if nothing was written."""
    with locked(folder, wait=False):
        try:
            yield folder
        finally:
            with suppress(OSError):
                folder.rmdir()
