"""The timed spans of a step, and the time that each operator took itself."""

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple


class Span(NamedTuple):
    """In nanoseconds of the wall clock. Some profilers do not tell when an event starts."""

    name: str
    start: int | None
    duration: int
    lane: str = ""


class Traced(NamedTuple):
    phases: list[Span]
    events: list[Span]
    """The framework's own."""
    lack: str = ""
    """Why its profiler could not start."""


def self_times(events: Sequence[Span]) -> dict[str, tuple[int, float]]:
    """Each name's calls and seconds, the longest first. With a device, only its kernels count."""
    events = [x for x in events if x.lane.startswith("device")] or events
    calls, own = Counter(x.name for x in events), Counter[str]()
    enclosing: list[Span] = []
    for event in sorted(events, key=lambda x: (x.lane, x.start or 0, -x.duration)):
        own[event.name] += event.duration
        if event.start is None:
            continue
        while enclosing and not _within(event, enclosing[-1]):
            enclosing.pop()
        if enclosing:
            own[enclosing[-1].name] -= event.duration
        enclosing.append(event)
    return {name: (calls[name], total / 1e9) for name, total in own.most_common()}


def _within(inner: Span, outer: Span) -> bool:
    inner_end, outer_end = ((x.start or 0) + x.duration for x in (inner, outer))
    return inner.lane == outer.lane and inner_end <= outer_end
