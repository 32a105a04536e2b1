"""One run of a script, with all its ranks."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from conformance._audit.process import OUTPUT, Script, Trainer, shortfall
from conformance._audit.summary import Summary, of_ranks
from conformance._audit.worker.recording.record import Step, load_step, step_numbers
from conformance._audit.worker.schedule import Plan
from conformance._core.errors import CannotJudge
from conformance._core.masking import without_secrets
from conformance._core.text import some

_LINES = 25


@dataclass
class Run:
    script: Script
    plan: Plan
    folder: Path
    trainers: list[Trainer]
    """In the order of their ranks."""

    @cached_property
    def summary(self) -> Summary:
        return of_ranks([x.summary for x in self.trainers])

    @property
    def ranks(self) -> int:
        """As the processes themselves count them."""
        return max(x.summary.ranks for x in self.trainers)

    @property
    def gap(self) -> str:
        """Why its processes are not the ranks of one training."""
        found = [x.summary.rank for x in self.trainers]
        if found == list(range(self.ranks)):
            return ""
        if self.ranks == 1:
            return f"{len(found)} processes train, each by itself"
        if missing := [str(x) for x in range(self.ranks) if x not in found]:
            return (
                f"rank {some(missing)} of {self.ranks} was not seen to train. Start the audit for "
                "each rank, with RANK, WORLD_SIZE, MASTER_ADDR and MASTER_PORT set"
            )
        return "it starts its ranks more than once"

    def steps(self) -> Iterator[list[Step]]:
        """Those that every rank has."""
        folders = [x.folder for x in self.trainers]
        for number in sorted(set.intersection(*(set(step_numbers(x)) for x in folders))):
            yield [load_step(x, number) for x in folders]

    def by_rank(self) -> list[list[Step]]:
        steps = list(self.steps())
        return [[x[rank] for x in steps] for rank in range(len(self.trainers))]

    def require_recorded(self, who: str, may_be_short: bool = False) -> None:
        """Of a hidden run, whose output is shown only now."""
        summary, plan = self.summary, Plan(start=self.plan.start) if may_be_short else self.plan
        problem = summary.refusal or shortfall(summary, plan)
        reasons = (summary.failure, self.gap, *(x.why for x in summary.coverage.values()))
        if not problem and (broken := list(filter(None, reasons))):
            problem = f"could not be recorded: {broken[0]}."
        if not problem and not next(self.steps(), None):
            problem = (
                "took no step that can be compared. That needs a module's parameters, and an "
                "optimizer that takes one gradient a step, outside any compiled training graph."
            )
        if problem:
            text = (self.folder / OUTPUT).read_text(encoding="utf-8", errors="replace")
            tail = "".join(f"\n  {x}" for x in text.splitlines()[-_LINES:])
            tail = without_secrets(tail, self.script.command)
            raise CannotJudge(f"{who} {problem}" + (f" Its output ends:{tail}" if tail else ""))
