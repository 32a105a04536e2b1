"""A worker that stays for many operator examples, and is replaced when it dies."""

import socket
import subprocess
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from conformance._errors import Skipped
from conformance._targets import KnownTarget
from conformance._workers import process
from conformance._workers.channel import Channel
from conformance._workers.serve import Job
from conformance._workers.settings import Settings

_MOST_BYTES = 5 * 2**29
"""Compilers keep every graph that they have built, so a worker past this size is replaced."""
_LOG_LINES = 60
_EXIT_SECONDS = 10


class Resident:
    def __init__(self, target: KnownTarget, settings: Settings, scratch: Path) -> None:
        self.target, self.settings = target, settings
        self.folder = Path(tempfile.mkdtemp(prefix=f"{target.name}-", dir=scratch))
        self._living: tuple[subprocess.Popen[bytes], Channel] | None = None
        self._introduction: Job = {}
        self._last_call: Job = {}

    @property
    def versions(self) -> dict[str, str]:
        return dict(self._introduced()["versions"])

    @property
    def operators(self) -> list[str]:
        return list(self._introduced()["operators"])

    def ask(self, call: Job, arrays: Mapping[str, Any]) -> tuple[Job, dict[str, Any]]:
        """If the worker dies, the message says how under "died", and the next call starts anew."""
        if call != self._last_call and self._is_bloated():
            self.close()
        self._last_call = call
        channel = (self._living or self._start())[1]
        try:
            channel.send(call, arrays)
            return channel.receive()
        except (EOFError, OSError) as error:
            ending = self._bury(error)
        return {"died": ending, "log": process.tail(self.folder / "log.txt", _LOG_LINES)}, {}

    def close(self) -> None:
        if self._living:
            (child, channel), self._living = self._living, None
            with child:
                process.kill_group(child)
            channel.close()

    def _introduced(self) -> Job:
        if not self._introduction:
            self._start()
        return self._introduction

    def _start(self) -> tuple[subprocess.Popen[bytes], Channel]:
        adapter, settings = self.target.adapter, self.settings
        python = settings.interpreter(adapter)
        if not adapter.operators:
            raise Skipped(f"the {adapter.name} adapter names no `operators` modules.")
        mine, theirs = socket.socketpair()
        mine.settimeout(settings.timeout)
        job = {"mode": self.target.spec.mode, "device": settings.device}
        process.write_job(
            adapter,
            job | {"operators": adapter.operators, "channel": theirs.fileno()},
            self.folder,
        )
        try:
            with theirs:
                child = process.start_process(python, self.folder, settings, (theirs.fileno(),))
            self._living = child, Channel(mine)
            outcome = self._living[1].receive()[0]
        except (EOFError, OSError) as error:
            outcome = {"died": self._bury(error)}
        if "result" not in outcome:
            self.close()
            mine.close()
        self._introduction = process.unwrap(outcome, adapter, self.folder, settings)
        assert self._living
        return self._living

    def _bury(self, error: EOFError | OSError) -> str:
        if not self._living:
            assert isinstance(error, OSError)
            return process.describe_start_failure(error)
        try:
            wait = 0 if isinstance(error, TimeoutError) else _EXIT_SECONDS
            return process.describe_ending(self._living[0].wait(wait))
        except subprocess.TimeoutExpired:
            return process.describe_hang(self.settings)
        finally:
            self.close()

    def _is_bloated(self) -> bool:
        import psutil

        if not self._living or self._living[0].poll() is not None:
            return False
        return bool(psutil.Process(self._living[0].pid).memory_info().rss > _MOST_BYTES)
