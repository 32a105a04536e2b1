"""Storing a trusted run with its noise, and holding a script to that later."""

import re
import shlex
from pathlib import Path

from conformance._audit.golden_file import (
    FILE_NAME,
    FIX,
    MOST_BYTES,
    Facts,
    Golden,
    load_golden,
    save_golden,
)
from conformance._audit.process import Script
from conformance._audit.steps.against import MOST_PROBES
from conformance._audit.steps.comparison import StepComparison
from conformance._audit.summary import Summary
from conformance._audit.trusted import Probe, Trusted
from conformance._audit.worker.recording.weights import load_weights, save_weights
from conformance._core.errors import CannotJudge
from conformance._core.masking import mask_secrets
from conformance._core.text import some
from conformance._io.files import check_size
from conformance._runtime.worker.machine import describe_platform
from conformance._spec.precision import coarsest


def folder_of(root: Path, script: Script) -> Path:
    """One for each script's name, whatever its arguments."""
    return (
        root / "scripts" / re.sub(r"[^\w.-]+|^\.+", "-", Path(script.name).name.removesuffix(".py"))
    )


def require_room(trusted: Trusted, folder: Path) -> None:
    """Before the runs with noise. Its first step's weights are stored in any case."""
    check_size(f"the golden {folder}", (trusted.weights / "weights-0-0").stat().st_size, MOST_BYTES)


def store(folder: Path, trusted: Trusted, command: Script, summary: Summary) -> str:
    """With all the noise that a comparison may ask for. Returns what was done."""
    steps = [x for rank in trusted.ranks for x in rank]
    dtype = coarsest([*summary.dtypes, *(x.precision for x in steps)]) or "float32"
    kinds = ["rounding"] * (MOST_PROBES // 2)
    kinds += ["draws"] if any(len(set(x.draws)) > 1 for x in steps) else []
    probes = [x for kind in kinds for x in trusted.probe(kind, dtype)]
    weights = [
        [load_weights(trusted.weights, rank, x.number) for x in own]
        for rank, own in enumerate(trusted.ranks)
    ]
    words, frameworks = mask_secrets(command.command), trusted.frameworks
    facts = Facts(command=words, made_on=_platform(), frameworks=frameworks, dtype=dtype)
    change = "replaced" if (folder / FILE_NAME).exists() else "new"
    save_golden(folder, Golden(facts, trusted.ranks, weights, probes))  # type: ignore[arg-type]
    return f"{folder / FILE_NAME}: {change}"


def _platform() -> dict[str, str]:
    """Of the command. A script sets its own threads and device."""
    facts = describe_platform("cpu", 0, "")
    return {
        k: x for k, x in facts.items() if k not in ("precision", "ranks", "threads", "cpu_cache")
    }


class Stored:
    def __init__(self, root: Path, script: Script) -> None:
        """A folder's only golden also serves a script of another name, such as a port."""
        folder, others = folder_of(root, script), sorted(root.glob(f"scripts/*/{FILE_NAME}"))
        if not (folder / FILE_NAME).exists() and len(others) != 1:
            there = f" It has those of {some(x.parent.name for x in others)}." if others else ""
            raise CannotJudge(
                f"{root} has no golden of {script.name}.{there} Store one with --update-golden."
            )
        self._folder = folder if (folder / FILE_NAME).exists() else others[0].parent
        self._golden, self._script = load_golden(self._folder), script
        self.title = f"the golden {self._folder / FILE_NAME}"
        self.steps = len(self._golden.steps[0])

    def unpack(self, folder: Path, steps: int) -> Trusted:
        golden = self._golden
        if steps > self.steps:
            raise CannotJudge(f"{self.title} has {self.steps} steps. Lower --steps, or store more.")
        folder.mkdir()
        for rank, models in enumerate(golden.weights):
            for step, model in enumerate(models[:steps]):
                save_weights(folder, rank, step, model)
        golden.weights, left = [], list(golden.probes)

        def probe(kind: str, dtype: str) -> list[Probe]:
            """All of that kind at once, since they cost nothing."""
            found = [x for x in left if x[0][0].reseeded == (kind == "draws")]
            left[:] = [x for x in left if x[0][0].reseeded != (kind == "draws")]
            return found if dtype == golden.facts.dtype else []

        ranks = [x[:steps] for x in golden.steps]
        return Trusted(self.title, folder, ranks, golden.facts.frameworks, probe)

    def stale(self, why: str) -> str:
        return f"{self.title} is stale: {why.rstrip('.')}. {FIX}"

    def explain(self, found: StepComparison, summary: Summary) -> None:
        """Add what has changed since it was stored, unless the script conforms."""
        facts = self._golden.facts
        if found.dtype != facts.dtype:
            why = f"it was stored in {facts.dtype}, and the script now computes in {found.dtype}"
            found.doubt("backward", self.stale(why).rstrip("."))
        elif found.other_batches:
            found.notices[self.stale("the script now reads other batches")] = None
        if not found.findings and all(x.is_sharp for x in found.coverage.values()):
            return
        then = {
            "the command": f"`{shlex.join(facts.command)}`",
            **facts.frameworks,
            **facts.made_on,
        }
        now = {"the command": self._script.title}
        now |= summary.frameworks | _platform()
        for name in (k for k in then | now if then.get(k) != now.get(k)):
            change = (
                f"{name} was {then.get(name, 'not there')}, and is {now.get(name, 'not there')}"
            )
            found.notices[f"since the golden was stored: {change}"] = None
