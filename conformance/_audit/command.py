"""Auditing a script in a process of its own, or a block of code in this one."""

import re
import shlex
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass, replace
from functools import reduce
from pathlib import Path
from typing import Any

import msgspec

from conformance._audit.conditioning import could_decide, measure_effect
from conformance._audit.process import Script, audit_modules, run_script, shortfall
from conformance._audit.ranks import Ranks, recorded
from conformance._audit.steps.comparison import StepComparison
from conformance._audit.steps.ranks import judge_ranks
from conformance._audit.summary import Summary, of_ranks
from conformance._audit.trusted import Trusted
from conformance._audit.verdict import judge_audit, with_comparison
from conformance._audit.worker.auditor import Audit
from conformance._audit.worker.schedule import Plan
from conformance._audit.worker.script import AfterImport
from conformance._core.errors import CannotJudge
from conformance._core.expectation import Expectation
from conformance._core.locations import SHIPPED_GOLDENS
from conformance._core.masking import mask_secrets
from conformance._core.verdict import Verdict
from conformance._io.goldens.divergences import load_divergences
from conformance._io.leftovers import scratch_folder
from conformance._io.reproducers.folder import Reproducer
from conformance._io.results.result import Result
from conformance._io.targets import all_adapters
from conformance._report.build import describe_environment, of_verdict, this_command

DEFAULT_STEPS = 3


@dataclass(frozen=True)
class AuditOutcome:
    summary: Summary
    verdict: Verdict
    result: Result
    error: str
    """Why the script gave less than was asked for."""

    def write_reproducer(self, folder: Path) -> Path:
        first = self.verdict.findings[0]
        if not (own := self.summary.reproducer) or self.verdict.against != "float64":
            raise CannotJudge(
                "the first finding needs the script's own code, or does not show in one call."
            )
        title = f"{self.result.version}: {getattr(first, 'operator', '')}, {first.phase}"
        expected = {name: Expectation(*x) for name, x in own["expected"].items()}
        reproducer = Reproducer(title, own["call"], own["inputs"], expected, own.get("code", ""))
        return reproducer.write(replace(all_adapters()[0], operators=(own["module"],)), folder)


def parse_references(given: Sequence[str]) -> dict[str, str]:
    """A file's path is made absolute, since the script may change its folder."""
    found = {}
    for text in given:
        if not (parts := re.fullmatch(r"([^=]+)=(.+):([\w.]+)", text)):
            raise CannotJudge(
                f"--reference {text}: write NAME=FILE.py:FUNCTION or NAME=MODULE:FUNCTION, where "
                "NAME is a custom function's class, or an operator such as mine::softplus."
            )
        name, source, function = parts.groups()
        if source.endswith(".py") and not Path(source := str(Path(source).absolute())).is_file():
            raise CannotJudge(f"--reference {text}: there is no file {source}.")
        if name in found:
            raise CannotJudge(f"--reference is given twice for {name}. Keep one.")
        found[name] = f"{source}:{function}"
    return found


def audit_script(
    script: Script, plan: Plan, against: Script | None, ranks: Ranks, keep: Path | None
) -> AuditOutcome:
    """Alone, or as rank 0."""
    script.interpreter()
    with scratch_folder() as folder:
        trusted = Trusted(against, plan, folder, alone=ranks.count > 1) if against else None
        if trusted:
            trusted.run()
        ranks.hand_out(trusted.folder if trusted else None)
        job = {"handover": {"source": str(trusted.folder)}} if trusted else {}
        with ranks.dry_run(script, keep) as files:
            own = run_script(script, plan, folder / "script", files, ranks=ranks.count, **job)
            summaries, folders = ranks.collect(own, plan, folder / "script")
        summary, comparisons = of_ranks(summaries), []
        if summary.refusal:
            raise CannotJudge(summary.refusal)
        if ranks.count > 1 and not summary.failure:
            comparisons.append(judge_ranks(recorded(folders), ranks.count, summary.audited))
        if trusted and summary.steps and not summary.failure:
            comparisons.append(trusted.compare(summary, list(recorded(folders))))
        if script.is_dry and ranks.count == 1 and could_decide(summary):
            summary.effect = measure_effect(summary, script, plan, folder / "corrected")
    if (step := summary.not_finite_at) is not None:
        _add_way_to_the_operator(summary, step, script)
    return conclude(summary, script.name, plan, this_command(), comparisons)


def _add_way_to_the_operator(summary: Summary, step: int, script: Script) -> None:
    pythons = (word for x in script.pythons for word in ("--python", x))
    words = ["conformance", "audit", "--from", str(step), *pythons, *mask_secrets(script.command)]
    advice = f"; that step was not audited. To name the operator, run: {shlex.join(words)}"
    summary.findings = [
        x if x.operator else replace(x, cause=x.cause + advice) for x in summary.findings
    ]


@contextmanager
def audit_here(
    every: int, accept: Sequence[str], references: Mapping[str, Any]
) -> Iterator[Callable[[], AuditOutcome]]:
    if not isinstance(every, int) or every < 1:
        raise CannotJudge(f"every={every!r}: give a whole number of steps, from 1.")
    for name, x in references.items():
        if not callable(x):
            parse_references([f"{name}={x}"])
    accept = [accept] if isinstance(accept, str) else accept
    audit = Audit(plan := Plan(every=every, accept=accept, references=references))

    def finish() -> AuditOutcome:
        audit.finish()
        seen: dict[str, Any] = audit.summary() | {"ending": "ended"}
        return conclude(msgspec.convert(seen, Summary), "audit()", plan, "")

    modules = audit_modules()
    with closing(audit), AfterImport(modules, lambda name: audit.follow(name, modules[name])):
        yield finish


def conclude(
    summary: Summary,
    name: str,
    plan: Plan,
    command: str,
    comparisons: Sequence[StepComparison] = (),
) -> AuditOutcome:
    is_short = plan.start < summary.steps < (plan.end or 0) and not summary.failure
    if is_short and summary.ending == "ended":
        summary.notices.append(f"the script ended after {summary.steps} of {plan.end} steps")
    verdict = judge_audit(summary, name, load_divergences(SHIPPED_GOLDENS), plan.accept)
    verdict = reduce(with_comparison, comparisons, verdict)
    if error := shortfall(summary, plan):
        error = verdict.doubt = f"{name} {error}"
    result = of_verdict(verdict, None, command)
    describe_environment(result, summary.frameworks, "as the script chose", {})
    return AuditOutcome(summary, verdict, result, error)
