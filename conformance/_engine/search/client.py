"""A worker that stays for many operator examples, and is replaced when it dies."""

import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from conformance._core.errors import Skipped
from conformance._engine.workers import process
from conformance._engine.workers.connection import Connection
from conformance._engine.workers.settings import Settings
from conformance._io.targets import KnownTarget
from conformance._worker.serve import Job

_MOST_BYTES = 5 * 2**29
"""Compilers keep every graph that they have built, so a worker past this size is replaced."""
_LOG_LINES = 60


class OperatorClient:
    def __init__(self, target: KnownTarget, settings: Settings, scratch: Path) -> None:
        self.target, self.settings = target, settings
        self.folder = Path(tempfile.mkdtemp(prefix=f"{target.name}-", dir=scratch))
        self._link: Connection | None = None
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
        if call != self._last_call and self._link and self._link.resident_bytes() > _MOST_BYTES:
            self.close()
        self._last_call = call
        message, results = (self._link or self._start()).ask(call, arrays)
        if "died" in message:
            self.close()
            message["log"] = process.tail(self.folder / "log.txt", _LOG_LINES)
        return message, results

    def close(self) -> None:
        if self._link:
            link, self._link = self._link, None
            link.close()

    def _introduced(self) -> Job:
        if not self._introduction:
            self._start()
        return self._introduction

    def _start(self) -> Connection:
        adapter, settings = self.target.adapter, self.settings
        settings.interpreter(adapter)
        if not adapter.operators:
            raise Skipped(f"the {adapter.name} adapter names no `operators` modules.")
        job = {"mode": self.target.spec.mode, "device": settings.device}
        link = Connection(adapter, job | {"operators": adapter.operators}, self.folder, settings)
        self._link = link
        outcome = link.ask(None, {})[0]
        if "result" not in outcome:
            self.close()
        self._introduction = process.unwrap(outcome, adapter, self.folder, settings)
        return link
