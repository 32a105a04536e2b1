"""Each kernel that the VM calls, through its instrumentation."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import tvm
from tvm import relax

Event = tuple[str, int, int, str]

_recordings: list[list[Event]] = []


def main_of(executable: Any) -> Callable[..., Any]:
    """An instrument cannot be taken off again, so profiled calls have a VM of their own."""

    @cache
    def function(profiled: bool) -> Any:
        machine = relax.VirtualMachine(executable, tvm.cpu())
        if profiled:
            machine.set_instrument(_instrument())
        return machine["main"]

    return lambda *arguments: function(bool(_recordings))(*arguments)


def _instrument() -> Callable[..., int]:
    starts: list[int] = []

    def note(function: Any, name: str, before: bool, *_: Any) -> int:
        if before:
            starts.append(time.time_ns())
        else:
            start = starts.pop()
            if not name.startswith("vm.builtin."):
                _recordings[-1].append((str(name), start, time.time_ns() - start, "kernels"))
        return int(relax.VMInstrumentReturnKind.NO_OP)

    return note


@contextmanager
def profile(device: str) -> Iterator[list[Event]]:
    _recordings.append([])
    try:
        yield _recordings[-1]
    finally:
        _recordings.pop()
