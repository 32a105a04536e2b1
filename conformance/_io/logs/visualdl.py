"""VisualDL's files, of which the scalars are read. They have no checksums.

The fields are those of ``visualdl.proto.record_pb2`` in VisualDL 2.5.3, which writes each value
as a record of its own.
"""

from itertools import islice

from conformance._io.logs.frames import RecordFormat, RecordLayout
from conformance._io.protobuf import integers, slices, spans

_HEADER = 8
_STEP, _TAG, _SCALAR, _GROUPED = 1, 2, 4, 14
_OWN_TAG, _OWN_SCALAR = 1, 2
"""Within a value that ``add_scalars`` wrote."""


def _is_header(start: bytes) -> bool:
    """A record is a single field, so the field's length must agree with the header's."""
    length = int.from_bytes(start[:_HEADER], "little")
    try:
        key, size = islice(integers(start[_HEADER:]), 2)
    except (LookupError, ValueError):
        return False
    return key == 0x0A and length == 1 + (size.bit_length() + 6) // 7 + size


def _layout(record: bytes) -> RecordLayout:
    ((_, start, end),) = spans(record, 0, len(record))
    own = slices(record, slice(start, end))
    layout = RecordLayout(step=own.get(_STEP, slice(0)))
    tag, value = record[own.pop(_TAG, slice(0))], own.get(_SCALAR)
    if grouped := own.pop(_GROUPED, None):
        inner = slices(record, grouped)
        tag, value = tag + b"/" + record[inner.get(_OWN_TAG, slice(0))], inner.get(_OWN_SCALAR)
    layout.variable = [*own.values(), value or slice(0)]
    if value and value.stop - value.start != 4:
        raise ValueError("a scalar is no float")
    if value or grouped:
        layout.scalars.append((tag.decode(errors="replace"), value, "<f4"))
    return layout


FORMAT = RecordFormat("VisualDL records", "*vdlrecords*", _HEADER, 0, _is_header, _layout)
