"""Auditing a script in a process of its own, or a block of code in this one."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import msgspec

from conformance._core.errors import CannotJudge
from conformance._core.expectation import Expectation
from conformance._core.locations import SHIPPED_GOLDENS
from conformance._core.verdict import Verdict
from conformance._engine.audit.process import Script, audit_modules, run_script
from conformance._engine.results.build import describe_environment, of_verdict, this_command
from conformance._io.goldens.divergences import load_divergences
from conformance._io.leftovers import scratch_folder
from conformance._io.reproducers.folder import Reproducer
from conformance._io.results.result import Result
from conformance._io.targets import all_adapters
from conformance._judge.audit import Summary, judge_audit
from conformance._worker.audit.auditor import Audit, Plan
from conformance._worker.audit.script import AfterImport

DEFAULT_STEPS = 3


@dataclass(frozen=True)
class AuditOutcome:
    summary: Summary
    verdict: Verdict
    result: Result
    error: str
    """Why the script gave less than was asked for."""

    def write_reproducer(self, folder: Path) -> Path:
        if not (own := self.summary.reproducer):
            raise CannotJudge(
                "the first finding needs the script's own code, or does not show in one call."
            )
        first = self.verdict.findings[0]
        title = f"{self.result.version}: {getattr(first, 'operator', '')}, {first.phase}"
        expected = {name: Expectation(*x) for name, x in own["expected"].items()}
        reproducer = Reproducer(title, own["call"], own["inputs"], expected, own.get("code", ""))
        return reproducer.write(replace(all_adapters()[0], operators=(own["module"],)), folder)


def audit_script(script: Script, plan: Plan) -> AuditOutcome:
    with scratch_folder() as folder:
        summary = run_script(script, plan, folder)
    return conclude(summary, script.name, plan, this_command())


@contextmanager
def audit_here(every: int) -> Iterator[Callable[[], AuditOutcome]]:
    if not isinstance(every, int) or every < 1:
        raise CannotJudge(f"every={every!r}: give a whole number of steps, from 1.")
    audit = Audit(plan := Plan(every=every))

    def finish() -> AuditOutcome:
        seen: dict[str, Any] = audit.summary() | {"ending": "ended"}
        return conclude(msgspec.convert(seen, Summary), "audit()", plan, "")

    with AfterImport(audit, audit_modules()):
        yield finish


def conclude(summary: Summary, name: str, plan: Plan, command: str) -> AuditOutcome:
    if plan.steps and summary.steps < plan.steps and summary.ending == "ended":
        summary.notices.append(f"the script ended after {summary.steps} of {plan.steps} steps")
    verdict = judge_audit(summary, name, load_divergences(SHIPPED_GOLDENS))
    if error := _shortfall(summary, plan):
        error = verdict.doubt = f"{name} {error}"
    result = of_verdict(verdict, None, command)
    describe_environment(result, summary.frameworks, "as the script chose", {})
    return AuditOutcome(summary, verdict, result, error)


def _shortfall(summary: Summary, plan: Plan) -> str:
    after = f"after {summary.steps} step{'s' * (summary.steps != 1)}"
    if summary.ending not in ("ended", "exited with status 0"):
        return f"{summary.ending.rstrip('.')} ({after})."
    if not summary.frameworks:
        known = ", ".join(audit_modules())
        return f"imported none of the frameworks that can be audited: {known}."
    if not summary.steps:
        lacking = "took no optimizer step" if summary.optimizers else "made no backward pass"
        return (
            f"never trained: it {lacking}. Check its arguments. Training in a process that the "
            "script starts is not seen: start the audit under the launcher instead."
        )
    if summary.ending != "ended" and summary.steps < (plan.steps or 0):
        return (
            f"exited early, {after} of {plan.steps}. If that is all, pass --steps {summary.steps}."
        )
    return ""
