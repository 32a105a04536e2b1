"""Files of protobuf records, each behind its length, as TensorBoard and VisualDL write them.

Records that differ only in their time, step and value are read at once.
"""

from __future__ import annotations

import struct
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from conformance._core.arrays import Array
from conformance._core.errors import CannotJudge
from conformance._io.logs.sheet import Rows, Sheet, equal_groups

_PIECE_BYTES = 2**23
_MOST_RECORD_BYTES = 2**28
_TELLING_BYTES = 16


@dataclass
class Layout:
    """Of one record."""

    step: slice = field(default_factory=lambda: slice(0))
    scalars: list[tuple[str, slice | None, str]] = field(default_factory=list)
    """A tag, where its value lies, and its dtype. Protobuf may leave a zero out."""
    free: list[slice] = field(default_factory=list)
    """What may differ between records of this layout."""


@dataclass(frozen=True)
class Schema:
    name: str
    file_names: str
    header_bytes: int
    trailer_bytes: int
    opens: Callable[[bytes], bool]
    """Whether a record starts here."""
    layout: Callable[[bytes], Layout]
    checks_out: Callable[[Array], Array] | None = None


class _Damaged(Exception):
    """At an offset in the piece."""


def read(sheet: Sheet, schema: Schema, paths: list[Path]) -> None:
    """A file in a folder below the sheet's has that folder's name before its tags."""
    sheet.format, sheet.unit, done = schema.name, "record", 0
    for path in paths:
        folder = path.parent.relative_to(sheet.path).parts if path != sheet.path else ()
        prefix, rest = "".join(f"{x}/" for x in folder), b""
        with path.open("rb") as file:
            while block := file.read(_PIECE_BYTES):
                piece = rest + block
                groups, end, count = _frames(schema, piece)
                rest = piece[end:]
                try:
                    for size, own in groups.items():
                        starts, numbers = np.array(own).reshape(-1, 2).T
                        for layout, rows, alike in _records(schema, piece, size, starts):
                            _enter(sheet, prefix, layout, rows, numbers[alike] + done + 1)
                    garbled = len(rest) >= _TELLING_BYTES and not schema.opens(rest)
                    if garbled or len(rest) > _MOST_RECORD_BYTES:
                        raise _Damaged(end)
                except _Damaged as error:
                    offset = file.tell() - len(piece) + error.args[0]
                    problem = "the record is damaged. Copy the file again."
                    raise CannotJudge(f"{path}, offset {offset}: {problem}") from None
                done += count
        if rest:
            sheet.notes.append(f"the last record of {path.name} is cut off, and was left out")


def _frames(schema: Schema, piece: bytes) -> tuple[dict[int, list[int]], int, int]:
    """By size, each whole record's start and number; where they end; and how many there are."""
    groups: dict[int, list[int]] = defaultdict(list)
    at, count, length = 0, 0, struct.Struct("<Q").unpack_from
    around = schema.header_bytes + schema.trailer_bytes
    last = len(piece) - around
    while at <= last and at + (size := length(piece, at)[0]) <= last:
        groups[size] += at, count
        at, count = at + size + around, count + 1
    return groups, at, count


def _records(
    schema: Schema, piece: bytes, size: int, starts: Array
) -> Iterator[tuple[Layout, Array, Array]]:
    """Records of one size, by layout: their bytes, and their indices in `starts`."""
    width = size + schema.trailer_bytes
    windows = np.lib.stride_tricks.sliding_window_view(np.frombuffer(piece, np.uint8), width)
    waiting = [np.arange(len(starts))]
    while waiting:
        own = waiting.pop()
        rows = windows[starts[own] + schema.header_bytes]
        try:
            layout = schema.layout(rows[0, :size].tobytes())
        except (LookupError, ValueError):
            raise _Damaged(starts[own[0]]) from None
        fixed = np.arange(width) < size
        for span in layout.free:
            fixed[span] = False
        keys = np.ascontiguousarray(rows[:, fixed])
        if (keys != keys[0]).any():
            groups = equal_groups(keys.view(f"S{keys.shape[1]}")[:, 0])
            waiting += [own[x] for x in sorted(groups, key=lambda x: -x[0])]
            continue
        # Images and graphs are large, and of no concern.
        check = schema.checks_out if layout.scalars or size < 256 else None
        if check and not (sound := check(rows)).all():
            raise _Damaged(starts[own[sound.argmin()]])
        yield layout, rows, own


def _enter(sheet: Sheet, prefix: str, layout: Layout, rows: Array, numbers: Array) -> None:
    for tag, span, dtype in layout.scalars:
        if sheet.wants(prefix + tag):
            digits = rows[:, layout.step].astype(float) % 128
            steps = digits @ 128.0 ** np.arange(digits.shape[1])
            values = rows[:, span].copy().view(dtype)[:, 0].astype(float) if span else 0.0
            column = sheet.add(prefix + tag, Rows(numbers, values, steps))
            column.relative = float(np.finfo(dtype).eps) / 2
