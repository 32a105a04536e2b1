"""The process that a script is audited in. It has the command's terminal and environment."""

import os
import re
import subprocess
import sys
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import msgspec

from conformance._core.errors import CannotJudge, Skipped
from conformance._engine.workers.group import describe_ending, write_job
from conformance._engine.workers.settings import executable, make_settings
from conformance._io.targets import all_adapters
from conformance._judge.audit import Summary
from conformance._worker.audit.auditor import Plan
from conformance._worker.audit.script import SUMMARY, ScriptService
from conformance._worker.channel import load_message

OUTPUT = "output"
_EXIT_SECONDS = 10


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
        imported = [x for x in adapters if re.search(rf"(import|from) +{x.requires}\b", text)]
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

    def execute(self, job: dict[str, Any], folder: Path) -> int:
        """Returns the exit status."""
        python, (theirs, mine) = self.interpreter(), os.pipe()
        own = {"service": ScriptService, "requires": "numpy", "lifeline": theirs}
        arguments = write_job(job | own, ("conformance", *job["audits"].values()), folder)
        streams: dict[str, Any] = {"stdout": sys.__stderr__ if self.quiet else None}
        with open(theirs, "rb"), open(mine, "wb"), (folder / OUTPUT).open("wb") as output:
            if self.hidden:
                streams = {"stdin": subprocess.DEVNULL, "stdout": output, "stderr": output}
            process = subprocess.Popen(
                [python, *arguments], env=self.environment, pass_fds=[theirs], **streams
            )
            try:
                return process.wait()
            except KeyboardInterrupt:
                with suppress(subprocess.TimeoutExpired):
                    process.terminate()
                    process.wait(_EXIT_SECONDS)
                return process.returncode or 1


def audit_modules() -> dict[str, str]:
    """By the framework's import name."""
    return {x.requires: x.audit for x in all_adapters() if x.audit}


def run_script(script: Script, plan: Plan, folder: Path, **more: Any) -> Summary:
    """`more` is added to its job."""
    folder.mkdir(exist_ok=True)
    job = {"audits": audit_modules(), "command": script.command, "plan": asdict(plan), **more}
    status = script.execute(job, folder)
    saved = load_message(folder / SUMMARY) if (folder / SUMMARY).exists() else {}
    summary = msgspec.convert(saved, Summary)
    summary.ending = summary.ending or describe_ending(status)
    return summary


def shortfall(summary: Summary, plan: Plan) -> str:
    """Why a script gave less than was asked for, to follow its name."""
    after = f"after {summary.steps} step{'s' * (summary.steps != 1)}"
    if not summary.ended_well:
        return f"{summary.ending.rstrip('.')} ({after})."
    if not summary.frameworks:
        known = ", ".join(audit_modules())
        return f"imported none of the frameworks that can be audited: {known}."
    if not summary.steps:
        lacking = "took no optimizer step" if summary.optimizers else "made no backward pass"
        return (
            f"never trained: it {lacking}. Check its arguments. Training in a process that the "
            "script starts is not seen: start the audit under the launcher instead."
        )
    if summary.ending != "ended" and summary.steps < (plan.steps or 0):
        return (
            f"exited early, {after} of {plan.steps}. If that is all, pass --steps {summary.steps}."
        )
    return ""
