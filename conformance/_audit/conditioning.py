"""What the errors of ill-conditioned calls do to the parameters' gradients.

The script runs twice more, from the same weights: as it is, and with float64's results in the
place of those calls'.
"""

from pathlib import Path

from conformance._audit.process import Script
from conformance._audit.ranks import Ranks
from conformance._audit.steps.assembly import renamed
from conformance._audit.steps.gaps import floor_of, gradient_gaps
from conformance._audit.summary import Summary
from conformance._audit.trusted import Runner
from conformance._audit.worker.schedule import Plan
from conformance._core.errors import CannotJudge
from conformance._judge.steps import share
from conformance._spec.precision import coarsest


def could_decide(summary: Summary) -> bool:
    """True if such calls are all that keeps it from conforming, and come before the update."""
    phases = {x.phase for x in summary.ill_conditioned}
    is_clean = not (summary.findings or summary.failure or summary.doubted) and summary.ended_well
    return bool(phases) and "update" not in phases and is_clean


def measure_effect(summary: Summary, script: Script, plan: Plan, folder: Path) -> float | None:
    """As a share of a parameter's gradient. None unless each of those calls was corrected."""
    runner = Runner.alone(script, plan, folder, Ranks())
    try:
        trusted, corrected = runner.record(judging=True, correcting=True)
        calls = corrected.summary.ill_conditioned
        if corrected.summary.findings or any(x.corrected < x.calls for x in calls):
            return None
        if {x.text for x in summary.ill_conditioned} - {x.text for x in calls}:
            return None
        [plain], [steps] = runner.run(trusted.handover).by_rank(), trusted.ranks
    except CannotJudge:
        return None
    if len(plain) != len(steps) or not all(x.aliases and x.applied for x in plain):
        return None
    dtype = coarsest(summary.dtypes)
    pairs = zip(plain, steps, strict=True)
    gaps = (
        x for a, b in pairs for x in gradient_gaps(a, renamed(b, a.aliases), [], dtype).values()
    )
    return max((share(x.error, x.size) for x in gaps if x.is_wrong), default=floor_of(dtype))
