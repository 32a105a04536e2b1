"""Meaning, precision and modes: a run against the golden, and against its dynamic mode."""

from collections.abc import Callable, Sequence

import numpy as np

from conformance._core.axes import describe_axes
from conformance._core.verdict import THE_GOLDEN, Curves, Finding, Verdict, in_order
from conformance._io.goldens.divergences import Divergence
from conformance._io.goldens.golden import EnvelopeBounds
from conformance._io.runs.run import Run, RunInfo, Trajectory
from conformance._spec.conventions import Conventions, subsets
from conformance._spec.models import find_model
from conformance._spec.models.model import Model
from conformance._training.checks.envelope import (
    accuracy_findings,
    findings_outside,
    layer_shares,
    lost_evidence,
    phases_covered,
    summary,
)

Expected = Callable[[Conventions], Trajectory]


def new_verdict(run: RunInfo, check: str, against: str) -> Verdict:
    return Verdict(
        target=run.target,
        recipe=run.recipe,
        check=check,
        dtype=run.dtype,
        against=against,
        axes=describe_axes(run.platform),
    )


def check_golden(
    run: Run,
    expected: Expected,
    bounds: EnvelopeBounds,
    listed: Sequence[Divergence],
    relevant: Conventions,
) -> Verdict:
    """Hold a run to the reference under its listed conventions, or under fewer if it fits those."""
    check = "meaning" if run.info.dtype == "float64" else "precision"
    verdict = new_verdict(run.info, check, THE_GOLDEN)
    covering = [entry for entry in listed if entry.covers(run.info)]
    assumed = tuple(name for name in relevant if any(entry.name == name for entry in covering))
    trajectory, model = run.trajectory, find_model(run.info.model, run.info.config)
    if doubt := lost_evidence(trajectory, expected(assumed), bounds):
        verdict.doubt = doubt
        return verdict
    attempts: dict[Conventions, list[Finding]] = {}
    for conventions in subsets(assumed):
        attempts[conventions] = findings_outside(model, trajectory, expected(conventions), bounds)
        if not attempts[conventions]:
            break
    verdict.conventions = assumed if attempts[conventions] else conventions
    verdict.findings = attempts[verdict.conventions] + accuracy_findings(run.info)
    if run.info.breaches:
        verdict.findings = in_order(verdict.findings + run.info.breaches)
    for entry in covering:
        if entry.name in verdict.conventions:
            verdict.divergences.append(entry.line)
        elif entry.name in assumed:
            verdict.notices.append(
                f"the listed divergence `{entry.name}` no longer shows on "
                f"{run.info.target} {run.info.versions[entry.framework]}"
            )
    verdict.summary = summary(trajectory, expected(verdict.conventions), bounds)
    _add_detail(verdict, model, trajectory, expected(verdict.conventions), bounds)
    cite_defects(verdict, run.info, listed)
    return verdict


def cite_defects(verdict: Verdict, run: RunInfo, listed: Sequence[Divergence]) -> None:
    """A listed defect that the reference cannot follow excuses nothing."""
    for first in verdict.findings[:1]:
        verdict.notices += [
            f"the listed defect `{entry.name}` shows at this place: {entry.summary}"
            for entry in listed
            if entry.may_explain(run, first)
        ]


def check_modes(
    run: Run,
    dynamic: Run,
    expected: Trajectory,
    dynamic_expected: Trajectory,
    bounds: EnvelopeBounds,
) -> Verdict:
    """A listed divergence that only one mode has is allowed for, exactly."""
    verdict = new_verdict(run.info, "modes", dynamic.info.target)
    mine, theirs, model = (
        run.trajectory,
        dynamic.trajectory,
        find_model(run.info.model, run.info.config),
    )
    if doubt := lost_evidence(mine, expected, bounds) or lost_evidence(theirs, expected, bounds):
        verdict.doubt = doubt
        return verdict
    shifted = Trajectory(
        **{
            name: array + (vars(expected)[name] - vars(dynamic_expected)[name])
            for name, array in vars(theirs).items()
        }
    )
    verdict.findings = findings_outside(model, mine, shifted, bounds)
    identical = run.info.state_checksum == dynamic.info.state_checksum and all(
        np.array_equal(array, vars(theirs)[name]) for name, array in vars(mine).items()
    )
    verdict.summary = (
        f"bit-identical to {dynamic.info.target}"
        if identical
        else f"not bit-identical to {dynamic.info.target}; "
        + summary(mine, shifted, bounds).partition(";")[0]
    )
    _add_detail(verdict, model, mine, shifted, bounds)
    return verdict


def _add_detail(
    verdict: Verdict, model: Model, found: Trajectory, expected: Trajectory, bounds: EnvelopeBounds
) -> None:
    losses = found.losses.tolist(), verdict.against, expected.losses.tolist()
    verdict.curves = Curves(*losses, list(bounds["loss"]))
    verdict.coverage = phases_covered(model, bounds, verdict.dtype, verdict.check)
    for first in verdict.findings[:1]:
        if first.phase != "eval":
            verdict.layers = layer_shares(model, found, expected, bounds, first.step)
