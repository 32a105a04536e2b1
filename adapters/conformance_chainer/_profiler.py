"""Each function that Chainer runs, through a function hook."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import chainer

Event = tuple[str, int, int, str]


class _Clock(chainer.FunctionHook):
    """A backward pass runs functions of its own, so the forward hooks see it too."""

    def __init__(self) -> None:
        self.events: list[Event] = []
        self._starts: list[int] = []

    def forward_preprocess(self, function: Any, arrays: Any) -> None:
        self._starts.append(time.time_ns())

    def forward_postprocess(self, function: Any, arrays: Any) -> None:
        start = self._starts.pop()
        self.events.append((type(function).__name__, start, time.time_ns() - start, "functions"))


@contextmanager
def profile(device: str) -> Iterator[list[Event]]:
    with _Clock() as clock:
        yield clock.events
