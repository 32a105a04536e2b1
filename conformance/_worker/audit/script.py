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

from conformance._worker.audit.auditor import Audit, Enough, Plan
from conformance._worker.audit.peers import Peers
from conformance._worker.audit.record import Step, save_steps
from conformance._worker.audit.recorder import Recorder
from conformance._worker.audit.weights import Handover
from conformance._worker.channel import save_message

SUMMARY = "summary"
ENDED_WELL = ("ended", "exited with status 0")
_SEED = 0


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
        self._ending, self._peers = "", Peers(*job.get("ranks", (0, 1)))
        self._others: list[dict[str, Any]] = []
        """The other ranks' summaries, as they last sent them."""
        self._shared = 0
        """How many of this rank's findings rank 0 has."""
        given = job.get("handover")
        handover = Handover(self._audit, self._peers, folder, **given) if given else None
        self._recorder = Recorder(self._audit, self._peers, handover, self._share)

    def serve(self) -> None:
        if "handover" in self._job:
            random.seed(_SEED)
            np.random.seed(_SEED)
        with AfterImport(self._audit, self._job["audits"], self._imported):
            self._ending = self._run(*self._job["command"])
            self._save()
            # After a failure, the others may be waiting in a collective of the script's.
            if self._ending in ENDED_WELL and self._peers.controls:
                self._share(None)
                self._save()

    def _imported(self, framework: str) -> None:
        watcher = self._audit.watchers[-1]
        controls = self._recorder.controls = getattr(watcher, "controls", watcher)
        if self._peers.count > 1 and hasattr(controls, "gather"):
            self._peers.controls = controls
        elif self._peers.count > 1:
            self._audit.note(f"ranks are not compared in {framework}: each is audited alone")
        if "handover" in self._job:
            if not hasattr(controls, "write"):
                self._recorder.refusal = f"--against cannot set the weights of a {framework} model."
                raise Enough
            controls.seed(_SEED)
        if self._peers.controls or "handover" in self._job:
            self._audit.listeners[:] = [self._recorder]

    def _share(self, step: Step | None) -> None:
        subject = f"the update of step {step.number}" if step else "the script's end"
        summary = self._audit.summary() | {"reproducer": None, "ending": self._ending}
        if found := self._peers.gather(subject, [summary, step and vars(step)]):
            self._others = [x for x, _ in found[1:]]
            self._shared = len(summary["findings"])
            if step and not self._peers.rank:
                save_steps(self._folder, [Step(**x) for _, x in found])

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
            pass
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
            own = {"ending": self._ending, "refusal": self._recorder.refusal}
            own_ranks = {"others": self._others, "shared": self._shared, "lost": self._peers.lost}
            save_message(self._folder / SUMMARY, self._audit.summary() | own | own_ranks)
