"""The parts of a step, as its trainer announces them."""

import time
from collections.abc import Iterator
from contextlib import contextmanager

Mark = tuple[str, int]
"""A phase, and the nanosecond of the wall clock at which it began."""

_recordings: list[list[Mark]] = []


def begin_phase(name: str) -> None:
    """For ``--trace``: from here on the step is in "run", "update" or "sync".

    A step starts in "prepare". Call this outside compiled code. Untraced, it does nothing.
    """
    for marks in _recordings:
        if marks[-1][0] != name:
            marks.append((name, time.time_ns()))


@contextmanager
def recording() -> Iterator[list[Mark]]:
    _recordings.append([("prepare", time.time_ns())])
    try:
        yield _recordings[-1]
    finally:
        _recordings.pop()
