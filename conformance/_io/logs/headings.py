"""Columns of numbers under a heading, among other console lines, as YOLO prints them."""

import re
from collections.abc import Iterable, Iterator

from conformance._io.logs import text
from conformance._io.logs.cells import is_number, is_placeholder
from conformance._io.logs.names import role
from conformance._io.logs.parsed import ParsedLog

_HEADING = re.compile(rb"\s*[A-Za-z][^:=]*")


def labelled(chunks: Iterable[bytes], log: ParsedLog) -> Iterator[bytes]:
    """The rows as "name=value" pairs, and all other lines empty."""
    names: list[str] = []
    for chunk in chunks:
        lines = chunk.split(b"\n")
        for index, line in enumerate(lines):
            line, lines[index] = line.removesuffix(text.REDRAWN), b""
            if names and line.lstrip()[:1].isdigit():
                lines[index] = _row(names, text.decoded(line).split())
            elif _HEADING.fullmatch(line):
                names = _names(text.decoded(line).strip(), log) or names
        yield b"\n".join(lines)


def _names(line: str, log: ParsedLog) -> list[str]:
    names = re.split(r"\s{2,}|\t", line)
    if len(names) < 2 or role(names[0]) not in ("step", "epoch"):
        names = line.split()
    counted = role(names[0]) in ("step", "epoch") and not any(map(is_number, names))
    has_loss = counted and any(map(log.is_loss, names))
    return [name.replace(" ", "_") for name in names] if has_loss else []


def _row(names: list[str], cells: list[str]) -> bytes:
    own = cells[: len(names)]
    losses = (cell for name, cell in zip(names, own, strict=False) if role(name) == "loss")
    if len(own) < len(names) or not all(is_number(x) or is_placeholder(x) for x in losses):
        return b""
    # With a bar behind it, a row is drawn again and again, and an epoch's last one stands.
    redrawn = len(cells) > len(names) and "step" not in map(role, names)
    pairs = zip(["step", *names[1:]] if redrawn else names, own, strict=True)
    return " ".join(f"{name}={cell}" for name, cell in pairs).encode() + text.REDRAWN * redrawn
