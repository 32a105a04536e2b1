"""One workload on each target: timing them in turns, and then profiling them."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import msgspec
import numpy as np

from conformance._core.axes import with_axes
from conformance._core.errors import CannotJudge, Skipped
from conformance._core.spans import Span, Traced, self_times
from conformance._io.results.result import Result
from conformance._io.results.timing import OperatorTime, Timing
from conformance._io.trace import Trace
from conformance._training.clients import TargetClient


@dataclass(eq=False)
class Measurement:
    workload: str
    setting: str
    variant: str
    result: Result
    show: Callable[[str], None]
    client: TargetClient | None = None
    """None once it is out: skipped, failed or wrong."""
    build_seconds: float = 0.0
    first_seconds: float = 0.0
    warm_up: list[float] = field(default_factory=list)
    samples: list[float] = field(default_factory=list)
    host_bytes: int = 0
    device_bytes: int | None = None
    operators: list[OperatorTime] = field(default_factory=list)

    @property
    def contender(self) -> str:
        return with_axes(self.result.target, self.variant)

    @property
    def needs_worker(self) -> bool:
        """Nothing has come of it yet, and it has none, or one that an earlier workload broke."""
        return not self.result.text and not (self.client and self.client.is_sound)

    def ask(self, stage: str, action: str, **arguments: Any) -> Any:
        assert self.client, "it is out"
        self.show(f"{self.contender} / {self.workload}: {stage}")
        return self.client.call(f"{self.workload}, {stage}", action, **arguments)

    def fail(self, error: CannotJudge) -> None:
        result, self.client = self.result, None
        result.status = "skipped" if isinstance(error, Skipped) else "error"
        result.text = str(error).splitlines()[0]
        result.message = "" if isinstance(error, Skipped) else f"{self.contender}: {error}"

    def timing(self) -> Timing:
        low, median, high = np.quantile(self.samples, (0.25, 0.5, 0.75)).tolist()
        environment = self.result.environment
        return Timing(
            target=self.result.target,
            variant=self.variant,
            workload=self.workload,
            setting=self.setting,
            median_seconds=median,
            quartile_seconds=(low, high),
            build_seconds=self.build_seconds,
            compile_seconds=max(0.0, self.first_seconds - median),
            peak_memory_bytes=self.host_bytes,
            device_memory_bytes=self.device_bytes,
            warm_up=len(self.warm_up),
            samples=self.samples,
            operators=self.operators,
            environment={key: x for key, x in environment.items() if key != "ran as"},
        )


@contextmanager
def attempt(*entries: Measurement) -> Iterator[None]:
    """If this fails, these entries are out, and the others go on."""
    try:
        yield
    except CannotJudge as error:
        for entry in entries:
            entry.fail(error)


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
