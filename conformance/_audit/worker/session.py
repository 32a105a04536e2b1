"""The audit of a script in a worker, and the file in which the command gets its result."""

import os
import random
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, NoReturn

import numpy.random

from conformance._audit.worker.auditor import Audit
from conformance._audit.worker.recorder import Recorder
from conformance._audit.worker.schedule import Plan
from conformance._audit.worker.weights import Handover
from conformance._core.errors import CannotJudge
from conformance._runtime.worker.channel import save_message

SUMMARY = "summary"


class Session:
    def __init__(self, job: dict[str, Any], folder: Path, stop: Callable[[], NoReturn]) -> None:
        self._job, self._folder, self._process = job, folder, os.getpid()
        self._audit = Audit(Plan(**job["plan"]), self._save_so_far, stop)
        self._audit.judging = job.get("judging", True)
        self._audit.correcting = job.get("correcting", False)
        self._handover = Handover(**job["handover"]) if "handover" in job else None
        self._recorder: Recorder | None = None
        self._refusal = ""

    def seed(self) -> None:
        random.seed(0)
        numpy.random.seed(0)

    def follow(self, framework: str) -> None:
        self._audit.follow(framework, self._job["audits"][framework])
        if (self._job.get("ranks", 1) > 1 or self._handover) and not self._audit.failure:
            self._audit.guarded(self._record)(framework)

    def _record(self, framework: str) -> None:
        """Of several frameworks, the last to be imported."""
        audit, ranks = self._audit, self._job.get("ranks", 1)
        try:
            with audit.paused():
                recorder = Recorder(audit, framework, self._folder, ranks, self._handover)
        except CannotJudge as reason:
            self._refusal = str(reason)
            return
        others = (x for x in audit.listeners if x is not self._recorder)
        audit.listeners[:], self._recorder = [*others, recorder], recorder

    def finish(self, ending: str, stopped: bool = False) -> None:
        """If the audit `stopped` the script, this is in the middle of one of its calls."""
        audit, recorder = self._audit, self._recorder
        try:
            audit.finish()
            if recorder and not audit.failure:
                self._refusal = self._refusal or recorder.refusal
                with audit.paused():
                    recorder.finish(settled=stopped)
        finally:
            self._save(ending=ending, stopped=stopped, refusal=self._refusal)
            if not stopped:
                audit.close()

    def _save_so_far(self) -> None:
        """In case the script crashes. If the disk is full now, it may not be at the end."""
        if os.getpid() == self._process:
            with suppress(OSError):
                self._save()

    def _save(self, **outcome: Any) -> None:
        # The temporary folder may be cleaned during a long run.
        self._folder.mkdir(parents=True, exist_ok=True)
        save_message(self._folder / SUMMARY, self._audit.summary() | outcome)
