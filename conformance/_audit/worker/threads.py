"""The script's threads. Only the one that trains judges, so nothing else needs a lock."""

import threading
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager


class _Local(threading.local):
    is_followed = False
    pauses = 0


class Threads:
    """A framework's own backward threads are not followed. They act for the one that trains."""

    def __init__(self) -> None:
        self._local, self._pauses = _Local(), 0
        self._waiting: deque[Callable[[], None]] = deque()
        self.follow()
        self.train_here()

    def follow(self) -> None:
        self._local.is_followed = True

    def train_here(self) -> None:
        self._trainer = threading.get_ident()

    @property
    def is_aside(self) -> bool:
        return self._local.is_followed and threading.get_ident() != self._trainer

    @property
    def is_paused(self) -> bool:
        return bool(self._local.pauses if self.is_aside else self._pauses)

    @contextmanager
    def paused(self) -> Iterator[None]:
        is_aside = self.is_aside
        self._pause(1, is_aside)
        try:
            yield
        finally:
            self._pause(-1, is_aside)

    def _pause(self, change: int, is_aside: bool) -> None:
        if is_aside:
            self._local.pauses += change
        else:
            self._pauses += change

    def hand_in(self, action: Callable[[], None]) -> None:
        self._waiting.append(action)

    def due(self) -> Iterator[Callable[[], None]]:
        """What has been handed in, if this thread is the one that trains."""
        while self._waiting and not self.is_aside:
            yield self._waiting.popleft()
