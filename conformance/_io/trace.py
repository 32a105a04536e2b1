"""A Chrome trace, as Perfetto opens it. The file is whole after each step that is added."""

import hashlib
import json
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from conformance._core.errors import CannotJudge
from conformance._core.spans import Span, Traced, self_times
from conformance._io.files import write_failure
from conformance._io.ownership import SEAL

FORMAT = 1
MOST_BYTES = 2**28
_HEAD = b'{"otherData":{"generator":"train-conformance","format":%d},"traceEvents":[\n' % FORMAT
START = rb'{"otherData":{"generator":"train-conformance"'
_BEFORE_DIGEST, _AFTER_DIGEST = b'\n],"seal":"' + SEAL, b'"}\n'
_OWN_LANE = "steps"

Event = dict[str, Any]


class Trace:
    """An earlier file stays until there is a step to write. A full disk ends only the trace."""

    def __init__(self, path: Path, warn: Callable[[str], None]) -> None:
        self._path, self._warn = path, warn
        self._origin, self._length, self._lock = time.time_ns(), 0, threading.Lock()
        self._numbers: dict[tuple[str, ...], int] = {}
        self._digest = hashlib.sha256()
        self.is_open = True
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            new = not path.exists()
            path.open("ab").close()
            if new:
                path.unlink()
        except OSError as error:
            raise write_failure(path, error) from None

    def add(self, process: str, name: str, traced: Traced, **facts: Any) -> None:
        """A span over the phases, which holds the totals of the events that have no start."""
        first, last = traced.phases[0], traced.phases[-1]
        duration = (last.start or 0) + last.duration - (first.start or 0)
        if totals := self_times([x for x in traced.events if x.start is None]):
            facts["operators, ms"] = {k: round(1000 * x, 3) for k, (_, x) in totals.items()}
        if traced.lack:
            facts["no operators"] = traced.lack
        spans = [("step", Span(name, first.start, duration), facts)]
        spans += [("phase", x, {}) for x in traced.phases]
        spans += [("framework", x, {}) for x in traced.events if x.start is not None]
        self._write(process, spans)

    def add_span(self, process: str, span: Span) -> None:
        self._write(process, [("suite", span, {})])

    def _write(self, process: str, spans: list[tuple[str, Span, Event]]) -> None:
        with self._lock:
            if not self.is_open:
                return
            events = (event for entry in spans for event in self._events(process, *entry))
            text = ",\n".join(json.dumps(x, separators=(",", ":")) for x in events).encode()
            try:
                self._append((b",\n" if self._length else _HEAD) + text)
            except CannotJudge as error:
                self.is_open = False
                self._warn(f"the trace ends here: {error}")

    def _append(self, content: bytes) -> None:
        self._digest.update(content)
        whole = self._digest.copy()
        whole.update(_BEFORE_DIGEST + _AFTER_DIGEST)
        tail = _BEFORE_DIGEST + whole.hexdigest().encode() + _AFTER_DIGEST
        if self._length + len(content) + len(tail) > MOST_BYTES:
            raise CannotJudge(f"its limit is {MOST_BYTES // 2**20} MiB. Raise --trace-every.")
        try:
            with self._path.open("r+b" if self._length else "wb") as file:
                file.seek(self._length)
                file.write(content + tail)
        except OSError as error:
            raise write_failure(self._path, error) from None
        self._length += len(content)

    def _events(self, process: str, kind: str, span: Span, facts: Event) -> Iterator[Event]:
        lane = (process, span.lane or _OWN_LANE)
        new = [key for key in (lane[:1], lane) if key not in self._numbers]
        for key in new:
            self._numbers[key] = len(self._numbers) + 1
        place = {"pid": self._numbers[lane[:1]], "tid": self._numbers[lane]}
        for key in new:
            what = "thread_name" if key[1:] else "process_name"
            yield {"ph": "M", "name": what, **place, "args": {"name": key[-1]}}
        times = {"ts": ((span.start or 0) - self._origin) / 1000, "dur": span.duration / 1000}
        event = {"ph": "X", "name": span.name, "cat": kind, **place, **times}
        yield event | {"args": facts} if facts else event
