"""``log.jsonl``: what a run did, written as it goes, one JSON object a line."""

import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from conformance._errors import CannotJudge
from conformance._files import read_lines, write_failure
from conformance._runs.run import jsonable

FORMAT = 1
FILE_NAME = "log.jsonl"


class Log:
    """Keeps the file's first `length` bytes, and goes on from there."""

    def __init__(self, path: Path, length: int) -> None:
        self.path, self.length = path, length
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


def read_log(path: Path) -> Iterator[dict[str, Any]]:
    for number, line in enumerate(read_lines(path), start=1):
        try:
            yield dict(json.loads(line))
        except (TypeError, ValueError):
            raise CannotJudge(f"{path}, line {number}, is damaged. Restore the file.") from None
