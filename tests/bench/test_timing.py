"""Clocks, turns, self times and the trace file, without a framework."""

import json
from contextlib import contextmanager
from types import SimpleNamespace

import numpy as np
import pytest

from conformance import Unavailable, begin_phase
from conformance._bench.measurement import Budget, Measurement, profile, time_in_turns
from conformance._core.errors import CannotJudge
from conformance._core.spans import Span, Traced, self_times
from conformance._io import trace as trace_file
from conformance._io.results.result import Result
from conformance._io.trace import Trace
from conformance._training.worker import instruments
from conformance._training.worker.instruments import Instruments, peak_bytes, reset_peak

STEP = Traced([Span("prepare", 0, 10), Span("run", 10, 90)], [Span("conv", 20, 50, "thread 1")])


class Scripted:
    """In place of a worker: each call takes `seconds`, and `log` has the turns."""

    def __init__(self, name, log, seconds, finite=True):
        self.name, self.log, self.seconds, self.finite = name, log, seconds, finite

    def call(self, stage, action, count=0, seconds=0, **_):
        if action == "trace":
            raise CannotJudge("the worker crashed\nwith a long log")
        if action != "time":
            return {}
        self.log.append(self.name)
        samples = [self.seconds] * max(1, min(count, int(seconds / self.seconds)))
        return {"samples": samples, "finite": self.finite, "host": 1, "device": None}


def entry(name, log, seconds=0.001, **more):
    result = Result(name, "train", "bench", "float32")
    return Measurement(
        "train", "", "", result, lambda _: None, Scripted(name, log, seconds, **more)
    )


def test_the_clock_leaves_out_preparing_and_waits_for_the_device(monkeypatch):
    now = [0]

    def taking(seconds):
        return lambda *_: now.append(now[-1] + seconds)

    monkeypatch.setattr(instruments, "time", SimpleNamespace(perf_counter=lambda: now[-1]))
    own = Instruments(SimpleNamespace(synchronise=taking(100)), "cuda")
    assert own.timed(taking(10), taking(1))[1] == 110


@pytest.mark.parametrize(
    ("announced", "phases"),
    [([], "prepare run sync"), (["run", "run", "update"], "prepare run update sync")],
)
def test_phases_cover_the_step_without_gaps(announced, phases):
    traced = Instruments(None, "cpu").traced(lambda _: [*map(begin_phase, announced)], list)[2]
    assert " ".join(x.name for x in traced.phases) == phases
    ends = [x.start + x.duration for x in traced.phases]
    assert [x.start for x in traced.phases[1:]] == ends[:-1]
    assert "has no `profile`" in traced.lack


def test_a_profiler_that_cannot_start_leaves_the_step_and_its_reason():
    @contextmanager
    def refusing(device):
        raise Unavailable(f"none on {device}.")
        yield

    value, _, traced = Instruments(SimpleNamespace(profile=refusing), "cpu").traced(abs, lambda: -3)
    assert (value, traced.events, traced.lack) == (3, [], "none on cpu.")


def test_peak_memory_forgets_what_came_before():
    np.ones(2**28, "u1")
    before = peak_bytes()
    reset_peak()
    assert peak_bytes() < before - 2**27


def test_an_operator_is_not_charged_for_those_inside_it():
    events = [
        Span("conv", 0, 100, "a"),
        Span("gemm", 10, 70, "a"),
        Span("copy", 20, 5, "a"),
        Span("copy", 100, 20, "a"),
        Span("beside", 10, 50, "b"),
        Span("untimed", None, 1, "a"),
    ]
    found = {name: (n, round(x * 1e9)) for name, (n, x) in self_times(events).items()}
    assert list(found.items()) == [
        ("gemm", (1, 65)),
        ("beside", (1, 50)),
        ("conv", (1, 30)),
        ("copy", (2, 25)),
        ("untimed", (1, 1)),
    ]
    assert list(self_times([*events, Span("kernel", 5, 9, "device 0")])) == ["kernel"]


def test_entries_take_turns_and_the_first_place_goes_round():
    log = []
    entries = [entry("a", log), entry("b", log)]
    time_in_turns(entries, Budget(warm_up=100, repeats=100, seconds=10))
    assert "".join(log) == "ab" + "abba" * 5
    assert [(len(x.warm_up), len(x.samples)) for x in entries] == [(100, 100)] * 2


def test_the_budget_cuts_repeats_but_leaves_three():
    quick, slow, slowest = entries = [entry("a", [], x) for x in (0.001, 0.25, 60)]
    time_in_turns(entries, Budget(warm_up=100, repeats=100, seconds=10))
    assert (len(quick.samples), len(slowest.samples)) == (100, 3)
    assert sum(slow.warm_up + slow.samples) == 10


def test_a_diverged_entry_drops_out_alone():
    entries = [entry("a", [], finite=False), entry("b", [])]
    time_in_turns(entries, Budget(0, 5, 10))
    assert (entries[0].result.status, entries[0].samples) == ("error", [])
    assert "Lower --lr" in entries[0].result.message
    assert len(entries[1].samples) == 5


def test_a_crashed_profiler_leaves_the_timing():
    time_in_turns([own := entry("a", [])], Budget(0, 5, 10))
    profile(own, None, None)
    assert own.result.notices == ["no profile: the worker crashed"]
    assert own.timing().median_seconds == 0.001


def test_a_trace_is_whole_after_each_step_and_at_its_limit(tmp_path, monkeypatch):
    (path := tmp_path / "trace.json").write_text("an earlier trace")
    warnings, name = [], 'a "target"\n'
    trace = Trace(path, warnings.append)
    assert path.read_text() == "an earlier trace"
    trace.add(name, "step 0", STEP)
    trace.add(name, "step 1", STEP)
    monkeypatch.setattr(trace_file, "MOST_BYTES", path.stat().st_size)
    for number in range(2, 9):
        trace.add(name, f"step {number}", STEP)
        events = json.loads(path.read_text())["traceEvents"]
    assert events[0]["args"] == {"name": name}
    assert [x["name"] for x in events if x.get("cat") == "step"] == ["step 0", "step 1"]
    assert [(x["dur"], x["tid"] == events[1]["tid"]) for x in events if x["name"] == "conv"] == [
        (0.05, False)
    ] * 2
    assert len(warnings) == 1
    assert "Raise --trace-every" in warnings[0]


def test_a_trace_that_cannot_be_written_is_refused_at_once(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(CannotJudge, match="file"):
        Trace(tmp_path / "file" / "trace.json", pytest.fail)
