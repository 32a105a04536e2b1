"""The time and the memory of a command, with all its processes."""

import subprocess
import tempfile
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import NamedTuple

import psutil

_POLL_SECONDS = 0.01
_POLLS_A_SAMPLE = 10


class Cost(NamedTuple):
    seconds: float
    memory_bytes: int
    """The largest sum of resident sets that a sample saw."""
    output: str


def measure(
    words: Sequence[str],
    environment: Mapping[str, str] | None = None,
    statuses: Sequence[int] = (0,),
) -> Cost:
    with tempfile.TemporaryFile("w+") as output, tempfile.TemporaryFile("w+") as errors:
        start, peak, polls = time.perf_counter(), 0, 0
        with subprocess.Popen(words, stdout=output, stderr=errors, env=environment) as process:
            while process.poll() is None:
                time.sleep(_POLL_SECONDS)
                if (polls := polls + 1) % _POLLS_A_SAMPLE == 0:
                    peak = max(peak, _resident_bytes(process.pid))
        seconds = time.perf_counter() - start
        output.seek(0)
        errors.seek(0)
        if process.returncode not in statuses:
            raise SystemExit(f"{' '.join(words)} failed:\n{output.read()}{errors.read()}")
        return Cost(seconds, peak, output.read())


def _resident_bytes(pid: int) -> int:
    with suppress(psutil.Error):
        root = psutil.Process(pid)
        return sum(x.memory_info().rss for x in (root, *root.children(recursive=True)))
    return 0
