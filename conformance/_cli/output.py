"""Exit statuses, and what commands print."""

import io
import json
import sys
from collections.abc import Iterable
from typing import TextIO

from conformance._core.errors import COULD_NOT_JUDGE, DIFFERS
from conformance._core.text import printable


class Escaping(io.StringIO):
    """A stream that spells out control characters, and those that its encoding lacks."""

    def __init__(self, stream: TextIO) -> None:
        super().__init__()
        self.stream = stream

    def write(self, text: str) -> int:
        encoding = self.stream.encoding or "utf-8"
        self.stream.write(printable(text).encode(encoding, "backslashreplace").decode(encoding))
        return len(text)

    def flush(self) -> None:
        self.stream.flush()

    def isatty(self) -> bool:
        return self.stream.isatty()


def unescaped(stream: TextIO) -> TextIO:
    """For a writer that does its own escaping."""
    return stream.stream if isinstance(stream, Escaping) else stream


def exit_status(statuses: Iterable[int]) -> int:
    """A difference that was found outranks a check that could not be made."""
    found = set(statuses)
    return DIFFERS if DIFFERS in found else max(found, default=COULD_NOT_JUDGE)


def print_json(document: object) -> None:
    from conformance._io.runs.run import jsonable

    print(json.dumps(jsonable(document), indent=2), file=unescaped(sys.stdout))
