"""One tampered float32 run, judged by the suite and by the two baselines."""

import dataclasses
import tempfile
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from benchmarks.detection.controls import CONTROLS
from benchmarks.detection.faults import FAULTS
from benchmarks.detection.tampered import make_interpreter
from conformance._core.errors import CannotJudge
from conformance._core.verdict import Finding, demand_sharpness, word_of
from conformance._io.recipes import Recipe
from conformance._io.targets import KnownTarget
from conformance._runtime.progress import Progress
from conformance._training.checker import Checker, chosen_steps
from conformance._training.goldens import GoldenStore
from conformance._training.pool import Pool, RunRequest

BASELINES = (1e-5, 0.05)


@dataclass(frozen=True)
class Trial:
    target: KnownTarget
    recipe: Recipe
    name: str
    golden_root: Path


@dataclass(frozen=True)
class Outcome:
    trial: Trial
    finding: Finding | None
    baselines: tuple[bool, ...]
    """Whether the losses left the untampered run's, at each baseline's tolerance."""
    used: dict[str, tuple[float, str]]
    """By check, the largest share of a bound, and where."""

    @property
    def placed(self) -> bool:
        fault, found = FAULTS[self.trial.name], self.finding
        expected = (fault.step, fault.phase, fault.where)
        return found is not None and (found.step, found.phase, found.where) == expected

    @property
    def explained(self) -> bool:
        cause = FAULTS[self.trial.name].cause
        return self.finding is not None and cause is not None and cause in self.finding.cause


def run_trial(trial: Trial, clean: Pool) -> Outcome:
    """Neither float64 nor a pin helps: this is the suite at its weakest."""
    target, recipe, adapter = trial.target, trial.recipe, trial.target.adapter
    folder = Path(tempfile.mkdtemp(dir=clean.scratch))
    python = make_interpreter(folder, clean.settings.interpreter(adapter), adapter.name, trial.name)
    threads = CONTROLS[trial.name].threads if trial.name in CONTROLS else 1
    settings = dataclasses.replace(
        clean.settings, pythons={adapter.name: str(python)}, threads=threads
    )
    with Pool(settings, Progress(None), clean.scratch) as pool:
        checker = Checker(pool, GoldenStore(trial.golden_root, pool), {(target, recipe)})
        verdicts = checker.examine(chosen_steps(target, recipe, "float32"))[::-1]
        verdicts.append(checker.golden(target, recipe, "float32"))
        run = checker.run(target, recipe, "float32").info
    pinned = clean.run(RunRequest(target, recipe, "float32")).info.losses
    baselines = tuple(not np.allclose(run.losses, pinned, rtol=x, atol=0) for x in BASELINES)
    demand_sharpness(verdicts)
    if word_of(verdicts) == "inconclusive":
        raise CannotJudge(next(x.doubt for x in verdicts if x.doubt))
    used = {"replay": run.replay.used} if run.replay else {}
    if run.graph:
        # Its update has replay's bounds.
        phases = (own for phase, own in run.graph.layers.items() if phase != "update")
        used["graph"] = max((share, name) for own in phases for name, share in own.items())
    return Outcome(
        trial, next((x.findings[0] for x in verdicts if x.differs), None), baselines, used
    )
