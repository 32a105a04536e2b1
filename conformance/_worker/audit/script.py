"""Running a user's script as ``python`` would, with the audit on each framework that it imports."""

import importlib.util
import os
import random
import runpy
import sys
import traceback
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from pathlib import Path
from typing import Any

import numpy as np

from conformance._core.errors import CannotJudge
from conformance._worker.audit.auditor import Audit, Enough, Plan
from conformance._worker.audit.recorder import Recorder
from conformance._worker.audit.weights import Handover
from conformance._worker.channel import save_message

SUMMARY = "summary"


class AfterImport:
    """A script may set a framework's variables before it imports it, so the audit waits."""

    def __init__(
        self, audit: Audit, modules: dict[str, str], then: Callable[[str], None] = lambda _: None
    ) -> None:
        self._audit, self._left, self._then = audit, dict(modules), then
        self._finding = False

    def __enter__(self) -> None:
        for name in [x for x in self._left if x in sys.modules]:
            self._follow(name)
        sys.meta_path.insert(0, self)

    def __exit__(self, *_: object) -> None:
        sys.meta_path.remove(self)
        self._audit.close()

    def _follow(self, name: str) -> None:
        self._audit.follow(name, self._left.pop(name))
        self._then(name)

    def find_spec(self, name: str, *_: object) -> ModuleSpec | None:
        if name not in self._left or self._finding:
            return None
        self._finding = True
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._finding = False
        if spec and spec.loader and spec.origin:
            execute: Callable[[Any], None] = spec.loader.exec_module

            def exec_module(module: Any) -> None:
                execute(module)
                self._follow(name)

            spec.loader.exec_module = exec_module  # type: ignore[method-assign]
        return spec


class ScriptService:
    """The script has the terminal, so all that it tells the command is one file."""

    def __init__(self, job: dict[str, Any], folder: Path) -> None:
        self._job, self._folder, self._process = job, folder, os.getpid()
        self._audit = Audit(Plan(**job["plan"]), self._save)
        self._audit.judging = job.get("judging", True)
        self._handover = Handover(**job["handover"]) if "handover" in job else None
        self._recorder: Recorder | None = None
        self._ending, self._refusal, self._stopped = "", "", False

    def serve(self) -> None:
        if self._handover:
            random.seed(0)
            np.random.seed(0)
        with AfterImport(self._audit, self._job["audits"], self._record):
            self._ending = self._run(*self._job["command"])
            if self._recorder and os.getpid() == self._process:
                self._refusal = self._refusal or self._recorder.refusal
                with self._audit.paused():
                    self._recorder.finish(settled=self._stopped)
            self._save()

    def _record(self, framework: str) -> None:
        """Of several frameworks, the last to be imported."""
        if (ranks := self._job.get("ranks", 1)) > 1 or self._handover:
            try:
                with self._audit.paused():
                    own = Recorder(self._audit, framework, self._folder, ranks, self._handover)
            except CannotJudge as reason:
                self._refusal = str(reason)
                return
            others = (x for x in self._audit.listeners if x is not self._recorder)
            self._audit.listeners[:], self._recorder = [*others, own], own

    def _run(self, first: str, *rest: str) -> str:
        try:
            if first == "-m":
                sys.argv[:] = rest
                sys.path.insert(0, os.getcwd())
                runpy.run_module(rest[0], run_name="__main__", alter_sys=True)
            else:
                sys.argv[:] = first, *rest
                sys.path.insert(0, os.path.dirname(os.path.realpath(first)))
                runpy.run_path(first, run_name="__main__")
        except Enough:
            self._stopped = True
        except SystemExit as stop:
            if not isinstance(stop.code, int | None):
                print(stop.code, file=sys.stderr)
                return "exited with status 1"
            return f"exited with status {int(stop.code or 0)}"
        except BaseException as error:
            start = error.__traceback__
            while start and start.tb_frame.f_globals.get("__name__") in (__name__, "runpy"):
                start = start.tb_next
            traceback.print_exception(type(error), error, start)
            return f"raised {traceback.format_exception_only(error)[-1].strip()}".splitlines()[0]
        return "ended"

    def _save(self) -> None:
        if os.getpid() == self._process:
            own = {"ending": self._ending, "refusal": self._refusal, "stopped": self._stopped}
            save_message(self._folder / SUMMARY, self._audit.summary() | own)
