"""Timing one workload's entries in turns, one at a time, and then profiling them."""

import math
from typing import NamedTuple

import msgspec

from conformance._core.errors import CannotJudge
from conformance._core.spans import Span, Traced, self_times
from conformance._engine.bench.measurement import Measurement, attempt
from conformance._io.results.timing import OperatorTime
from conformance._io.trace import Trace

_ROUNDS = 10
_LEAST_SAMPLES = 3
_WARM_UP_SHARE = 0.5
_PROFILED_CALLS = 3


class Budget(NamedTuple):
    warm_up: int
    repeats: int
    seconds: float
    """For each entry's warm-up and repeats together."""


def time_in_turns(entries: list[Measurement], budget: Budget) -> None:
    """Each round starts with another entry, so that a drift of the machine meets all alike."""
    for entry in (x for x in entries if x.client):
        with attempt(entry):
            entry.ask("warming up", "tidy")
            if budget.warm_up:
                seconds = _WARM_UP_SHARE * budget.seconds
                entry.warm_up = _time(entry, "warming up", budget.warm_up, seconds)
    for turn in range(_ROUNDS):
        start = turn % len(entries)
        for entry in (x for x in entries[start:] + entries[:start] if x.client):
            calls, rounds = budget.repeats - len(entry.samples), _ROUNDS - turn
            seconds = budget.seconds - sum(entry.warm_up) - sum(entry.samples)
            if calls and (seconds > 0 or len(entry.samples) < _LEAST_SAMPLES):
                with attempt(entry):
                    stage = f"round {turn + 1}"
                    entry.samples += _time(
                        entry, stage, math.ceil(calls / rounds), seconds / rounds
                    )


def profile(entry: Measurement, trace: Trace | None, every: int | None) -> None:
    """In further calls, as a profiler slows them. If it fails, the timing still stands."""
    timed = len(entry.samples)
    count = math.ceil(timed / every) if every else min(_PROFILED_CALLS, math.ceil(timed / 5))
    events: list[Span] = []
    try:
        for number in range(count):
            reply = entry.ask("profiling", "trace", workload=entry.workload)
            traced = msgspec.convert(reply["traced"], Traced)
            events += traced.events
            if trace:
                trace.add(entry.contender, f"{entry.workload} {number}", traced)
    except CannotJudge as error:
        entry.result.notices.append(f"no profile: {str(error).splitlines()[0]}")
        return
    if not events:
        entry.result.notices.append(f"no profile: {traced.lack or 'its profiler saw no operator.'}")
    totals = self_times(events).items()
    entry.operators = [OperatorTime(k, calls / count, x / count) for k, (calls, x) in totals]


def _time(entry: Measurement, stage: str, count: int, seconds: float) -> list[float]:
    reply = entry.ask(stage, "time", workload=entry.workload, count=count, seconds=seconds)
    if not reply["finite"]:
        raise CannotJudge("its loss became NaN or infinite, and kernels may skip work. Lower --lr.")
    entry.host_bytes = max(entry.host_bytes, reply["host"])
    if reply["device"] is not None:
        entry.device_bytes = max(entry.device_bytes or 0, reply["device"])
    return list(reply["samples"])
