"""The service that runs a user's script, with the audit on each framework that it imports.

The audit itself is imported only then, since a script may first set variables that NumPy reads.
"""

import gc
import io
import json
import os
import stat
import sys
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, NoReturn

from conformance._audit.worker.as_python import run_main, standard_library_first
from conformance._audit.worker.children import (
    STARTERS,
    after_target,
    follow_starts,
    is_meant_to_train,
)
from conformance._audit.worker.family import Member
from conformance._audit.worker.imports import AfterImport
from conformance._audit.worker.shield import describe_failure

if TYPE_CHECKING:
    from conformance._audit.worker.session import Session

FAILURE = "failure"
BOOT = Path(__file__).parents[2] / "_runtime" / "worker" / "boot.py"


class ScriptService:
    """The script has the terminal, so the result is a file. Failures go up the lifeline, or into
    a file if the script started this process."""

    def __init__(self, job: dict[str, Any], folder: Path) -> None:
        self._job, self._member = job, Member(Path(job.get("family", folder)), folder)
        self._session: Session | None = None
        self._is_stray = self._has_finished = False
        self._for_the_fork: Path | None = None

    def serve(self) -> NoReturn:
        self._member.mark("started")
        os.register_at_fork(before=self._before_fork, after_in_child=self._after_fork)
        if "handover" in self._job:
            self._with_session(lambda session: session.seed())
        starts = AfterImport(STARTERS, partial(follow_starts, rewrite=self._rewrite))
        with starts, AfterImport(self._job["audits"], self._follow):
            ending, status = run_main(self._job["command"], self._is_cut_off)
        self._finish(ending)
        sys.exit(status)

    def _is_cut_off(self) -> bool:
        """An error after the last step may come only from another rank having been stopped."""
        return bool(self._job.get("has_company") and self._session and self._session.is_over)

    def _follow(self, framework: str) -> None:
        if not self._with_session(lambda x: x.follow(framework)) and self._job["plan"]["steps"]:
            self._exit()

    def _new_child(self) -> Path | None:
        """Its folder, if the process that is being started is to be audited."""
        if self._is_stray or (self._session and self._session.has_begun) or not is_meant_to_train():
            return None
        self._job["has_company"] = True
        if self._session:
            self._with_session(lambda session: session.expect_company())
        with suppress(OSError):
            return self._member.new_folder()
        return None

    def _rewrite(self, command: list[str]) -> list[str] | None:
        if not (folder := self._new_child()):
            return None
        job = self._job | {"command": command, "family": str(self._member.root), "lifeline": None}
        (folder / "job.json").write_text(json.dumps(job), encoding="utf-8")
        return [str(BOOT), str(folder)]

    def _before_fork(self) -> None:
        self._for_the_fork = self._new_child()

    def _after_fork(self) -> None:
        folder, self._is_stray = self._for_the_fork, not self._for_the_fork
        if self._session:
            self._session.after_fork(folder)
        if folder:
            self._job["lifeline"], self._member = None, Member(self._member.root, folder)
            self._member.mark("started")
            after_target(lambda x: self._finish(f"exited with status {x}" if x else "ended"))

    def _finish(self, ending: str) -> None:
        if not (self._is_stray or self._has_finished):
            self._has_finished = True
            if self._session or self._member.folder == self._member.root:
                self._with_session(lambda session: session.finish(ending))
            if self._member.folder == self._member.root:
                self._member.wait_for_others(is_stopping=False)
            self._member.mark("done")

    def _progressed(self, is_over: bool) -> None:
        self._member.mark("over" if is_over else "training")

    def _stop(self) -> NoReturn:
        """Nothing of the script runs after this: it cannot catch the stop, or hold it up."""
        self._with_session(lambda session: session.finish("ended", stopped=True))
        self._exit()

    def _exit(self) -> NoReturn:
        try:
            _flush_files()
            if not self._is_stray:
                self._member.wait_for_others(bool(self._session and self._session.is_over))
                self._member.end_others()
        finally:
            os._exit(0)

    def _with_session(self, action: "Callable[[Session], None]") -> bool:
        """Returns whether it worked. A fork that is left alone does nothing."""
        if self._is_stray:
            return True
        try:
            with standard_library_first():
                from conformance._audit.worker.session import Session

                own = self._job, self._member.folder, self._stop, self._progressed
                self._session = self._session or Session(*own)
                action(self._session)
        except Exception as error:
            line = f"{describe_failure(error)}\n".encode()
            with suppress(OSError):
                if self._job["lifeline"] is None:
                    (self._member.folder / FAILURE).write_bytes(line)
                else:
                    os.write(self._job["lifeline"], line)
            return False
        return True


def _flush_files() -> None:
    """What the script has printed or written. Another thread may be stuck in writing to a pipe."""
    for stream in (sys.stdout, sys.stderr, sys.__stdout__, sys.__stderr__):
        with suppress(Exception):
            stream.flush()  # type: ignore[union-attr]
    for file in gc.get_objects():
        if type(file) in (io.TextIOWrapper, io.BufferedWriter, io.BufferedRandom):
            with suppress(OSError, ValueError):
                if stat.S_ISREG(os.fstat(file.fileno()).st_mode):
                    file.flush()
