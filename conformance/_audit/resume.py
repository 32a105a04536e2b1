"""``--resume``: whether a restart from the script's checkpoint trains as the unbroken run does.

The script is stopped, and the restart runs on the files that it left. The restart's first weights
tell from which step it goes on. The script then runs again, past that step, to be compared.
"""

from dataclasses import asdict, replace
from pathlib import Path

from conformance._audit.dry_run import DryRun
from conformance._audit.process import Script
from conformance._audit.ranks import Ranks
from conformance._audit.run import Run
from conformance._audit.steps.comparison import StepComparison
from conformance._audit.steps.gaps import gradient_gaps
from conformance._audit.steps.restart import Start, find_start, lost_state, lost_weights
from conformance._audit.summary import Summary
from conformance._audit.trusted import Runner, gather_weights
from conformance._audit.worker.recording.record import Step
from conformance._audit.worker.recording.weights import Handover
from conformance._audit.worker.schedule import Plan
from conformance._core.coverage import sharp_error
from conformance._core.errors import CannotJudge
from conformance._core.verdict import Finding
from conformance._judge.steps import norm

COMPARED, LONGEST = 3, 48
"""The steps after the restart, and the most after which to look for a checkpoint unasked."""
SKETCHES_ONLY = Handover(saves=False)
_AGAINST = "the unbroken run"


class Resume:
    def __init__(self, script: Script, restart: Script, ranks: Ranks, folder: Path) -> None:
        self._script, self._restart = replace(script, hidden=True), replace(restart, hidden=True)
        self._ranks, self._folder = ranks, folder
        self._found: tuple[Run, Run, list[Start]] | None = None
        self._why = ""

    def try_after(self, stopped: Run, files: DryRun | None) -> None:
        """In the dry run that has that run's files."""
        taken = stopped.summary.steps
        self._why = f"after {taken} steps, the script had written no file"
        if not files or not files.has_written():
            return
        job, folder = {"handover": asdict(Handover())}, self._folder / f"restart-{stopped.plan.end}"
        restart = self._ranks.run(
            self._restart, Plan(COMPARED), folder, files, judging=False, **job
        )
        who = f"after {taken} steps of the script, the restart {self._restart.title}"
        try:
            restart.require_recorded(who, may_be_short=True)
        except CannotJudge as reason:
            self._why = str(reason)
            return
        self._why = f"{who} began with weights that the script had after none of them"
        if restart.ranks != stopped.ranks:
            raise CannotJudge(f"{who} has {restart.ranks} ranks, and the script {stopped.ranks}.")
        pairs = zip(restart.by_rank(), stopped.by_rank(), strict=True)
        starts = [find_start(own[0], steps) for own, steps in pairs]
        if all(starts):
            self._found = stopped, restart, [x for x in starts if x]

    def search(self, stopped: Run) -> None:
        """Stop the script later and later, until it has saved."""
        while not self._found and stopped.summary.stopped and stopped.summary.steps < LONGEST:
            plan, job = Plan(2 * stopped.summary.steps), {"handover": asdict(SKETCHES_ONLY)}
            with self._ranks.dry_run(self._script) as files:
                folder = self._folder / f"stopped-{plan.end}"
                stopped = self._ranks.run(self._script, plan, folder, files, judging=False, **job)
                stopped.require_recorded(self._script.title, may_be_short=True)
                self.try_after(stopped, files)

    def compare(self, summary: Summary) -> StepComparison:
        if not self._found:
            raise CannotJudge(
                "--resume found no checkpoint to go on from. Let the script save early, or pass "
                f"--steps N, with N just past a save: {self._why}"
            )
        stopped, restart, starts = self._found
        first, ranks = starts[0].step, restart.by_rank()
        handover = Handover(str(gather_weights(restart)), ranks=restart.ranks, first=first)
        plan, who = Plan(len(ranks[0]), start=first), f"{_AGAINST} {self._script.title}"
        runner = Runner(self._script, plan, self._folder / "unbroken", self._ranks, who)
        unbroken = replace(runner.trusted(runner.run(handover), handover), title=_AGAINST)
        for step in (x for own in ranks for x in own):
            step.number, step.aliases = step.number + first, {k: k for k in step.start}
        steps = [list(x) for x in zip(*ranks, strict=True)]
        facts = Summary(steps=len(steps), work=summary.work, ending="ended")
        found = replace(unbroken, probe=lambda *_: []).compare(facts, steps)
        lost = [x for start in starts for x in lost_weights(start)]
        if not _repeats(stopped.by_rank(), unbroken.ranks, first):
            found = StepComparison(_AGAINST, found.dtype)
            found.doubt(
                "update", "two runs of the script do not take the same steps: seed its data"
            )
        elif lost := lost or _first_losses(ranks, unbroken.ranks, found):
            found = StepComparison(_AGAINST, found.dtype)
            for x in {x.cause: x for x in lost}.values():
                found.add(x, x.cause, ranks[0][0])
        elif found.wanted:
            found = unbroken.compare(facts, steps)
        went_on = f"{self._restart.title} went on from step {first}"
        found.summary = ", and was ".join(filter(None, (went_on, found.summary)))
        return found


def _repeats(stopped: list[list[Step]], unbroken: list[list[Step]], first: int) -> bool:
    """Far more closely than a step moves the weights."""
    for before, after in zip(stopped, unbroken, strict=True):
        last = next(x for x in before if x.number == first - 1)
        gap = sum(norm(after[0].start[k] - x) ** 2 for k, x in last.updated.items())
        move = sum(norm(x - last.weights[k]) ** 2 for k, x in last.updated.items())
        if not gap <= move / 100:
            return False
    return True


def _first_losses(
    restart: list[list[Step]], unbroken: list[list[Step]], found: StepComparison
) -> list[Finding]:
    """Of the first step that shows any."""
    for number in range(len(restart[0])):
        pairs = [
            (a[number], b[number]) for a, b in zip(restart, unbroken, strict=True) if b[number:]
        ]
        parted = [x for a, b in pairs for x in lost_state(a, b, _part(a, b, found), found.dtype)]
        if parted:
            return parted
    return []


def _part(restart: Step, unbroken: Step, found: StepComparison) -> bool:
    gaps = gradient_gaps(restart, unbroken, [], found.dtype).values()
    return any(x.error > sharp_error(found.dtype) * x.size and x.is_wrong for x in gaps)
