"""One import for many jobs: a process that has loaded a framework forks a worker for each.

It builds and trains nothing itself, so no job's leftovers reach the next.
"""

import os
import signal
from contextlib import suppress
from pathlib import Path
from typing import Any, NoReturn

from conformance._runtime.worker.channel import Channel

LOG = "log.txt"
_LEFT = 111
"""The exit status of a worker whose job is done."""


def fork_for_each_job(channel: Channel, folder: Path) -> tuple[dict[str, Any], Path]:
    """It returns only in a worker, with what differs from the first job, and the job's folder."""
    job: dict[str, Any] = {}
    while worker := os.fork():
        if (status := os.waitstatus_to_exitcode(os.waitpid(worker, 0)[1])) != _LEFT:
            _end_with(status)
        channel.send({"result": None})
        job, folder = channel.receive()
    os.chdir(folder)
    with open(LOG, "ab") as log:
        os.dup2(log.fileno(), 1)
        os.dup2(log.fileno(), 2)
    return job, Path(folder)


def leave() -> NoReturn:
    os._exit(_LEFT)


def _end_with(status: int) -> NoReturn:
    """The command sees a worker's crash as this process's."""
    if status < 0:
        with suppress(OSError):  # SIGKILL has no handler.
            signal.signal(-status, signal.SIG_DFL)
        signal.raise_signal(-status)
    os._exit(status)
