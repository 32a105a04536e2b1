"""A worker that stays for many operator examples, and is replaced when it dies."""

from pathlib import Path

from conformance._core.contract import Arrays
from conformance._core.errors import CannotJudge, Skipped
from conformance._io.targets import KnownTarget
from conformance._runtime.connection import Connection, tail, worker_folder
from conformance._runtime.settings import Settings
from conformance._runtime.worker.forks import LOG
from conformance._runtime.worker.service import Job
from conformance._search.worker.service import OperatorService

_MOST_BYTES = 5 * 2**29
"""Compilers keep every graph that they have built, so a worker past this size is replaced."""
_LOG_LINES = 60


class OperatorClient:
    def __init__(self, target: KnownTarget, settings: Settings, scratch: Path) -> None:
        self.target, self.settings = target, settings
        self.folder = worker_folder(scratch, target.name)
        self._connection: Connection | None = None
        self._introduction: Job = {}
        self._last_call: object = None

    @property
    def versions(self) -> dict[str, str]:
        return dict(self._introduced()["versions"])

    @property
    def operators(self) -> list[str]:
        return list(self._introduced()["operators"])

    @property
    def joinable(self) -> list[str]:
        """The operators of which many calls can share a graph."""
        return list(self._introduced()["joinable"])

    def ask(self, call: Job | list[Job], inputs: Arrays | list[Arrays]) -> Job:
        """If the worker dies, the outcome says how under "died", and the next call starts anew."""
        if (
            call != self._last_call
            and self._connection
            and self._connection.resident_bytes() > _MOST_BYTES
        ):
            self.close()
        self._last_call = call
        outcome = (self._connection or self._start()).ask("", "run", call=call, inputs=inputs)
        if "died" in outcome:
            self.close()
            outcome["log"] = tail(self.folder / LOG, _LOG_LINES)
        return outcome

    def close(self) -> None:
        if self._connection:
            connection, self._connection = self._connection, None
            connection.close()

    def _introduced(self) -> Job:
        if not self._introduction:
            self._start()
        return self._introduction

    def _start(self) -> Connection:
        adapter, settings = self.target.adapter, self.settings
        settings.interpreter(adapter)
        if not adapter.operators:
            raise Skipped(f"the {adapter.name} adapter names no `operators` modules.")
        job = {"mode": self.target.spec.mode, "operators": adapter.operators}
        self._connection = connection = Connection(
            adapter, OperatorService, job, self.folder, settings
        )
        try:
            self._introduction = connection.introduce()
        except CannotJudge:
            self.close()
            raise
        return connection
