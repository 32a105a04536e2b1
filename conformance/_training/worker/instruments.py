"""Measuring a call's time and memory, with whichever of the optional functions an adapter has."""

import ctypes
import gc
import re
import resource
import sys
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any, TypeVar

from conformance._core.contract import Unavailable
from conformance._core.phases import begin_phase, recording
from conformance._core.spans import Span, Traced

T = TypeVar("T")


class Instruments:
    def __init__(self, adapter: Any, device: str) -> None:
        self._adapter, self._device = adapter, device

    def synchronise(self) -> None:
        if hasattr(self._adapter, "synchronise"):
            self._adapter.synchronise(self._device)

    def device_memory(self) -> int | None:
        """Its peak since the last time that this was asked."""
        if self._device == "cpu" or not hasattr(self._adapter, "peak_memory"):
            return None
        return int(self._adapter.peak_memory(self._device))

    def timed(self, act: Callable[[T], Any], prepare: Callable[[], T]) -> tuple[Any, float]:
        """The clock stops when the device has finished."""
        given, start = prepare(), time.perf_counter()
        value = act(given)
        self.synchronise()
        return value, time.perf_counter() - start

    def traced(
        self, act: Callable[[T], Any], prepare: Callable[[], T]
    ) -> tuple[Any, float, Traced]:
        with ExitStack() as stack:
            events, lack = self._profile(stack)
            marks = stack.enter_context(recording())
            given, start = prepare(), time.time_ns()
            value = act(given)
            if all(name != "run" for name, _ in marks):
                marks.insert(1, ("run", start))
            begin_phase("sync")
            self.synchronise()
            end = time.time_ns()
        ends = [*(at for _, at in marks[1:]), end]
        phases = [Span(name, at, to - at) for (name, at), to in zip(marks, ends, strict=True)]
        return value, (end - start) / 1e9, Traced(phases, [Span(*x) for x in events], lack)

    def _profile(self, stack: ExitStack) -> tuple[list[Any], str]:
        if not hasattr(self._adapter, "profile"):
            return [], "its adapter has no `profile`."
        try:
            return stack.enter_context(self._adapter.profile(self._device)), ""
        except Unavailable as lack:
            return [], str(lack)


def release_free_memory() -> None:
    """So that what earlier work left in the heap does not count."""
    gc.collect()
    with suppress(AttributeError):
        ctypes.CDLL(None).malloc_trim(0)


def reset_peak() -> None:
    """Only Linux can. Elsewhere the peak is that of the process's whole life."""
    with suppress(OSError):
        Path("/proc/self/clear_refs").write_text("5")


def peak_bytes() -> int:
    with suppress(OSError):
        if found := re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text()):
            return int(found[1]) * 1024
    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit
