"""The service that runs a user's script, with the audit on each framework that it imports.

The audit itself is imported only then, since a script may first set variables that NumPy reads.
"""

import gc
import importlib.util
import io
import os
import stat
import sys
from collections.abc import Callable, Iterable
from contextlib import suppress
from importlib.machinery import ModuleSpec
from pathlib import Path
from typing import TYPE_CHECKING, Any, NoReturn

from conformance._audit.worker.as_python import run_main, standard_library_first
from conformance._audit.worker.shield import describe_failure

if TYPE_CHECKING:
    from conformance._audit.worker.session import Session


class AfterImport:
    """Calls `follow` with the name of each of these modules, once it has been imported."""

    def __init__(self, modules: Iterable[str], follow: Callable[[str], None]) -> None:
        self._left, self._follow, self._finding = list(modules), follow, False

    def __enter__(self) -> None:
        for name in [x for x in self._left if x in sys.modules]:
            self._imported(name)
        sys.meta_path.insert(0, self)

    def __exit__(self, *_: object) -> None:
        with suppress(ValueError):
            sys.meta_path.remove(self)

    def _imported(self, name: str) -> None:
        if name in self._left:
            self._left.remove(name)
            self._follow(name)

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
                self._imported(name)

            spec.loader.exec_module = exec_module  # type: ignore[method-assign]
        return spec


class ScriptService:
    """The script has the terminal, so the result is a file. Failures go up the lifeline."""

    def __init__(self, job: dict[str, Any], folder: Path) -> None:
        self._job, self._folder, self._process = job, folder, os.getpid()
        self._session: Session | None = None

    def serve(self) -> NoReturn:
        if "handover" in self._job:
            self._with_session(lambda session: session.seed())
        with AfterImport(self._job["audits"], self._follow):
            ending, status = run_main(self._job["command"])
        self._with_session(lambda session: session.finish(ending))
        sys.exit(status)

    def _follow(self, framework: str) -> None:
        if not self._with_session(lambda x: x.follow(framework)) and self._job["plan"]["steps"]:
            self._exit()

    def _stop(self) -> NoReturn:
        """Nothing of the script runs after this: it cannot catch the stop, or hold it up."""
        self._with_session(lambda session: session.finish("ended", stopped=True))
        self._exit()

    def _exit(self) -> NoReturn:
        try:
            _flush_files()
        finally:
            os._exit(0)

    def _with_session(self, action: "Callable[[Session], None]") -> bool:
        """Returns whether it worked. A process that the script forked does nothing."""
        if os.getpid() != self._process:
            return True
        try:
            with standard_library_first():
                from conformance._audit.worker.session import Session

                self._session = self._session or Session(self._job, self._folder, self._stop)
                action(self._session)
        except Exception as error:
            with suppress(OSError):
                os.write(self._job["lifeline"], f"{describe_failure(error)}\n".encode())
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
