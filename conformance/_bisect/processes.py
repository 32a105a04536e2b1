"""Running an installer, git, a build or a check, with its output kept for a message."""

import subprocess
import tempfile
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import psutil

from conformance._core.errors import CannotJudge
from conformance._runtime.progress import Progress

_LAST_LINES, _SECONDS_TO_END = 8, 10


class Ended(NamedTuple):
    status: int
    output: str
    errors: str

    @property
    def tail(self) -> str:
        lines = [x for x in (self.output + self.errors).splitlines() if x.strip()]
        return "\n".join(lines[-_LAST_LINES:])


class Runner:
    def __init__(self, progress: Progress) -> None:
        self._progress = progress
        self.subject = ""
        """What is being tried, for the progress line."""

    def run(
        self,
        stage: str,
        words: Sequence[object],
        cwd: Path | None = None,
        environment: Mapping[str, str] | None = None,
    ) -> Ended:
        with (
            tempfile.TemporaryFile("w+", errors="replace") as output,
            tempfile.TemporaryFile("w+", errors="replace") as errors,
            ThreadPoolExecutor(1) as waiter,
        ):
            process = subprocess.Popen(
                list(map(str, words)),
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=errors,
                cwd=cwd,
                env=environment,
            )
            try:
                self._progress.wait([waiter.submit(process.wait)], lambda: {self.subject: stage})
            finally:
                if process.returncode is None:
                    _end_with_children(process.pid)
            output.seek(0)
            errors.seek(0)
            return Ended(process.wait(), output.read(), errors.read())

    def require(
        self,
        stage: str,
        words: Sequence[object],
        cwd: Path | None = None,
        environment: Mapping[str, str] | None = None,
    ) -> str:
        """Its standard output, if it succeeds."""
        ended = self.run(stage, words, cwd, environment)
        if ended.status:
            raise CannotJudge(f"{stage} failed:\n{ended.tail}")
        return ended.output


def _end_with_children(pid: int) -> None:
    with suppress(psutil.NoSuchProcess):
        family = [root := psutil.Process(pid), *root.children(recursive=True)]
        for process in family:
            with suppress(psutil.NoSuchProcess):
                process.terminate()
        for process in psutil.wait_procs(family, _SECONDS_TO_END)[1]:
            with suppress(psutil.NoSuchProcess):
                process.kill()
