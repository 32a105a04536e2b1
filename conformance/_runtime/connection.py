"""The parent's end of a worker: requests go out, and outcomes become results or errors."""

import select
import socket
import subprocess
import tempfile
import time
from pathlib import Path
from typing import Any

from conformance._core.contract import Adapter, Refused
from conformance._core.errors import CannotJudge, Skipped, WorkerFailed
from conformance._runtime.group import (
    ProcessGroup,
    describe_ending,
    rank_folder,
    worker_environment,
)
from conformance._runtime.settings import Settings, missing
from conformance._runtime.spares import Spare, Spares
from conformance._runtime.worker.channel import Channel
from conformance._runtime.worker.forks import LOG
from conformance._runtime.worker.service import PROGRESS, Job, Service

_POLL_SECONDS = 0.25
_EXIT_SECONDS = 10
_LOG_LINES = 40


class Connection:
    """The worker starts at once, and `introduce` comes first."""

    def __init__(
        self,
        adapter: Adapter,
        service: type[Service],
        job: Job,
        folder: Path,
        settings: Settings,
        spares: Spares | None = None,
    ) -> None:
        """With `spares`, it may be forked from one, and may leave one there."""
        self.folder, self._adapter, self._settings = folder, adapter, settings
        self.is_sound = True
        """False once the worker has raised or died."""
        self._spares, self._forked, self._idle = spares, False, False
        self._group: ProcessGroup | None = None
        self._channel: Channel
        self._ending: Job = {}
        variables = worker_environment(job.get("setup", {}), settings)
        self._kind = adapter.module, service, frozenset(variables.items())
        if spares and (spare := spares.take(self._kind)):
            self._group, self._channel = spare.group, spare.channel
            self._channel.send([job, str(folder)])
            return
        mine, theirs = socket.socketpair()
        mine.settimeout(settings.timeout)
        self._channel = Channel(mine)
        with theirs:
            job = {"service": service, "device": settings.device, "channel": theirs.fileno()} | job
            job["forks"] = spares is not None
            try:
                self._group = ProcessGroup(adapter, job, folder, settings)
            except OSError as error:
                self._channel.close()
                self._ending = {"died": describe_start_failure(error)}
            except BaseException:
                self._channel.close()
                raise

    def wait(self) -> Any:
        """For what the worker says unasked."""
        return self._unwrap(self._exchange(None))

    def introduce(self) -> Any:
        return self.wait()

    def call(self, stage: str, action: str, /, **arguments: Any) -> Any:
        """The result of that method of the service. Any other outcome is an error or a skip."""
        return self._unwrap(self.ask(stage, action, **arguments))

    def ask(self, stage: str, action: str, /, **arguments: Any) -> Job:
        """The outcome as it is. If the worker has died, it says how under "died"."""
        return self._exchange({"stage": stage, "action": action, "arguments": arguments})

    @property
    def stage(self) -> str:
        return "".join(tail(self.folder / PROGRESS, 1)) or "start-up"

    def resident_bytes(self) -> int:
        import psutil

        try:
            own = self._group.processes if self._group else []
            return sum(int(psutil.Process(x.pid).memory_info().rss) for x in own)
        except psutil.Error:
            return 0

    def kill(self) -> None:
        """Any thread may call this. It ends another one's request."""
        if group := self._group:
            group.kill()

    def close(self) -> None:
        group, spares, left = self._group, self._spares, False
        try:
            left = self._forked and self._idle and "result" in self.ask("", "leave")
        finally:
            self._group, self._forked = None, False
            if left and group and spares:
                spares.keep(Spare(self._kind, group, self._channel))
            elif group:
                group.close()
                self._channel.close()

    def _exchange(self, request: Job | None) -> Job:
        if (group := self._group) and not self._ending:
            try:
                self._idle = False
                if request:
                    self._channel.send(request)
                self._await_reply(group)
                reply: Job = self._channel.receive()
                self._idle, self._forked = True, reply.pop("forked", self._forked)
                return reply if "result" in reply else group.fault() or reply
            except Refused as reason:
                self._ending = {"died": f"sent too much: {reason}"}
            except (EOFError, OSError) as error:
                try:
                    wait = 0 if isinstance(error, TimeoutError) else _EXIT_SECONDS
                    ending = describe_ending(group.processes[0].wait(wait))
                except subprocess.TimeoutExpired:
                    ending = (
                        f"hung: no progress for {self._settings.timeout:g} s. If it is only slow, "
                        "raise --worker-timeout."
                    )
                self._ending = group.fault() or {"died": ending}
            group.kill()
        return dict(self._ending)

    def _await_reply(self, group: ProcessGroup) -> None:
        """A launched rank other than 0 only follows, and has no progress to show."""
        launch, poller = self._settings.launch, select.poll()
        poller.register(self._channel.connection, select.POLLIN)
        last, since = "", time.monotonic()
        while not poller.poll(1000 * _POLL_SECONDS):
            if group.processes[0].poll() is not None:
                raise EOFError
            if (now := self.stage) != last or (launch and launch.rank):
                last, since = now, time.monotonic()
            if time.monotonic() - since > self._settings.timeout:
                raise TimeoutError

    def _unwrap(self, outcome: Job) -> Any:
        match outcome:
            case {"result": result}:
                return result
            case {"missing": _}:
                raise absent(self._adapter, self._settings)
            case {"unavailable": reason}:
                raise Skipped(reason)
            case {"refused": reason}:
                raise CannotJudge(reason)
        self.is_sound, rank, who = False, outcome.get("rank", 0), "the worker"
        what = outcome.get("died") or f"raised {outcome['raised'].splitlines()[0]}"
        if rank or rank_folder(self.folder, 1).exists():
            # Rank 0 waits for whichever hangs.
            who = "some rank" if what.startswith("hung") else f"rank {rank}"
        lines = tail(rank_folder(self.folder, rank) / LOG, _LOG_LINES)
        log, python = (
            "".join(f"\n  | {x}" for x in lines),
            self._settings.interpreter(self._adapter),
        )
        raise WorkerFailed(
            f"{who} {what}\n  during  {self.stage}\n  python  {python}"
            + (f"\n  its last output:{log}" if log else "")
        )


def worker_folder(scratch: Path, name: str) -> Path:
    return Path(tempfile.mkdtemp(prefix=f"{name}-", dir=scratch))


def absent(adapter: Adapter, settings: Settings) -> CannotJudge:
    """An error if the user named the interpreter, and else a skip."""
    if adapter.name not in settings.pythons:
        return missing(adapter)
    return CannotJudge(
        f"{settings.pythons[adapter.name]} has no {adapter.requires}. Install it there, or correct "
        f"--python or CONFORMANCE_PYTHON_{adapter.name.upper()}."
    )


def describe_start_failure(error: OSError) -> str:
    return f"could not start: {error.strerror}. Correct --python."


def tail(path: Path, lines: int) -> list[str]:
    if not path.exists():
        return []
    with path.open("rb") as file:
        file.seek(max(0, path.stat().st_size - 200 * max(lines, 10)))
        return file.read().decode(errors="replace").splitlines()[-lines:]
