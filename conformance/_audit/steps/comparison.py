"""What comparing recorded steps concludes, and the arithmetic that both comparisons need."""

import math
from dataclasses import dataclass, field, replace
from typing import Literal

import numpy as np

from conformance._audit.worker.recording.record import Step
from conformance._core.contract import Array
from conformance._core.coverage import Coverage
from conformance._core.verdict import AuditFinding, Finding
from conformance._judge.steps import norm, share
from conformance._judge.tally import Tally


@dataclass
class StepComparison:
    against: str
    dtype: str = ""
    summary: str = ""
    findings: list[AuditFinding] = field(default_factory=list)
    notices: dict[str, None] = field(default_factory=dict)
    suspicions: dict[str, str] = field(default_factory=dict)
    """Notices that ``--accept`` waives, by the invariant's name."""
    wanted: Literal["", "rounding", "draws"] = ""
    """More runs of the trusted command, with noise of this kind, may change the verdict."""
    other_batches: bool = False
    """That is why it could not tell."""
    tally: Tally = field(init=False)

    def __post_init__(self) -> None:
        self.tally = Tally(self.dtype or "float32")

    def doubt(self, phase: str, why: str, name: str = "") -> None:
        """It was compared, and that decided nothing."""
        self.tally.judged(phase, math.inf, why, name)

    def add(self, found: Finding, cause: str, step: Step, line: str = "") -> None:
        source = line or step.sources.get(found.phase, "")
        self.findings.append(AuditFinding(**vars(replace(found, cause=cause)), source=source))

    @property
    def coverage(self) -> Coverage:
        return self.tally.coverage("audit")


def scale_between(found: Array, expected: Array) -> float:
    """By their norms, which noise biases less than a projection."""
    return float(np.copysign(share(norm(found), norm(expected)), np.sum(found * expected)))
