"""Messages between a resident worker and its parent: a line of JSON, then the arrays' bytes."""

import contextlib
import json
import math
import os
import socket
from collections.abc import Mapping
from typing import Any

import numpy as np

from conformance._core.contract import Refused

_AT_ONCE_BYTES = 2**16
_MOST_HEADER_BYTES, _MOST_ARRAY_BYTES = 2**27, 2**34


class Channel:
    def __init__(self, connection: socket.socket) -> None:
        self._connection = connection
        self._incoming = connection.makefile("rb")

    @classmethod
    def inherited(cls, descriptor: int) -> "Channel":
        """The worker's end, which its own children must not keep open."""
        os.set_inheritable(descriptor, False)
        return cls(socket.socket(fileno=descriptor))

    def send(self, message: Mapping[str, Any], arrays: Mapping[str, Any]) -> None:
        shapes = {name: (x.dtype.str, x.shape) for name, x in arrays.items()}
        header = json.dumps([message, shapes]).encode() + b"\n"
        pending = [header]
        for array in arrays.values():
            if array.nbytes <= _AT_ONCE_BYTES:
                pending.append(array.tobytes())
                continue
            if pending:
                self._connection.sendall(b"".join(pending))
            self._connection.sendall(np.ascontiguousarray(array).data)
            pending.clear()
        if pending:
            self._connection.sendall(b"".join(pending))

    def receive(self) -> tuple[dict[str, Any], dict[str, Any]]:
        """Raises `EOFError` if the other side has ended."""
        header = self._incoming.readline(_MOST_HEADER_BYTES)
        if not header.endswith(b"\n"):
            raise EOFError if len(header) < _MOST_HEADER_BYTES else _too_large()
        message, shapes = json.loads(header)
        sizes = {k: np.dtype(dtype).itemsize * math.prod(x) for k, (dtype, x) in shapes.items()}
        if sum(map(abs, sizes.values())) > _MOST_ARRAY_BYTES:
            raise _too_large()
        arrays = {}
        for name, (dtype, shape) in shapes.items():
            buffer = np.empty(sizes[name], np.uint8)
            if self._incoming.readinto(buffer.data) < len(buffer):
                raise EOFError
            arrays[name] = buffer.view(dtype).reshape(shape)
        return message, arrays

    def hang_up(self) -> None:
        with contextlib.suppress(OSError):
            self._connection.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        self._incoming.close()
        self._connection.close()


def _too_large() -> Refused:
    return Refused(
        f"a message between two processes is over the limit of {_MOST_HEADER_BYTES >> 20} MiB of "
        f"text and {_MOST_ARRAY_BYTES >> 30} GiB of tensors. Use a smaller batch."
    )
