"""How the commands that a launcher started find each other."""

import contextlib
import socket
import time

from conformance._errors import CannotJudge
from conformance._workers.launcher import LOOPBACK, PORT_VARIABLE, Launch

_GREETING_BYTES = 128
_GREETING_SECONDS = 5
_RETRY_SECONDS = 0.2


def gather(launch: Launch, target: str, timeout: float) -> list[socket.socket]:
    """As rank 0: a connection to each other rank, in order."""
    host = LOOPBACK if launch.host in (LOOPBACK, "localhost") else ""
    expected = {_greeting(launch, target, rank): rank for rank in range(1, launch.ranks)}
    found: dict[int, socket.socket] = {}
    deadline = time.monotonic() + timeout
    with contextlib.ExitStack() as stack:
        try:
            with socket.create_server((host, launch.port)) as server:
                while expected:
                    server.settimeout(max(deadline - time.monotonic(), 1e-3))
                    connection = stack.enter_context(server.accept()[0])
                    if (rank := expected.pop(_heard(connection), None)) is None:
                        connection.close()
                    else:
                        found[rank] = connection
        except TimeoutError:
            raise CannotJudge(
                f"rank {min(expected.values())} did not join within {timeout:g} s. Start the same "
                f"command on every rank, and let them reach port {launch.port} here."
            ) from None
        except OSError as error:
            raise CannotJudge(
                f"cannot wait for the other ranks on port {launch.port}: {error.strerror}. "
                f"Set {PORT_VARIABLE} to a free port on every machine."
            ) from None
        stack.pop_all()
    return [_ready(found[rank]) for rank in sorted(found)]


def join(launch: Launch, target: str, timeout: float) -> socket.socket:
    """As any other rank: the connection to rank 0, which may not be listening yet."""
    deadline = time.monotonic() + timeout
    while True:
        try:
            connection = socket.create_connection((launch.host, launch.port), _GREETING_SECONDS)
        except OSError as error:
            if time.monotonic() > deadline:
                raise CannotJudge(
                    f"rank 0 did not answer at {launch.host}:{launch.port} within {timeout:g} s "
                    f"({error.strerror or error}). See its output, and open that port."
                ) from None
            time.sleep(_RETRY_SECONDS)
        else:
            connection.sendall(_greeting(launch, target, launch.rank))
            return _ready(connection)


def _greeting(launch: Launch, target: str, rank: int) -> bytes:
    text = f"rank {rank} of {launch.ranks} for {target}"
    return text.encode().ljust(_GREETING_BYTES)[:_GREETING_BYTES]


def _heard(connection: socket.socket) -> bytes:
    connection.settimeout(_GREETING_SECONDS)
    try:
        return connection.recv(_GREETING_BYTES, socket.MSG_WAITALL)
    except OSError:
        return b""


def _ready(connection: socket.socket) -> socket.socket:
    connection.settimeout(None)
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    return connection
