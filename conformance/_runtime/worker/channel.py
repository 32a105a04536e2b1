"""The one form of a message between processes: a line of JSON, then the bytes of its arrays.

A message is JSON data, in which NumPy arrays and dataclasses may stand anywhere.
"""

import io
import json
import math
import os
import socket
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from conformance._core.contract import Array, Refused

_ARRAY = "<array>"
_MOST_HEADER_BYTES, _MOST_ARRAY_BYTES = 2**27, 2**34


def write_message(file: io.BufferedIOBase, message: Any) -> None:
    arrays: list[Array] = []

    def plain(value: Any) -> Any:
        if isinstance(value, np.ndarray):
            arrays.append(value)
            return {_ARRAY: (value.dtype.str, value.shape)}
        return value.item() if isinstance(value, np.generic) else vars(value)

    file.write(json.dumps(message, default=plain).encode() + b"\n")
    for array in arrays:
        file.write(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)
    file.flush()


def read_message(file: io.BufferedIOBase) -> Any:
    """Raises `EOFError` if the other side has ended."""
    buffers: list[Array] = []
    room = _MOST_ARRAY_BYTES

    def allocated(table: dict[str, Any]) -> Any:
        nonlocal room
        if _ARRAY not in table:
            return table
        dtype, shape = table[_ARRAY]
        size = np.dtype(dtype).itemsize * math.prod(shape)
        if (room := room - abs(size)) < 0:
            raise _too_large()
        buffers.append(np.empty(size, np.uint8))
        return buffers[-1].view(dtype).reshape(shape)

    header = file.readline(_MOST_HEADER_BYTES)
    if not header.endswith(b"\n"):
        raise EOFError if len(header) < _MOST_HEADER_BYTES else _too_large()
    message = json.loads(header, object_hook=allocated)
    if any(file.readinto(buffer.data) < len(buffer) for buffer in buffers):
        raise EOFError
    return message


def save_message(path: Path, message: Any) -> None:
    with path.with_suffix(".partial").open("wb") as file:
        write_message(file, message)
    path.with_suffix(".partial").replace(path)


def load_message(path: Path) -> Any:
    with path.open("rb") as file:
        return read_message(file)


class Channel:
    def __init__(self, connection: socket.socket) -> None:
        self.connection = connection
        self._incoming = connection.makefile("rb")
        self._outgoing = connection.makefile("wb")

    @classmethod
    def inherited(cls, descriptor: int) -> "Channel":
        """The worker's end, which its own children must not keep open."""
        os.set_inheritable(descriptor, False)
        return cls(socket.socket(fileno=descriptor))

    def send(self, message: Any) -> None:
        write_message(self._outgoing, message)

    def receive(self) -> Any:
        return read_message(self._incoming)

    def hang_up(self) -> None:
        with suppress(OSError):
            self.connection.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        self.hang_up()
        for end in (self._outgoing, self._incoming, self.connection):
            with suppress(OSError):
                end.close()


def _too_large() -> Refused:
    return Refused(
        f"a message between two processes is over the limit of {_MOST_HEADER_BYTES >> 20} MiB of "
        f"text and {_MOST_ARRAY_BYTES >> 30} GiB of tensors. Use a smaller batch."
    )
