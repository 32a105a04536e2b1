"""``log.jsonl``: what a run did, written as it goes, one JSON object a line."""

import json
import math
import os
from collections.abc import Iterator
from pathlib import Path

import msgspec

from conformance._core.errors import CannotJudge
from conformance._io.files import check_format, write_failure
from conformance._io.runs.run import jsonable

FORMAT = 1
FILE_NAME = "log.jsonl"
START = rb'{"kind": "start", '
_PIECE_BYTES = 2**22


class Log:
    """Keeps the file's first `length` bytes, and goes on from there."""

    def __init__(self, path: Path, length: int) -> None:
        self.path, self.length = path, length
        if not length:
            # It may be a link to a file that someone keeps.
            path.unlink(missing_ok=True)
        self._descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o666)
        os.ftruncate(self._descriptor, length)

    def write(self, kind: str, **fields: object) -> None:
        line = json.dumps(jsonable({"kind": kind, **fields})).encode() + b"\n"
        try:
            while line:
                written = os.write(self._descriptor, line)
                line, self.length = line[written:], self.length + written
        except OSError as error:
            raise write_failure(self.path, error) from None

    def sync(self) -> None:
        os.fsync(self._descriptor)

    def close(self) -> None:
        os.close(self._descriptor)


class LogRecord(msgspec.Struct, gc=False):
    """What is read back of a line. A figure that its kind lacks is NaN."""

    kind: str
    step: int
    format: int = FORMAT
    loss: float = math.nan
    seconds: float = math.nan
    replayed: bool = False
    top1: float = math.nan
    top5: float = math.nan
    against: str = ""
    mean: float = math.nan


def read_records(path: Path) -> Iterator[list[LogRecord]]:
    """Many at a time. A last line that is still being written is left out."""
    decoder = msgspec.json.Decoder(LogRecord, strict=False)
    with path.open("rb") as file:
        if not (first := _decoded(decoder, file.readline(), path)):
            raise CannotJudge(f"{path} is empty. Restore it, or repeat the run.")
        check_format(path, {"format": first[0].format}, FORMAT, "")
        while lines := file.readlines(_PIECE_BYTES):
            whole = lines if lines[-1].endswith(b"\n") else lines[:-1]
            yield _decoded(decoder, b"".join(whole), path)


def _decoded(decoder: msgspec.json.Decoder[LogRecord], lines: bytes, path: Path) -> list[LogRecord]:
    try:
        return decoder.decode_lines(lines)
    except msgspec.DecodeError as error:
        raise CannotJudge(f"{path} is damaged ({error}). Restore it.") from None
