"""The run that a script is held to: its weights, its steps, and what noise does to those."""

import os
import re
import shlex
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from conformance._audit.process import Script
from conformance._audit.ranks import Ranks
from conformance._audit.run import Run
from conformance._audit.steps.against import judge_against
from conformance._audit.steps.assembly import replicas
from conformance._audit.steps.comparison import StepComparison
from conformance._audit.steps.noise import Noise, measure_noise
from conformance._audit.summary import Summary
from conformance._audit.worker.recording.record import Step
from conformance._audit.worker.recording.weights import Handover, load_weights, save_weights
from conformance._audit.worker.schedule import Plan
from conformance._core.coverage import PHASES
from conformance._core.errors import CannotJudge
from conformance._core.masking import mask_secrets
from conformance._judge.noise import METHODS
from conformance._runtime import launcher, slurm

_OF_A_LAUNCHER = re.compile(r"TORCHELASTIC_.*|(GROUP|ROLE)_(RANK|WORLD_SIZE|NAME)|PADDLE_LOCAL_.*")
Probe = list[list[Noise]]
"""One run with noise, by rank and step."""


def parse_command(flag: str, text: str) -> list[str]:
    [shown] = mask_secrets([text])
    try:
        words = shlex.split(text)
    except ValueError as error:
        raise CannotJudge(f"{flag} {shown}: {str(error).lower()}.") from None
    if words in ([], ["-m"]) or re.fullmatch(r"python[\d.]*|torchrun", Path(words[0]).name):
        how = "It runs as one process, and --against-python names its interpreter."
        how = how if flag == "--against" else "It is started as the script is."
        raise CannotJudge(f'{flag} {shown}: give "SCRIPT ARGS" or "-m MODULE ARGS". {how}')
    return words


@dataclass
class Trusted:
    title: str
    weights: Path
    ranks: list[list[Step]]
    """Each one's steps. If there are several, each is held to the same rank of the script."""
    frameworks: dict[str, str]
    probe: Callable[[str, str], list[Probe]]
    """From a kind of noise and a precision: further runs with that, or none."""

    @property
    def handover(self) -> Handover:
        return Handover(str(self.weights), ranks=len(self.ranks))

    def compare(self, summary: Summary, steps: list[list[Step]]) -> StepComparison:
        """Noise is measured only for as long as more of it could change the verdict."""
        probes: list[Probe] = []
        while True:
            found = self._judge(summary, steps, probes)
            if not found.wanted or (probes and not summary.ended_well):
                return found
            if not (more := self.probe(found.wanted, found.dtype)):
                return found
            probes += more

    def _judge(
        self, summary: Summary, steps: list[list[Step]], probes: list[Probe]
    ) -> StepComparison:
        """Of several ranks, the one that parts first."""
        results = []
        for rank, trusted in enumerate(self.ranks):
            own = steps if len(self.ranks) == 1 else [[x[rank]] for x in steps]
            noises, facts = [x[rank] for x in probes], (summary.dtypes, summary.steps, self.title)
            results.append(found := judge_against(own, trusted, noises, *facts))
            for i, x in enumerate(found.findings) if len(self.ranks) > 1 else ():
                context = "; ".join(filter(None, (f"rank {rank}", x.context)))
                found.findings[i] = replace(x, context=context)
        found = min(results, key=_precedence)
        found.wanted = found.wanted or max(
            x.wanted for x in results if not found.findings or x is found
        )
        # Other batches on one rank change the gradients of all.
        return next((x for x in results if x.other_batches), found)


def _precedence(found: StepComparison) -> tuple[int, ...]:
    if found.findings:
        return 0, found.findings[0].step, PHASES.index(found.findings[0].phase)
    return (2 if all(x.is_sharp for x in found.coverage.values()) else 1,)


class Runner:
    """Hidden runs of one command, each from the user's files as they are."""

    def __init__(self, script: Script, plan: Plan, folder: Path, ranks: Ranks, who: str) -> None:
        self._script, self._plan = replace(script, hidden=True), plan
        self._folder, self._ranks, self._who = folder, ranks, who
        self._runs = self._probes = 0

    @classmethod
    def alone(cls, script: Script, plan: Plan, folder: Path, ranks: Ranks) -> "Runner":
        """Under a launcher, in a group of its own."""
        script = replace(script, environment=_one_rank() if ranks.count > 1 else None)
        return cls(script, plan, folder, Ranks(), f"the trusted command {script.title}")

    def run(self, handover: Handover, **how: bool) -> Run:
        self._runs += 1
        job: dict[str, Any] = {"judging": False, "handover": asdict(handover), **how}
        with self._ranks.dry_run(self._script) as files:
            folder = self._folder / f"run-{self._runs}"
            run = self._ranks.run(self._script, self._plan, folder, files, **job)
        again = ", run again with its weights moved by rounding," if handover.noise else ""
        run.require_recorded(self._who + again)
        return run

    def record(self, **how: bool) -> tuple[Trusted, Run]:
        run = self.run(Handover(), **how)
        weights = gather_weights(run)
        return self.trusted(run, Handover(str(weights), ranks=run.ranks)), run

    def trusted(self, run: Run, handover: Handover) -> Trusted:
        """`handover` gives a further run the weights that `run` had."""
        ranks = run.by_rank()

        def probe(kind: str, dtype: str) -> list[Probe]:
            """A ReLU that lies within the noise flips in one run of such a pair for certain."""
            seed, self._probes = self._probes, self._probes + 2
            own = replace(handover, seed=seed, reseed=kind == "draws")
            runs = (self.run(replace(own, noise=sign * METHODS[dtype].noise)) for sign in (1, -1))
            return [
                [measure_noise(*pair, dtype) for pair in zip(x.by_rank(), ranks, strict=True)]
                for x in runs
            ]

        title, weights = self._script.title, Path(handover.source)
        return Trusted(title, weights, ranks, run.summary.frameworks, probe)


def gather_weights(run: Run) -> Path:
    """Move those that each rank saved into one folder. A declared shard becomes whole."""
    (folder := run.folder / "weights").mkdir()
    for path in (x for trainer in run.trainers for x in trainer.folder.glob("weights-*")):
        path.replace(folder / path.name)
    for ranks in run.steps() if run.ranks > 1 else ():
        if any(x.starts for x in ranks):
            _complete(folder, ranks)
    return folder


def _complete(folder: Path, ranks: Sequence[Step]) -> None:
    number = ranks[0].number
    models = [load_weights(folder, rank, number) for rank in range(len(ranks))]
    for rank, step in enumerate(ranks):
        model = dict(models[rank])
        for name in step.starts:
            mesh = step.meshes[name]
            firsts = [mesh[own[0]] for own in replicas([ranks[i] for i in mesh], name)]
            whole = sum(
                (models[i][name].values for i in firsts[1:]), models[firsts[0]][name].values
            )
            model[name] = model[name]._replace(values=whole)
        save_weights(folder, rank, number, model)


def _one_rank() -> dict[str, str]:
    """What a launcher would set for a single process."""
    kept = {k: x for k, x in os.environ.items() if not _OF_A_LAUNCHER.fullmatch(k)}
    kept = {k: slurm.ALONE.get(k, x) for k, x in kept.items() if k not in launcher.RANK_VARIABLES}
    return kept | launcher.local_variables(1)[0] | {"LOCAL_WORLD_SIZE": "1"}
