"""Files of length-prefixed protobuf records, as TensorBoard and VisualDL write them.

Records that differ only in their time, step and value are read together, as one array.
"""

import struct
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from conformance._core.contract import Array
from conformance._core.errors import CannotJudge
from conformance._io.logs.parsed import ParsedLog, Rows, equal_groups

_CHUNK_BYTES = 2**23
_MAX_RECORD_BYTES = 2**28
_PROBE_BYTES = 16


@dataclass
class RecordLayout:
    """Where the step and the scalars lie in a record."""

    step: slice = field(default_factory=lambda: slice(0))
    scalars: list[tuple[str, slice | None, str]] = field(default_factory=list)
    """A tag, where its value lies, and its dtype. Protobuf may leave a zero out."""
    variable: list[slice] = field(default_factory=list)
    """The bytes that may differ between records of this layout."""


@dataclass(frozen=True)
class RecordFormat:
    name: str
    file_names: str
    header_bytes: int
    trailer_bytes: int
    is_header: Callable[[bytes], bool]
    """Whether the bytes start with a valid record header."""
    layout: Callable[[bytes], RecordLayout]
    verify: Callable[[Array], Array] | None = None


class _DamagedRecord(Exception):
    """Its argument is the offset in the chunk."""


def read(log: ParsedLog, record_format: RecordFormat, paths: list[Path]) -> None:
    """The tags of a file in a subfolder are prefixed with the subfolder's name."""
    log.format, log.unit, done = record_format.name, "record", 0
    for path in paths:
        folder = path.parent.relative_to(log.path).parts if path != log.path else ()
        prefix, rest = "".join(f"{x}/" for x in folder), b""
        with path.open("rb") as file:
            while block := file.read(_CHUNK_BYTES):
                chunk = rest + block
                groups, end, count = _frames(record_format, chunk)
                rest = chunk[end:]
                try:
                    for size, own in groups.items():
                        starts, numbers = np.array(own).reshape(-1, 2).T
                        for layout, rows, indices in _records(record_format, chunk, size, starts):
                            _enter(log, prefix, layout, rows, numbers[indices] + done + 1)
                    garbled = len(rest) >= _PROBE_BYTES and not record_format.is_header(rest)
                    if garbled or len(rest) > _MAX_RECORD_BYTES:
                        raise _DamagedRecord(end)
                except _DamagedRecord as error:
                    offset = file.tell() - len(chunk) + error.args[0]
                    problem = "the record is damaged. Copy the file again."
                    raise CannotJudge(f"{path}, offset {offset}: {problem}") from None
                done += count
        if rest:
            log.notes.append(f"the last record of {path.name} is cut off, and was left out")


def _frames(record_format: RecordFormat, chunk: bytes) -> tuple[dict[int, list[int]], int, int]:
    """Each whole record's start and index, grouped by size; the offset after them; their count."""
    groups: dict[int, list[int]] = defaultdict(list)
    at, count, length = 0, 0, struct.Struct("<Q").unpack_from
    around = record_format.header_bytes + record_format.trailer_bytes
    last = len(chunk) - around
    while at <= last and at + (size := length(chunk, at)[0]) <= last:
        groups[size] += at, count
        at, count = at + size + around, count + 1
    return groups, at, count


def _records(
    record_format: RecordFormat, chunk: bytes, size: int, starts: Array
) -> Iterator[tuple[RecordLayout, Array, Array]]:
    """Records of one size, by layout: their bytes, and their indices in `starts`."""
    width = size + record_format.trailer_bytes
    windows = np.lib.stride_tricks.sliding_window_view(np.frombuffer(chunk, np.uint8), width)
    waiting = [np.arange(len(starts))]
    while waiting:
        own = waiting.pop()
        rows = windows[starts[own] + record_format.header_bytes]
        try:
            layout = record_format.layout(rows[0, :size].tobytes())
        except (LookupError, ValueError):
            raise _DamagedRecord(starts[own[0]]) from None
        fixed = np.arange(width) < size
        for span in layout.variable:
            fixed[span] = False
        keys = np.ascontiguousarray(rows[:, fixed])
        if (keys != keys[0]).any():
            groups = equal_groups(keys.view(f"S{keys.shape[1]}")[:, 0])
            waiting += [own[x] for x in sorted(groups, key=lambda x: -x[0])]
            continue
        # Skip the checksums of images and graphs, which are large and unused.
        check = record_format.verify if layout.scalars or size < 256 else None
        if check and not (valid := check(rows)).all():
            raise _DamagedRecord(starts[own[valid.argmin()]])
        yield layout, rows, own


def _enter(log: ParsedLog, prefix: str, layout: RecordLayout, rows: Array, numbers: Array) -> None:
    for tag, span, dtype in layout.scalars:
        if log.wants(prefix + tag):
            digits = rows[:, layout.step].astype(float) % 128
            steps = digits @ 128.0 ** np.arange(digits.shape[1])
            values = rows[:, span].copy().view(dtype)[:, 0].astype(float) if span else 0.0
            column = log.add(prefix + tag, Rows(numbers, values, steps))
            column.relative = float(np.finfo(dtype).eps) / 2
