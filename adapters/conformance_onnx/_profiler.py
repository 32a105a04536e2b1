"""ONNX Runtime's profiler, which a session can have only from its start."""

import json
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from weakref import WeakSet

Event = tuple[str, int, int, str]

_profiling: list[None] = []


class Profiled:
    """A session, for which a profiled twin stands in while `profile` lasts."""

    def __init__(self, usual: Any, open_twin: Callable[[str], Any]) -> None:
        self._usual, self._open_twin = usual, open_twin
        self.current = usual
        _sessions.add(self)
        if _profiling:
            self.start()

    def start(self) -> None:
        self.current = self._open_twin(f"profile-{id(self)}")

    def stop(self) -> Iterator[Event]:
        twin, self.current = self.current, self._usual
        origin, path = twin.get_profiling_start_time_ns(), Path(twin.end_profiling())
        records = json.loads(path.read_bytes())
        path.unlink()
        for x in (x for x in records if x["name"].endswith("_kernel_time")):
            yield x["args"]["op_name"], origin + 1000 * x["ts"], 1000 * x["dur"], "kernels"


_sessions: WeakSet[Profiled] = WeakSet()


@contextmanager
def profile(device: str) -> Iterator[list[Event]]:
    events: list[Event] = []
    for session in _sessions:
        session.start()
    _profiling.append(None)
    try:
        yield events
    finally:
        _profiling.pop()
        events += (event for session in _sessions for event in session.stop())
