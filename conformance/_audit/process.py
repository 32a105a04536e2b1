"""The process that a script is audited in. It has the command's terminal and environment."""

import os
import re
import signal
import socket
import sys
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, NoReturn

import msgspec

from conformance._audit.dry_run import DryRun
from conformance._audit.dry_run.trackers import without_trackers
from conformance._audit.signals import wait_relaying_signals
from conformance._audit.summary import Summary
from conformance._audit.worker.schedule import Plan
from conformance._audit.worker.script import ScriptService
from conformance._audit.worker.session import SUMMARY
from conformance._core.errors import CannotJudge, Skipped
from conformance._core.masking import without_secrets
from conformance._io.targets import all_adapters
from conformance._runtime.group import describe_ending, write_job
from conformance._runtime.settings import executable, make_settings
from conformance._runtime.worker.channel import load_message

OUTPUT = "output"
_CANNOT_EXECUTE = 126


@dataclass(frozen=True)
class Script:
    command: Sequence[str]
    """What would follow ``python``."""
    pythons: Sequence[str] = ()
    """Each a path, or FRAMEWORK=PATH."""
    quiet: bool = False
    """Its standard output goes to the standard error."""
    hidden: bool = False
    """It has no input, and all its output goes to a file."""
    environment: Mapping[str, str] | None = None
    is_dry: bool = True
    """It cannot change the user's files."""

    @property
    def name(self) -> str:
        return self.command[self.command[0] == "-m"]

    def interpreter(self) -> str:
        """The one named, else that of a framework which the script imports."""
        named = [x for x in self.pythons if re.match(r"\w+=", x)]
        settings, text = make_settings(named), self._text()
        for path in (x for x in self.pythons if x not in named):
            try:
                return executable("the script", path)
            except CannotJudge:
                raise CannotJudge(
                    f"the interpreter for {self.name}, {path}, is not an executable."
                ) from None
        adapters = [x for x in all_adapters() if x.audit]
        imports = r"(from +|import +([\w. ]+, *)*)"
        imported = [x for x in adapters if re.search(rf"{imports}{x.requires}\b", text)]
        found = {}
        for adapter in imported or adapters:
            with suppress(Skipped):
                found[adapter.name] = settings.interpreter(adapter)
        chosen = [x for name, x in found.items() if name in settings.pythons]
        here = [sys.executable] * (sys.executable in found.values() or not found)
        return [*chosen, *here, *reversed(found.values())][0]

    def _text(self) -> str:
        if self.command[0] != "-m" and not Path(self.name).exists():
            raise CannotJudge(f"there is no script {self.name}. For a module, write -m MODULE.")
        stem = self.name.replace(".", "/")
        paths = (self.name, f"{self.name}/__main__.py", f"{stem}.py", f"{stem}/__main__.py")
        files = (Path(x) for x in paths if Path(x).is_file())
        return next((x.read_text(encoding="utf-8", errors="replace") for x in files), "")

    def execute(self, job: dict[str, Any], folder: Path, files: DryRun | None) -> tuple[int, str]:
        """Returns the exit status, and any failure of the audit's that its summary may lack."""
        python, environment = self.interpreter(), dict(self.environment or os.environ)
        mine, theirs = socket.socketpair()
        job = job | {"service": ScriptService, "requires": "numpy", "lifeline": theirs.fileno()}
        command = [python, *write_job(job, ("conformance", *job["audits"].values()), folder)]
        if files:
            environment = without_trackers(environment, files.folder)

        def fork(confine: Callable[[], None] = lambda: None) -> int:
            if child := os.fork():
                return child
            try:
                theirs.set_inheritable(True)
                self._connect_streams(folder)
                confine()
                start_process(command, environment)
            except OSError as error:
                print(f"{python}: {error.strerror}", file=sys.__stderr__, flush=True)
            finally:
                os._exit(_CANNOT_EXECUTE)

        with mine, theirs:
            try:
                status = files.run(fork, folder) if files else wait_relaying_signals(fork())
            except KeyboardInterrupt:
                status = -signal.SIGINT
            theirs.shutdown(socket.SHUT_WR)
            with mine.makefile(encoding="utf-8", errors="replace") as failures:
                return status, failures.readline().strip()

    def _connect_streams(self, folder: Path) -> None:
        if self.hidden:
            os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
            os.dup2(os.open(folder / OUTPUT, os.O_WRONLY | os.O_CREAT, 0o600), 2)
        if self.hidden or self.quiet:
            os.dup2(2, 1)


def start_process(command: list[str], environment: dict[str, str]) -> NoReturn:
    """In place of this one, which is a fork of the command."""
    os.execve(command[0], command, environment)


def audit_modules() -> dict[str, str]:
    """By the framework's import name."""
    return {x.requires: x.audit for x in all_adapters() if x.audit}


def run_script(
    script: Script, plan: Plan, folder: Path, files: DryRun | None, **more: Any
) -> Summary:
    """`more` is added to its job."""
    folder.mkdir(exist_ok=True)
    job = {"audits": audit_modules(), "command": script.command, "plan": asdict(plan), **more}
    status, failure = script.execute(job, folder, files)
    saved = load_message(folder / SUMMARY) if (folder / SUMMARY).exists() else {}
    summary = msgspec.convert(saved, Summary)
    summary.failure = summary.failure or failure
    if not summary.ending and failure and status >= 0:
        summary.ending = f"exited with status {status}"
    elif not summary.ending:
        summary.ending = "was interrupted" if status == -signal.SIGINT else describe_ending(status)
    summary.ending = without_secrets(summary.ending, script.command)
    return summary


def shortfall(summary: Summary, plan: Plan) -> str:
    """Why a script gave less than was asked for, to follow its name."""
    after = f"after {summary.steps} step{'s' * (summary.steps != 1)}"
    if not summary.ended_well:
        return f"{summary.ending.rstrip('.')} ({after})."
    if summary.failure:
        return ""
    if not summary.frameworks:
        known = ", ".join(audit_modules())
        return f"imported none of the frameworks that can be audited: {known}."
    if not summary.steps:
        lacking = "took no optimizer step" if summary.optimizers else "made no backward pass"
        return (
            f"never trained: it {lacking}. Check its arguments. Training in a process that the "
            "script starts is not seen: start the audit under the launcher instead."
        )
    if summary.steps <= plan.start and not summary.findings:
        return f"ended {after}, before step {plan.start}. Steps count from 0: lower --from."
    if summary.ending != "ended" and summary.steps < (plan.end or 0):
        advice = f"If that is all, pass --steps {summary.steps - plan.start}."
        return f"exited early, {after} of {plan.end}. {advice}"
    return ""
