"""Sharing the cores among all workers of an invocation, across pytest-xdist's processes too."""

import fcntl
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from conformance._core.errors import CannotJudge
from conformance._io.files import locked

_POLL_SECONDS = 0.02


@contextmanager
def occupy(folder: Path, wanted: int, among: int, stop: threading.Event) -> Iterator[None]:
    """Hold `wanted` of the first `among` slots, or all of them. A slot is a locked file."""
    with ExitStack() as stack:
        # One waiter gathers at a time, so that two never each hold half of what they need.
        with locked(folder):
            free = [stack.enter_context((folder / str(x)).open("w")) for x in range(among)]
            while len(free) > max(among - wanted, 0):
                if (slot := next((x for x in free if _take(x.fileno())), None)) is not None:
                    free.remove(slot)
                elif stop.wait(_POLL_SECONDS):
                    raise CannotJudge("interrupted.")
        yield


def _take(descriptor: int) -> bool:
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True
