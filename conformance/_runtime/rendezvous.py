"""How the commands that a launcher started find each other, and prove that they belong together.

Each side sends a random challenge, and answers the other's with a keyed hash. So the run's secret
never crosses the network, and an answer that was overheard opens no other run.
"""

import contextlib
import hashlib
import hmac
import os
import secrets
import socket
import time
from collections.abc import Iterator
from pathlib import Path

from conformance._core.errors import CannotJudge
from conformance._runtime.launcher import LOOPBACK, PORT_VARIABLE, Launch

SECRET_VARIABLE = "CONFORMANCE_RANK_SECRET"
_SHORTEST_SECRET = 16
_BYTES = hashlib.sha256().digest_size
"""Of a challenge, and of an answer."""
_GREETING_SECONDS = 5
_RETRY_SECONDS = 0.2
_SHARE = (
    f"Machines that do not share a home folder need the same {SECRET_VARIABLE}, "
    "such as one from `openssl rand -hex 16`."
)


def gather(launch: Launch, target: str, timeout: float) -> list[socket.socket]:
    """As rank 0: a connection to each other rank, in order."""
    found: dict[int, socket.socket] = {}
    deadline = time.monotonic() + timeout
    with contextlib.ExitStack() as stack:
        try:
            address = LOOPBACK if launch.on_one_machine else "", launch.port
            with socket.create_server(address) as server, _new_secret(launch) as secret:
                while awaited := [x for x in range(1, launch.ranks) if x not in found]:
                    if (left := deadline - time.monotonic()) <= 0:
                        raise TimeoutError
                    server.settimeout(left)
                    connection = server.accept()[0]
                    if rank := _admit(connection, secret, _group(launch, target), awaited):
                        found[rank] = stack.enter_context(connection)
                    else:
                        connection.close()
        except TimeoutError:
            raise CannotJudge(
                f"rank {awaited[0]} did not join within {timeout:g} s. Start the same "
                f"command on every rank, and let them reach port {launch.port} here. {_SHARE}"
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
    host, group = LOOPBACK if launch.on_one_machine else launch.host, _group(launch, target)
    deadline = time.monotonic() + timeout
    with contextlib.ExitStack() as stack:
        connection = stack.enter_context(_connect(host, launch.port, deadline, timeout))
        with contextlib.suppress(OSError):
            # Rank 0 may still be turning others away.
            theirs = _read(connection, _BYTES, max(deadline - time.monotonic(), _GREETING_SECONDS))
            secret, mine = _given_secret() or _shared_secret(launch), secrets.token_bytes(_BYTES)
            connection.sendall(mine + _answer(secret, launch.rank, group, theirs + mine))
            answer = _read(connection, _BYTES, _GREETING_SECONDS)
            if hmac.compare_digest(answer, _answer(secret, 0, group, theirs + mine)):
                stack.pop_all()
                return _ready(connection)
    raise CannotJudge(
        f"what listens at {host}:{launch.port} is not rank 0 of this run, or has another secret. "
        f"Start the same command on every rank. {_SHARE}"
    )


def _connect(host: str, port: int, deadline: float, timeout: float) -> socket.socket:
    while True:
        try:
            return socket.create_connection((host, port), _GREETING_SECONDS)
        except OSError as error:
            if time.monotonic() > deadline:
                raise CannotJudge(
                    f"rank 0 did not answer at {host}:{port} within {timeout:g} s "
                    f"({error.strerror or error}). See its output, and open that port."
                ) from None
            time.sleep(_RETRY_SECONDS)


def _admit(connection: socket.socket, secret: bytes, group: str, awaited: list[int]) -> int | None:
    """The rank that the other side proves to be."""
    with contextlib.suppress(OSError):
        connection.sendall(mine := secrets.token_bytes(_BYTES))
        heard = _read(connection, 2 * _BYTES, _GREETING_SECONDS)
        challenges = mine + heard[:_BYTES]
        for rank in awaited:
            if hmac.compare_digest(heard[_BYTES:], _answer(secret, rank, group, challenges)):
                connection.sendall(_answer(secret, 0, group, challenges))
                return rank
    return None


def _group(launch: Launch, target: str) -> str:
    return f"{launch.ranks} for {target}"


def _answer(secret: bytes, rank: int, group: str, challenges: bytes) -> bytes:
    return hmac.digest(secret, challenges + f"rank {rank} of {group}".encode(), "sha256")


def _read(connection: socket.socket, count: int, seconds: float) -> bytes:
    """All of it in that time, however slowly the other side sends."""
    heard, deadline = b"", time.monotonic() + seconds
    while len(heard) < count:
        connection.settimeout(max(deadline - time.monotonic(), 1e-3))
        if not (more := connection.recv(count - len(heard))):
            raise ConnectionResetError
        heard += more
    return heard


def _given_secret() -> bytes:
    secret = os.fsencode(os.environ.get(SECRET_VARIABLE, ""))
    if 0 < len(secret) < _SHORTEST_SECRET:
        raise CannotJudge(
            f"{SECRET_VARIABLE} is easy to guess. Use at least {_SHORTEST_SECRET} characters."
        )
    return secret


@contextlib.contextmanager
def _new_secret(launch: Launch) -> Iterator[bytes]:
    """Unless one is given, it is drawn, and left where only this user's other ranks can read it."""
    if secret := _given_secret():
        yield secret
        return
    path, secret = _secret_path(launch), secrets.token_bytes(_BYTES)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.unlink(missing_ok=True)
        path.touch(0o600, exist_ok=False)
        path.write_bytes(secret)
    except OSError as error:
        raise CannotJudge(
            f"cannot write {path}: {error.strerror}. Set {SECRET_VARIABLE} for every rank."
        ) from None
    try:
        yield secret
    finally:
        path.unlink(missing_ok=True)


def _shared_secret(launch: Launch) -> bytes:
    try:
        return _secret_path(launch).read_bytes()
    except OSError as error:
        raise CannotJudge(
            f"cannot read the run's secret from {error.filename}: {error.strerror}. {_SHARE}"
        ) from None


def _secret_path(launch: Launch) -> Path:
    place = hashlib.sha256(f"{launch.host}:{launch.port}".encode()).hexdigest()[:16]
    return Path.home() / ".cache" / "train-conformance" / f"ranks-{place}"


def _ready(connection: socket.socket) -> socket.socket:
    connection.settimeout(None)
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    return connection
