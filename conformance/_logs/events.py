"""TensorBoard's event files: framed protobuf records, of which the scalars are read.

Records that differ only in their time, step and value are read at once.
"""

from __future__ import annotations

import struct
from collections import defaultdict
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from conformance._errors import CannotJudge
from conformance._logs.sheet import Sheet
from conformance._protobuf import integers, spans

if TYPE_CHECKING:
    from conformance._contract import Array

_PIECE_BYTES = 2**23
_FRAME = 12
"""A length and its checksum come before a record, and the record's checksum after it."""
_MOST_RECORD_BYTES = 2**28
_STEP, _SUMMARY = 2, 5
_TAG, _SIMPLE, _TENSOR, _METADATA = 1, 2, 8, 9
_DTYPES = {1: "<f4", 2: "<f8"}
_CONTENTS = (4, 5, 6)


def is_event_file(start: bytes) -> bool:
    header = np.frombuffer(start[:_FRAME], np.uint8)[None]
    return len(start) >= _FRAME and bool(_checks_out(header)[0])


def read(sheet: Sheet, paths: list[Path]) -> None:
    """A file in a folder below the sheet's has that folder's name before its tags."""
    sheet.format, sheet.unit, done = "TensorBoard events", "record", 0
    for path in paths:
        folder = path.parent.relative_to(sheet.path).parts if path != sheet.path else ()
        with path.open("rb") as file:
            rest = b""
            while block := file.read(_PIECE_BYTES):
                piece, offset = rest + block, file.tell() - len(block) - len(rest)
                groups, end, count = _frames(piece)
                for size, own in groups.items():
                    starts, numbers = np.array(own).reshape(-1, 2).T
                    place = _Place(path, offset, "".join(f"{x}/" for x in folder))
                    _enter(sheet, place, piece, size, starts, numbers + done + 1)
                rest, done = piece[end:], done + count
                if len(rest) >= _FRAME and (
                    not is_event_file(rest) or len(rest) > _MOST_RECORD_BYTES
                ):
                    raise _damaged(path, offset + end)
        if rest:
            sheet.notes.append(f"the last record of {path.name} is cut off, and was left out")


@dataclass(frozen=True)
class _Place:
    path: Path
    offset: int
    prefix: str


@dataclass
class _Layout:
    """Of one record."""

    step: slice = field(default_factory=lambda: slice(0))
    scalars: list[tuple[str, slice, str]] = field(default_factory=list)
    free: list[slice] = field(default_factory=list)
    """What may differ between records of this layout."""


def _frames(piece: bytes) -> tuple[dict[int, list[int]], int, int]:
    """By size, each whole record's start and number; where they end; and how many there are."""
    groups: dict[int, list[int]] = defaultdict(list)
    at, count, length = 0, 0, struct.Struct("<Q").unpack_from
    last = len(piece) - _FRAME - 4
    while at <= last and at + (size := length(piece, at)[0]) <= last:
        groups[size] += at, count
        at, count = at + size + _FRAME + 4, count + 1
    return groups, at, count


def _enter(
    sheet: Sheet, place: _Place, piece: bytes, size: int, starts: Array, numbers: Array
) -> None:
    windows = np.lib.stride_tricks.sliding_window_view(np.frombuffer(piece, np.uint8), size + 4)
    rows = windows[starts + _FRAME]
    while len(rows):
        try:
            layout = _layout(rows[0, :size].tobytes())
        except (LookupError, ValueError):
            raise _damaged(place.path, place.offset + starts[0]) from None
        fixed = np.arange(size + 4) < size
        for span in layout.free:
            fixed[span] = False
        alike = (rows[:, fixed] == rows[0, fixed]).all(axis=1)
        own = rows[alike]
        # Pictures and graphs are large, and of no concern.
        if (layout.scalars or size < 256) and not (sound := _checks_out(own)).all():
            raise _damaged(place.path, place.offset + starts[alike][sound.argmin()])
        digits = own[:, layout.step].astype(float) % 128
        steps = digits @ 128.0 ** np.arange(digits.shape[1])
        for tag, span, dtype in layout.scalars:
            if sheet.wants(place.prefix + tag):
                values = np.ascontiguousarray(own[:, span]).view(dtype)[:, 0]
                column = sheet.add(place.prefix + tag, numbers[alike], values, steps)
                column.relative = float(np.finfo(dtype).eps) / 2
        rows, starts, numbers = rows[~alike], starts[~alike], numbers[~alike]


def _layout(record: bytes) -> _Layout:
    layout = _Layout()
    for number, start, end in spans(record, 0, len(record)):
        if number == _SUMMARY:
            for _, *value in spans(record, start, end):
                _add_value(layout, record, *value)
        else:
            layout.free.append(slice(start, end))
            layout.step = slice(start, end) if number == _STEP else layout.step
    return layout


def _add_value(layout: _Layout, record: bytes, start: int, end: int) -> None:
    own = {number: slice(*span) for number, *span in spans(record, start, end)}
    tag = record[own.get(_TAG, slice(0))].decode(errors="replace")
    value, dtype = own.get(_SIMPLE), "<f4"
    if tensor := own.pop(_TENSOR, None):
        parts = {n: slice(*span) for n, *span in spans(record, tensor.start, tensor.stop)}
        dtype = _DTYPES.get(next(integers(record[parts.get(1, slice(0))]), 0), "")
        value = next((parts[x] for x in _CONTENTS if x in parts), None)
        layout.free += [span for number, span in parts.items() if number > 2]
    layout.free += [span for number, span in own.items() if number not in (_TAG, _METADATA)]
    if value and dtype and value.stop - value.start == np.dtype(dtype).itemsize:
        layout.scalars.append((tag, value, dtype))


def _checks_out(rows: Array) -> Array:
    """Whether each row ends in the checksum of the bytes before."""
    stored = np.ascontiguousarray(rows[:, -4:]).view("<u4")[:, 0]
    return np.asarray(checksums(rows[:, :-4]) == stored)


def checksums(rows: Array) -> Array:
    """Each row's masked CRC-32C."""
    crc, table = np.full(len(rows), 2**32 - 1, np.uint32), _crc_table()
    for byte in np.ascontiguousarray(rows.T):
        crc = table[(crc ^ byte) & 255] ^ (crc >> 8)
    return np.asarray(((~crc >> 15) | (~crc << 17)) + np.uint32(0xA282EAD8))


@cache
def _crc_table() -> Array:
    table = np.arange(256, dtype=np.uint32)
    for _ in range(8):
        table = (table >> 1) ^ ((table & 1) * np.uint32(0x82F63B78))
    return table


def _damaged(path: Path, offset: int) -> CannotJudge:
    return CannotJudge(f"{path}, offset {offset}: the record is damaged. Copy the file again.")
