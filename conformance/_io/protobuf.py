"""Protobuf's wire format, for the small schemas that are read here.

The library's releases conflict between frameworks, and it cannot say where in a file a field lies.
Damage raises `LookupError` or `ValueError`.
"""

from collections.abc import Iterator


def spans(message: bytes, at: int, end: int) -> Iterator[tuple[int, int, int]]:
    """Each field's number, start and end. A varint stays encoded, and reads like a packed list."""
    while at < end:
        tag, at = _varint(message, at)
        if tag & 7 == 0:
            size = _varint(message, at)[1] - at
        elif tag & 7 == 2:
            size, at = _varint(message, at)
        else:
            size = {1: 8, 5: 4}[tag & 7]
        if at + size > end:
            raise ValueError("a field runs past its message")
        yield tag >> 3, at, at + size
        at += size


def slices(message: bytes, within: slice) -> dict[int, slice]:
    """Where each field of a nested message lies, by its number."""
    return {number: slice(*span) for number, *span in spans(message, within.start, within.stop)}


def fields(message: bytes) -> Iterator[tuple[int, bytes]]:
    return ((number, message[start:end]) for number, start, end in spans(message, 0, len(message)))


def integers(packed: bytes) -> Iterator[int]:
    at = 0
    while at < len(packed):
        value, at = _varint(packed, at)
        yield value - 2**64 * (value >= 2**63)


def _varint(message: bytes, at: int) -> tuple[int, int]:
    value = 0
    for index in range(10):
        value |= (message[at + index] & 127) << 7 * index
        if message[at + index] < 128:
            return value, at + index + 1
    raise ValueError("a varint is too long")
