"""The audit of a script in a worker, and the file in which the command gets its result."""

import random
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, NoReturn

import numpy.random

from conformance._audit.worker.auditor import Audit
from conformance._audit.worker.recording.recorder import Recorder
from conformance._audit.worker.recording.weights import Handover
from conformance._audit.worker.schedule import Plan
from conformance._core.errors import CannotJudge
from conformance._runtime.worker.channel import save_message

SUMMARY = "summary"


class Session:
    def __init__(
        self,
        job: dict[str, Any],
        folder: Path,
        stop: Callable[[], NoReturn],
        progressed: Callable[[bool], None],
    ) -> None:
        """Once it trains, `progressed` is told whether it has taken all its steps."""
        self._job, self._folder, self._progressed = job, folder, progressed
        self._audit = Audit(Plan(**job["plan"]), self._save_so_far, stop, job.get("judging", True))
        self._audit.correcting = job.get("correcting", False)
        self._audit.rank, self._audit.ranks = job.get("rank", (0, 1))
        self._handover = handover = Handover(**job["handover"]) if "handover" in job else None
        self._audit.one_process_twin = bool(handover and handover.source and handover.ranks == 1)
        self._records = bool(self._handover or job.get("has_company"))
        self._recorder: Recorder | None = None
        self._framework = self._refusal = ""

    @property
    def has_begun(self) -> bool:
        return self._audit.has_begun

    @property
    def is_over(self) -> bool:
        return self._audit.is_over

    def seed(self) -> None:
        random.seed(0)
        numpy.random.seed(0)

    def follow(self, framework: str) -> None:
        self._audit.follow(framework, self._job["audits"][framework])
        self._framework = framework
        if self._records and not self._audit.failure:
            self._audit.guarded(self._record)()

    def expect_company(self) -> None:
        """It starts another process, so it may turn out to be one of several ranks."""
        if not self._records and self._framework and not self._audit.failure:
            self._audit.guarded(self._record)()
        self._records = True

    def after_fork(self, folder: Path | None) -> None:
        """In the child, which is left alone unless it gets a folder of its own."""
        self._audit.follows_fork, self._audit.is_stray = bool(folder), not folder
        self._folder = folder or self._folder
        if self._recorder:
            self._recorder.folder = self._folder

    def _record(self) -> None:
        """Of several frameworks, the last to be imported."""
        audit = self._audit
        try:
            with audit.paused():
                recorder = Recorder(audit, self._framework, self._folder, self._handover)
        except CannotJudge as reason:
            self._refusal = str(reason)
            return
        others = (x for x in audit.listeners if x is not self._recorder)
        audit.listeners[:], self._recorder = [*others, recorder], recorder

    def finish(self, ending: str, stopped: bool = False) -> None:
        """If the audit `stopped` the script, this is in the middle of one of its calls."""
        audit, recorder = self._audit, self._recorder
        try:
            audit.finish(stopped)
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
        if not self._audit.is_stray:
            with suppress(OSError):
                self._save()
                self._progressed(self.is_over)

    def _save(self, **outcome: Any) -> None:
        # The temporary folder may be cleaned during a long run.
        self._folder.mkdir(parents=True, exist_ok=True)
        save_message(self._folder / SUMMARY, self._audit.summary() | outcome)
