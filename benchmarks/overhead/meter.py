"""The time and the memory of a command, with all its processes."""

import os
import subprocess
import tempfile
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import psutil

_POLL_SECONDS = 0.01
_POLLS_A_SAMPLE = 10


class Cost(NamedTuple):
    seconds: float
    memory_bytes: int
    """The largest sum of resident sets that a sample saw."""
    output: str
    largest_bytes: int
    """The largest single resident set."""


def measure(
    words: Sequence[str],
    environment: Mapping[str, str] | None = None,
    statuses: Sequence[int] = (0,),
) -> Cost:
    with tempfile.TemporaryFile("w+") as output, tempfile.TemporaryFile("w+") as errors:
        start, peak, largest, polls = time.perf_counter(), 0, 0, 0
        with subprocess.Popen(words, stdout=output, stderr=errors, env=environment) as process:
            while process.poll() is None:
                time.sleep(_POLL_SECONDS)
                if (polls := polls + 1) % _POLLS_A_SAMPLE == 0:
                    each = _resident_bytes(process.pid)
                    peak, largest = max(peak, sum(each)), max([largest, *each])
        seconds = time.perf_counter() - start
        output.seek(0)
        errors.seek(0)
        if process.returncode not in statuses:
            raise SystemExit(f"{' '.join(words)} failed:\n{output.read()}{errors.read()}")
        return Cost(seconds, peak, output.read(), largest)


def seconds_until(words: Sequence[str], text: str) -> float:
    """The command is ended once it has printed that."""
    start, environment = time.perf_counter(), os.environ | {"PYTHONUNBUFFERED": "1"}
    pipes: dict[str, Any] = {"stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
    with subprocess.Popen(words, env=environment, **pipes) as process:
        seen = b""
        while text.encode() not in seen:
            if not process.stdout or not (more := os.read(process.stdout.fileno(), 4096)):
                raise SystemExit(f"{' '.join(words)} never printed {text}:\n{seen.decode()}")
            seen += more
        seconds = time.perf_counter() - start
        process.terminate()
        process.communicate()
    return seconds


def _resident_bytes(pid: int) -> list[int]:
    with suppress(psutil.Error):
        root = psutil.Process(pid)
        return [x.memory_info().rss for x in (root, *root.children(recursive=True))]
    return []
