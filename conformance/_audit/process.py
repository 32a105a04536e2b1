"""The process that a script is audited in. It has the command's terminal and environment."""

import os
import re
import shlex
import signal
import socket
import sys
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

import msgspec

from conformance._audit.dry_run import DryRun
from conformance._audit.dry_run.trackers import without_trackers
from conformance._audit.signals import wait_relaying_signals
from conformance._audit.summary import Summary
from conformance._audit.worker.family import CHILDREN
from conformance._audit.worker.schedule import Plan
from conformance._audit.worker.script import FAILURE, ScriptService
from conformance._audit.worker.session import SUMMARY
from conformance._core.errors import CannotJudge, Skipped
from conformance._core.masking import mask_secrets, without_secrets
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
    role: str = "script"
    """By which another rank's command finds its own."""

    @property
    def name(self) -> str:
        return self.command[self.command[0] == "-m"]

    @property
    def title(self) -> str:
        return f"`{shlex.join(mask_secrets(self.command))}`"

    def frameworks(self) -> list[str]:
        """Those that its own text imports."""
        text, imports = self._text(), r"(from +|import +([\w. ]+, *)*)"
        return [x for x in audit_modules() if re.search(rf"{imports}{x}\b", text)]

    def interpreter(self) -> str:
        """The one named, else that of a framework which the script imports."""
        named = [x for x in self.pythons if re.match(r"\w+=", x)]
        settings, frameworks = make_settings(named), self.frameworks()
        for path in (x for x in self.pythons if x not in named):
            try:
                return executable("the script", path)
            except CannotJudge:
                raise CannotJudge(
                    f"the interpreter for {self.name}, {path}, is not an executable."
                ) from None
        adapters = [x for x in all_adapters() if x.audit]
        imported = [x for x in adapters if x.requires in frameworks]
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
        if self.name.lower().endswith(".ipynb"):
            script = shlex.quote(str(Path(self.name).with_suffix(".py")))
            raise CannotJudge(
                f"{self.name} is a notebook. Export its code with `jupyter nbconvert --to python "
                f"{shlex.quote(self.name)}`, remove any lines with get_ipython(), and audit "
                f"{script}. Or put its training loop inside `with conformance.audit():`."
            )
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


class Trainer(NamedTuple):
    """One process of a script."""

    summary: Summary
    folder: Path


def run_script(
    script: Script, plan: Plan, folder: Path, files: DryRun | None, **more: Any
) -> list[Trainer]:
    """Those of its processes that trained, or else its own. `more` is added to its job."""
    folder.mkdir(parents=True, exist_ok=True)
    job = {"audits": audit_modules(), "command": script.command, "plan": asdict(plan), **more}
    status, failure = script.execute(job, folder, files)
    first, *children = (Trainer(_load(x), x) for x in (folder, *sorted(folder.glob(CHILDREN))))
    summary = first.summary
    summary.failure = summary.failure or failure
    if not summary.ending and failure and status >= 0:
        summary.ending = f"exited with status {status}"
    elif not summary.ending:
        summary.ending = "was interrupted" if status == -signal.SIGINT else describe_ending(status)
    trainers = [x for x in (first, *children) if x.summary.has_begun or x.summary.failure]
    is_stopped = any(x.summary.stopped for x in trainers)
    for own, _ in trainers:
        # The first process may know why one has failed, or may fail after all have trained.
        if not is_stopped and not summary.ended_well and (own.ended_well or not own.ending):
            own.ending = summary.ending
        own.ending = without_secrets(own.ending or "was ended by another process", script.command)
    summary.ending = without_secrets(summary.ending, script.command)
    for x in children if not trainers else ():
        summary.frameworks |= x.summary.frameworks
    return trainers or [first]


def _load(folder: Path) -> Summary:
    saved = load_message(folder / SUMMARY) if (folder / SUMMARY).exists() else {}
    summary = msgspec.convert(saved, Summary)
    if (folder / FAILURE).exists():
        summary.failure = summary.failure or (folder / FAILURE).read_text("utf-8").strip()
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
            f"never trained: it {lacking}. Check its arguments. A process is followed only if the "
            "script or a launcher starts it, with the same interpreter and without a shell."
        )
    if summary.steps <= plan.start and not summary.findings:
        return f"ended {after}, before step {plan.start}. Steps count from 0: lower --from."
    if summary.ending != "ended" and summary.steps < (plan.end or 0):
        advice = f"If that is all, pass --steps {summary.steps - plan.start}."
        return f"exited early, {after} of {plan.end}. {advice}"
    return ""
