"""A log's text in large chunks of UTF-8, without terminal escapes and control characters."""

import codecs
import re
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from conformance._core.contract import Array
from conformance._core.errors import CannotJudge
from conformance._io.files import encoding_of

REDRAWN = b"\x01"
"""Marks the end of a line that was overwritten after a carriage return."""
MAX_WHOLE_BYTES = 2**27
"""The limit for formats that are read into memory at once."""

_CHUNK_BYTES = 2**22
_CONTROL = re.compile(rb"\x1b(?:\[[0-9;?]*[A-Za-z]|\][^\x07\n]*\x07|[(][AB0]|[78])")
_LOOKALIKES = {"\N{NO-BREAK SPACE}": " ", "\N{MINUS SIGN}": "-", "\N{FULLWIDTH COLON}": ":"}
_LOOKALIKES |= {
    "\N{ZERO WIDTH NO-BREAK SPACE}": "",
    "\N{FULLWIDTH COMMA}": ", ",
    "\N{INFINITY}": "inf",
}
_WINDOWS = re.compile(rb"1[.,]#(?:(INF)|QNAN|SNAN|IND|QNB|QO|IO|J|R)\d*(?:e[-+]\d+)?", re.I)
"""How Microsoft's C library prints infinity and NaN, whole or rounded."""


def chunks(path: Path, mark_redrawn: bool = False) -> Iterator[bytes]:
    """Chunks of whole lines. Invalid UTF-8 is kept as it is, so that GBK words stay distinct."""
    with path.open("rb") as file:
        encoding = encoding_of(file.peek())
        decoder = codecs.getincrementaldecoder(encoding)("replace")
        rest = b""
        while block := file.read(_CHUNK_BYTES):
            text = rest + (block if "utf-8" in encoding else decoder.decode(block).encode())
            if file.tell() == len(block) and b"\n" not in text and not text.startswith(b"\r"):
                mark_redrawn = False  # Its lines end in carriage returns.
            # A last carriage return may be half of a line ending.
            end = max(text.rfind(b"\n"), text.rfind(b"\r", 0, -2) * (b"\n" not in text)) + 1
            end = end if text[end - 1 : end] in (b"\n", b"\r") else 0
            rest = text[end:]
            if len(rest) > MAX_WHOLE_BYTES:
                raise _too_large(path, "a line")
            if end:
                yield _cleaned(text[:end], mark_redrawn)
        if rest:
            yield _cleaned(rest, mark_redrawn)


def numbered_lines(path: Path) -> Iterator[tuple[list[str], Array, bytes]]:
    """For each chunk: its lines, their numbers counting from 1, and the chunk itself."""
    first = 1
    for chunk in chunks(path):
        lines = decoded(chunk).removesuffix("\n").split("\n")
        yield lines, np.arange(first, first + len(lines)), chunk
        first += len(lines)


def whole(path: Path) -> bytes:
    if path.stat().st_size > MAX_WHOLE_BYTES:
        raise _too_large(path, "a list or a JSON document")
    return b"".join(chunks(path))


def decoded(text: bytes) -> str:
    return text.decode(errors="replace")


def _too_large(path: Path, what: str) -> CannotJudge:
    return CannotJudge(
        f"{path}: {what} is over the limit of {MAX_WHOLE_BYTES // 2**20} MiB. "
        "Save it as CSV or JSON Lines."
    )


def _cleaned(text: bytes, mark_redrawn: bool) -> bytes:
    if b"\x1b" in text:
        text = _CONTROL.sub(b"", text)
    if not text.isascii():
        for odd, plain in _LOOKALIKES.items():
            text = text.replace(odd.encode(), plain.encode())
    if b"#" in text and (b".#" in text or b",#" in text):
        text = _WINDOWS.sub(lambda found: b"inf" if found[1] else b"nan", text)
    if b"\r" in text:
        text = text.replace(b"\r\r\n", b"\n").replace(b"\r\n", b"\n")
        text = text.replace(b"\r", REDRAWN * mark_redrawn + b"\n")
    # Backspaces, the end-of-file mark of DOS, and the zeros that a crash leaves.
    unseen = bytes(x for x in b"\x08\x1a\x00" if x in text)
    return text.translate(None, unseen) if unseen else text
