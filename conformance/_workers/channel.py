"""Messages between a resident worker and its parent: a line of JSON, then the arrays' bytes."""

import contextlib
import json
import math
import os
import socket
from collections.abc import Mapping
from typing import Any

import numpy as np

_AT_ONCE_BYTES = 2**16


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
        header = self._incoming.readline()
        if not header.endswith(b"\n"):
            raise EOFError
        message, shapes = json.loads(header)
        arrays = {}
        for name, (dtype, shape) in shapes.items():
            buffer = np.empty(np.dtype(dtype).itemsize * math.prod(shape), np.uint8)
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
