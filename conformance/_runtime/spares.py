"""Processes that have imported a framework, and wait to fork a worker for the next job."""

import threading
from typing import NamedTuple

from conformance._runtime.group import ProcessGroup
from conformance._runtime.worker.channel import Channel


class Spare(NamedTuple):
    kind: object
    """It serves only the jobs that would have been started the same way."""
    group: ProcessGroup
    channel: Channel

    def close(self) -> None:
        self.group.close()
        self.channel.close()


class Spares:
    def __init__(self, most: int) -> None:
        self._most, self._lock = most, threading.Lock()
        self._waiting: list[Spare] = []

    def take(self, kind: object) -> Spare | None:
        with self._lock:
            for spare in self._waiting:
                if spare.kind == kind and spare.group.processes[0].poll() is None:
                    self._waiting.remove(spare)
                    return spare
        return None

    def keep(self, spare: Spare) -> None:
        """Those that have waited longest make room."""
        with self._lock:
            self._waiting.append(spare)
            while len(self._waiting) > self._most:
                self._waiting.pop(0).close()

    def close(self) -> None:
        """Once every worker has ended."""
        while self._waiting:
            self._waiting.pop().close()
