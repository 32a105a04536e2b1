"""The numeric arrays of a MATLAB 5 file. SciPy's reader crashes the process on a damaged one."""

import struct
import zlib
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from conformance._core.contract import Array
from conformance._core.errors import CannotJudge
from conformance._io.files import check_size

_MAX_BYTES = 2**26
_HEADER = 128
_MATRIX, _COMPRESSED = 14, 15
_NUMBERS = {1: "i1", 2: "u1", 3: "i2", 4: "u2", 5: "i4", 6: "u4", 7: "f4", 9: "f8"}
_NUMBERS |= {12: "i8", 13: "u8"}


def read_vectors(path: Path) -> dict[str, Array]:
    """Each array, flattened."""
    check_size(path, path.stat().st_size, _MAX_BYTES)
    content = path.read_bytes()
    if content[_HEADER - 4 : _HEADER] != b"\x00\x01IM":
        raise CannotJudge(f"{path} is no little-endian MATLAB 5 file. Download it again.")
    vectors, offset = {}, _HEADER
    try:
        for kind, body, end in _elements(content, _HEADER):
            if kind == _COMPRESSED:
                unpacker = zlib.decompressobj()
                kind, body, _ = next(_elements(unpacker.decompress(body, _MAX_BYTES), 0))
            if kind == _MATRIX:
                # Flags, dimensions, the name, and the values.
                _, _, name, *values = _elements(body, 0)
                if values and values[0][0] in _NUMBERS:
                    numbers = np.frombuffer(values[0][1], f"<{_NUMBERS[values[0][0]]}")
                    vectors[name[1].decode()] = numbers
            offset = end
    except (StopIteration, ValueError, struct.error, zlib.error):
        raise CannotJudge(
            f"{path}, offset {offset}: it is truncated or damaged. Download it again."
        ) from None
    return vectors


def _elements(content: bytes, at: int) -> Iterator[tuple[int, bytes, int]]:
    """Each one's type, its bytes, and where the next starts."""
    while at < len(content):
        kind, size = struct.unpack_from("<II", content, at)
        if kind >> 16:  # Up to four bytes lie in the tag itself.
            kind, size, start, at = kind & 0xFFFF, kind >> 16, at + 4, at + 8
        else:
            start = at + 8
            at = start + size + (0 if kind == _COMPRESSED else -size % 8)
        if start + size > len(content):
            raise ValueError("an element runs past the end")
        yield kind, content[start : start + size], at
