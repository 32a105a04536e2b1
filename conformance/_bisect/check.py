"""The user's ``conformance`` command, run for one candidate and read as a verdict."""

import os
import sys
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from conformance._bisect.processes import Runner
from conformance._bisect.search import Trial
from conformance._core.contract import Adapter
from conformance._core.errors import CONFORMS, DIFFERS, CannotJudge
from conformance._core.verdict import MOVED
from conformance._io.leftovers import scratch_folder
from conformance._io.results.result import Result
from conformance._report.collect import collect

RESULT_FLAGS = {
    "test": "--junitxml",
    "run": "--out",
    **dict.fromkeys(("diagnose", "audit", "compare", "report", "bench"), "--junit"),
}
"""The commands that judge, each with the flag that says where its results go."""


@dataclass(frozen=True)
class Check:
    command: str
    options: Sequence[str]
    script: Sequence[str]
    """An audit's script with its arguments, which follow all options."""
    adapter: Adapter | None
    """The framework whose interpreter the candidates are for."""
    python: str
    """That interpreter, or the script's."""
    others: Mapping[str, str]
    """The variables that name each framework's interpreter, from any folder."""

    def judge(
        self,
        runner: Runner,
        python: str,
        variables: Mapping[str, str] | None = None,
        cwd: Path | None = None,
    ) -> Trial:
        environment = {**os.environ, **self.others, **(variables or {})}
        with scratch_folder() as folder:
            path = folder / "results"
            options = [*self.options, f"{RESULT_FLAGS[self.command]}={path}"]
            # An audit takes the first interpreter that it is given, and the others the last.
            if self.command == "audit":
                options.insert(0, f"--python={python}")
            elif self.adapter:
                options.append(f"--python={self.adapter.name}={python}")
            words = [sys.executable, "-m", "conformance", self.command, *options, *self.script]
            ended, results = runner.run("checking", words, cwd, environment), []
            with suppress(CannotJudge):
                results = collect([path], [])
        return _trial_of(ended.status, results, ended.tail)


def _trial_of(status: int, results: list[Result], output: str) -> Trial:
    """The status alone will not do: Python exits with 1 at any uncaught exception."""
    if status == DIFFERS and (wrong := [x for x in results if x.status == "differs"]):
        return Trial("differs", wrong[0].message or f"{wrong[0].label}: {wrong[0].text}")
    if status == CONFORMS and any(x.status == "ok" for x in results):
        moved = [f"{x.label}: {x.text}" for x in results if x.text.startswith(MOVED)]
        return Trial("moved", moved[0]) if moved else Trial("conforms")
    reasons = (x.message for x in results if x.status in ("error", "inconclusive"))
    return Trial("skipped", next(filter(None, reasons), output))
