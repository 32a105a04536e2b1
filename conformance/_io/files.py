"""Reading text as people save it, and writing files whole or not at all."""

import codecs
import fcntl
import io
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, TypeVar

import msgspec

from conformance._core.errors import CannotJudge
from conformance._io.leftovers import partial_file

MAX_TEXT_BYTES = 4 * 2**20
MAX_LINE = 8192
_UNDECODED = re.compile("[\udc80-\udcff]")

T = TypeVar("T")


def read_text(path: Path, most_bytes: int = MAX_TEXT_BYTES) -> str:
    """Decode UTF-8 or UTF-16, with or without a BOM, with any line ending."""
    try:
        with path.open("rb") as file:
            raw = file.read(most_bytes + 1)
    except OSError as error:
        raise CannotJudge(f"cannot read {path}: {error.strerror}.") from None
    if len(raw) > most_bytes:
        raise CannotJudge(f"{path} is over the limit of {most_bytes // 2**20} MiB.")
    wide = raw.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    try:
        text = raw.decode("utf-16" if wide else "utf-8-sig")
    except UnicodeDecodeError as error:
        raise _not_utf8(path, raw.count(b"\n", 0, error.start) + 1) from None
    return text.replace("\r\n", "\n").replace("\r", "\n")


def read_lines(path: Path) -> Iterator[str]:
    """Like `read_text`, a line at a time and for a file of any size."""
    try:
        with path.open("rb") as raw:
            wide = raw.peek(2)[:2] in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)
            errors = "replace" if wide else "surrogateescape"
            with io.TextIOWrapper(raw, "utf-16" if wide else "utf-8-sig", errors) as text:
                for number, line in enumerate(iter(lambda: text.readline(MAX_LINE + 1), ""), 1):
                    if len(line) > MAX_LINE:
                        raise CannotJudge(
                            f"{path}, line {number}, is over the limit of {MAX_LINE:,} characters."
                        )
                    if _UNDECODED.search(line):
                        raise _not_utf8(path, number)
                    yield line.removesuffix("\n")
    except OSError as error:
        raise CannotJudge(f"cannot read {path}: {error.strerror}.") from None


def _not_utf8(path: Path, line: int) -> CannotJudge:
    return CannotJudge(f"{path}, line {line}, is not UTF-8. Save the file as UTF-8.")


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


def write_json(path: Path, document: object) -> None:
    """One value a line, so that a diff shows exactly what moved."""
    write_atomically(path, msgspec.json.format(msgspec.json.encode(document), indent=2) + b"\n")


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
