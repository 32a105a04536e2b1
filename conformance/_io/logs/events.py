"""TensorBoard's event files: protobuf records between checksums, of which the scalars are read."""

import numpy as np

from conformance._core.contract import Array
from conformance._io.logs.frames import RecordFormat, RecordLayout
from conformance._io.protobuf import integers, slices, spans

_HEADER = 12
"""A length and its checksum come before a record, and the record's checksum after it."""
_STEP, _SUMMARY = 2, 5
_TAG, _SIMPLE, _TENSOR, _METADATA = 1, 2, 8, 9
_DTYPES = {1: "<f4", 2: "<f8"}
_CONTENTS = (4, 5, 6)


def _is_header(start: bytes) -> bool:
    header = np.frombuffer(start[:_HEADER], np.uint8)[None]
    return len(start) >= _HEADER and bool(_verify(header)[0])


def _layout(record: bytes) -> RecordLayout:
    layout = RecordLayout()
    for number, start, end in spans(record, 0, len(record)):
        if number == _SUMMARY:
            for _, *value in spans(record, start, end):
                _add_value(layout, record, slices(record, slice(*value)))
        else:
            layout.variable.append(slice(start, end))
            layout.step = slice(start, end) if number == _STEP else layout.step
    return layout


def _add_value(layout: RecordLayout, record: bytes, own: dict[int, slice]) -> None:
    tag = record[own.get(_TAG, slice(0))].decode(errors="replace")
    value, dtype = own.get(_SIMPLE), "<f4"
    if tensor := own.pop(_TENSOR, None):
        parts = slices(record, tensor)
        dtype = _DTYPES.get(next(integers(record[parts.get(1, slice(0))]), 0), "")
        value = next((parts[x] for x in _CONTENTS if x in parts), None)
        layout.variable += [span for number, span in parts.items() if number > 2]
    layout.variable += [span for number, span in own.items() if number not in (_TAG, _METADATA)]
    if value and dtype and value.stop - value.start == np.dtype(dtype).itemsize:
        layout.scalars.append((tag, value, dtype))


def _verify(rows: Array) -> Array:
    """Whether each row ends in the checksum of the bytes before."""
    stored = np.ascontiguousarray(rows[:, -4:]).view("<u4")[:, 0]
    return np.asarray(checksums(rows[:, :-4]) == stored)


def checksums(rows: Array) -> Array:
    """Each row's masked CRC-32C."""
    import google_crc32c

    # As bytes objects. An empty record has a width of 0, which only `ndarray` accepts.
    contents = np.ndarray(len(rows), f"V{rows.shape[1]}", rows.tobytes()).tolist()
    crc = np.fromiter(map(google_crc32c.value, contents), np.uint32, len(rows))
    return np.asarray(((crc >> 15) | (crc << 17)) + np.uint32(0xA282EAD8))


FORMAT = RecordFormat("TensorBoard events", "*tfevents*", _HEADER, 4, _is_header, _layout, _verify)
