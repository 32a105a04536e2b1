"""The pin check: float32 losses must repeat on the same platform."""

from conformance._core.coverage import Phase
from conformance._core.verdict import BROKEN, MOVED, Curves, Finding, Verdict
from conformance._io.goldens.pins import Pin
from conformance._io.runs.run import RunInfo
from conformance._judge.steps import Gap
from conformance._training.checks.golden import new_verdict

TOLERANCE = 1e-5


def is_stale(pin: Pin, run: RunInfo) -> bool:
    return (pin.recipe_digest, pin.inputs_digest, len(pin.losses), len(pin.eval_losses)) != (
        run.recipe_digest,
        run.inputs_digest,
        len(run.losses),
        len(run.evaluations),
    )


def moves(pin: Pin, run: RunInfo) -> list[Finding]:
    """Every loss that is not the pinned one."""
    now = Pin.of(run)
    places: list[tuple[int, Phase]] = [(step, "forward") for step in range(len(run.losses))]
    places += [(scores.step, "eval") for scores in run.evaluations]
    pairs = zip(places, pin.losses + pin.eval_losses, now.losses + now.eval_losses, strict=True)
    return [
        Finding(
            step=step,
            phase=phase,
            where="loss",
            error=error,
            allowed=TOLERANCE,
            context=f"was {old:.9g}, is {new:.9g}",
        )
        for (step, phase), old, new in pairs
        if Gap(error := abs(new - old) / (abs(old) or 1), TOLERANCE).is_wrong
    ]


def describe_moves(findings: list[Finding]) -> str:
    first, largest = findings[0], max(finding.error for finding in findings)
    loss = "eval loss" if first.phase == "eval" else "loss"
    return (
        f"{len(findings)} losses, by up to {largest:.1e}; "
        f"first the {loss} at step {first.step} ({first.context})"
    )


def version_changes(pin: Pin, run: RunInfo) -> str:
    return ", ".join(
        f"{name} {pin.versions.get(name)} -> {run.versions.get(name)}"
        for name in sorted(pin.versions | run.versions)
        if pin.versions.get(name) != run.versions.get(name)
    )


def check_pin(run: RunInfo, pin: Pin, excusable: bool, broken: Verdict | None) -> Verdict:
    """A move is excused if versions changed and it is `excusable`, unless a check is `broken`."""
    verdict = new_verdict(run, "pin", "its pin")
    findings, changes = moves(pin, run), version_changes(pin, run)
    verdict.curves = Curves(run.losses, "its pin", pin.losses, [TOLERANCE] * len(pin.losses))
    if not findings:
        verdict.summary = "repeats its pin"
    elif changes and broken:
        verdict.findings, verdict.against = broken.findings, broken.against
        verdict.summary = f"{BROKEN} ({changes}): {broken.check} fails"
        verdict.notices = [f"{verdict.summary}, and it moved {describe_moves(findings)}"]
    elif changes and excusable:
        verdict.summary = f"{MOVED} ({changes}): {describe_moves(findings)}"
    else:
        verdict.findings = findings
        reason = f"after {changes}" if changes else "with the same library versions"
        verdict.notices.append(
            f"{run.target} / {run.recipe} moved {reason}. If that is meant, use --update-golden."
        )
    return verdict
