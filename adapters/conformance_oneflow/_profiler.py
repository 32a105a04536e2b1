"""Waiting for OneFlow's virtual machine, and asking it what it ran."""

from collections.abc import Iterator
from contextlib import contextmanager

from conformance import Unavailable
from conformance_oneflow import _internals
from conformance_oneflow._libraries import flow

Event = tuple[str, None, int, str]


def synchronise(device: str) -> None:
    """Calls return before their kernels have run, on a CPU too."""
    _internals.native().eager.Sync()


@contextmanager
def profile(device: str) -> Iterator[list[Event]]:
    """It gives durations alone, and only of eager kernels."""
    if _internals.native().flags.with_cuda() and not flow.cuda.is_available():
        raise Unavailable("the profiler of OneFlow's CUDA build aborts without a GPU.")
    kinds, on_gpu = flow.profiler.ProfilerActivity, device.startswith("cuda")
    events: list[Event] = []
    with flow.profiler.profile(activities=[kinds.CPU, *[kinds.CUDA] * on_gpu]) as profiler:
        yield events
    for x in (x for x in profiler.events() if x.event_type.name == "Kernel"):
        microseconds = (x.cuda_time_total or 0) if on_gpu else x.cpu_time_total
        events.append((x.name, None, round(1000 * microseconds), "device" if on_gpu else "kernels"))
