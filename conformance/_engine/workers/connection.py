"""A worker process that stays, and answers one message after another."""

import socket
import subprocess
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from conformance._core.contract import Adapter, Refused
from conformance._engine.workers import process
from conformance._engine.workers.group import ProcessGroup, describe_ending
from conformance._engine.workers.settings import Settings
from conformance._worker.channel import Channel
from conformance._worker.serve import Job

_EXIT_SECONDS = 10


class Connection:
    """Where the worker has died, a reply says how, under "died"."""

    def __init__(self, adapter: Adapter, job: Job, folder: Path, settings: Settings) -> None:
        self._settings = settings
        mine, theirs = socket.socketpair()
        mine.settimeout(settings.timeout)
        self._channel, self._crew, self._ending = Channel(mine), None, dict[str, Any]()
        with theirs:
            try:
                self._crew = ProcessGroup(
                    adapter, job | {"channel": theirs.fileno()}, folder, settings
                )
            except OSError as error:
                self._ending = {"died": process.describe_start_failure(error)}
            except BaseException:
                self._channel.close()
                raise

    def ask(self, message: Job | None, arrays: Mapping[str, Any]) -> tuple[Job, dict[str, Any]]:
        """Without a message, wait for the worker to introduce itself."""
        if (crew := self._crew) and not self._ending:
            try:
                if message is not None:
                    self._channel.send(message, arrays)
                reply, results = self._channel.receive()
                return reply if "result" in reply else crew.fault() or reply, results
            except Refused as reason:
                self._ending = {"died": f"sent too much: {reason}"}
                crew.kill()
            except (EOFError, OSError) as error:
                try:
                    wait = 0 if isinstance(error, TimeoutError) else _EXIT_SECONDS
                    ending = describe_ending(crew.processes[0].wait(wait))
                except subprocess.TimeoutExpired:
                    ending = process.describe_hang(self._settings)
                self._ending = crew.fault() or {"died": ending}
                crew.kill()
        return dict(self._ending), {}

    def resident_bytes(self) -> int:
        import psutil

        try:
            own = self._crew.processes if self._crew else []
            return sum(int(psutil.Process(x.pid).memory_info().rss) for x in own)
        except psutil.Error:
            return 0

    def kill(self) -> None:
        """Any thread may call this. It ends another one's `ask`."""
        if crew := self._crew:
            crew.kill()

    def close(self) -> None:
        if crew := self._crew:
            crew.close()
            self._crew = None
        self._channel.close()
