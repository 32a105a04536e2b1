"""A worker process that stays, and answers one message after another."""

import socket
import subprocess
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from conformance._contract import Adapter
from conformance._workers import process
from conformance._workers.channel import Channel
from conformance._workers.serve import Job
from conformance._workers.settings import Settings

_EXIT_SECONDS = 10


class Link:
    """Where the worker has died, a reply says how, under "died"."""

    def __init__(self, adapter: Adapter, job: Job, folder: Path, settings: Settings) -> None:
        self._settings, python = settings, settings.interpreter(adapter)
        mine, theirs = socket.socketpair()
        mine.settimeout(settings.timeout)
        self._channel, self._child, self._ending = Channel(mine), None, ""
        with theirs:
            process.write_job(adapter, job | {"channel": theirs.fileno()}, folder)
            try:
                self._child = process.start_process(python, folder, settings, (theirs.fileno(),))
            except OSError as error:
                self._ending = process.describe_start_failure(error)

    def ask(self, message: Job | None, arrays: Mapping[str, Any]) -> tuple[Job, dict[str, Any]]:
        """Without a message, wait for the worker to introduce itself."""
        if self._child and not self._ending:
            try:
                if message is not None:
                    self._channel.send(message, arrays)
                return self._channel.receive()
            except (EOFError, OSError) as error:
                try:
                    wait = 0 if isinstance(error, TimeoutError) else _EXIT_SECONDS
                    self._ending = process.describe_ending(self._child.wait(wait))
                except subprocess.TimeoutExpired:
                    self._ending = process.describe_hang(self._settings)
                self.kill()
        return {"died": self._ending}, {}

    def resident_bytes(self) -> int:
        import psutil

        try:
            return int(psutil.Process(self._child.pid).memory_info().rss) if self._child else 0
        except psutil.Error:
            return 0

    def kill(self) -> None:
        """Any thread may call this. It ends another one's `ask`."""
        if self._child:
            process.kill_group(self._child)

    def close(self) -> None:
        if child := self._child:
            with child:
                self.kill()
            self._child = None
        self._channel.close()
