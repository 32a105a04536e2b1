"""The trusted command of ``--against``: one run for its weights, and more to measure its noise."""

import os
import re
import shlex
from dataclasses import asdict, replace
from pathlib import Path

from conformance._audit.dry_run import DryRun
from conformance._audit.process import OUTPUT, Script, run_script, shortfall
from conformance._audit.steps.against import judge_against
from conformance._audit.steps.comparison import StepComparison
from conformance._audit.summary import Summary
from conformance._audit.worker.record import Step, load_step, step_numbers
from conformance._audit.worker.schedule import Plan
from conformance._audit.worker.weights import Handover
from conformance._core.errors import CannotJudge
from conformance._core.masking import mask_secrets, without_secrets
from conformance._io.leftovers import scratch_folder
from conformance._judge.noise import METHODS
from conformance._runtime import launcher

_LINES = 25
_OF_A_LAUNCHER = re.compile(r"TORCHELASTIC_.*|(GROUP|ROLE)_(RANK|WORLD_SIZE|NAME)|PADDLE_LOCAL_.*")


def parse_command(text: str) -> list[str]:
    [shown] = mask_secrets([text])
    try:
        words = shlex.split(text)
    except ValueError as error:
        raise CannotJudge(f"--against {shown}: {str(error).lower()}.") from None
    if words in ([], ["-m"]) or re.fullmatch(r"python[\d.]*|torchrun", Path(words[0]).name):
        raise CannotJudge(
            f'--against {shown}: give "SCRIPT ARGS" or "-m MODULE ARGS". It runs as one process, '
            "and --against-python names its interpreter."
        )
    return words


class Trusted:
    def __init__(self, script: Script, plan: Plan, folder: Path, alone: bool) -> None:
        """Under a launcher it is `alone` in a group of its own."""
        self._script = replace(script, hidden=True, environment=_one_rank() if alone else None)
        self._plan, self.folder = plan, folder / "trusted"
        self._title = f"`{shlex.join(mask_secrets(script.command))}`"
        self.summary, self.steps = Summary(), list[Step]()

    def run(self, **job: bool) -> None:
        self.summary, self.steps = self._run(Handover(), self.folder, **job)

    def rerun(self) -> list[Step]:
        """From the weights that the first run had at each step."""
        return self._run(Handover(str(self.folder)), self.folder / "again")[1]

    def _run(self, handover: Handover, folder: Path, **how: bool) -> tuple[Summary, list[Step]]:
        job = {"judging": False, "handover": asdict(handover), **how}
        with scratch_folder() as written:
            files = DryRun(written / "dry-run") if self._script.is_dry else None
            summary = run_script(self._script, self._plan, folder, files, **job)
            if files:
                files.finish(keep=None)
        steps = [load_step(folder, x) for x in step_numbers(folder)]
        problem = summary.refusal or shortfall(summary, self._plan)
        reasons = (summary.failure, *(x.why for x in summary.coverage.values()))
        if not problem and (broken := list(filter(None, reasons))):
            problem = f"could not be recorded: {broken[0]}."
        if not problem and not steps:
            problem = (
                "took no step that can be compared. That needs a module's parameters, and an "
                "optimizer that takes one gradient a step, outside any compiled training graph."
            )
        if problem:
            lines = (folder / OUTPUT).read_text(encoding="utf-8", errors="replace").splitlines()
            tail = "".join(f"\n  {x}" for x in lines[-_LINES:])
            tail = without_secrets(tail, self._script.command)
            again = ", run again with its weights moved by rounding," * bool(handover.source)
            message = f"the trusted command {self._title}{again} {problem}"
            raise CannotJudge(message + f" Its output ends:{tail}" * bool(tail))
        return summary, steps

    def compare(self, summary: Summary, steps: list[list[Step]]) -> StepComparison:
        """Noise is measured only for as long as more of it could change the verdict."""
        if not summary.frameworks.keys() & self.summary.frameworks.keys():
            raise CannotJudge(
                f"{self._title} uses another framework than the script. "
                "To check a port, use `conformance diagnose --model`."
            )
        probes: list[list[Step]] = []
        while True:
            found = judge_against(
                steps, self.steps, probes, summary.dtypes, summary.steps, self._title
            )
            if not found.wanted or (probes and not summary.ended_well):
                return found
            noise, seed = METHODS[found.dtype].noise, len(probes)
            # A ReLU that lies within the noise flips in one run of such a pair for certain.
            for sign in (1, -1):
                own = Handover(str(self.folder), sign * noise, seed, found.wanted == "draws")
                probes.append(self._run(own, self.folder / f"noise-{len(probes)}")[1])


def _one_rank() -> dict[str, str]:
    """What a launcher would set for a single process."""
    kept = {k: x for k, x in os.environ.items() if not _OF_A_LAUNCHER.fullmatch(k)}
    kept = {k: x for k, x in kept.items() if k not in launcher.RANK_VARIABLES}
    return kept | launcher.local_variables(1)[0] | {"LOCAL_WORLD_SIZE": "1"}
