"""Auditing a script in a process of its own, or a block of code in this one."""

import re
import shlex
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from dataclasses import asdict, dataclass, replace
from functools import reduce
from pathlib import Path
from typing import Any

import msgspec

from conformance._audit import golden
from conformance._audit.conditioning import could_decide, measure_effect
from conformance._audit.golden_file import require_replaceable
from conformance._audit.process import Script, audit_modules, shortfall
from conformance._audit.ranks import Ranks
from conformance._audit.resume import SKETCHES_ONLY, Resume
from conformance._audit.run import Run
from conformance._audit.steps.comparison import StepComparison
from conformance._audit.steps.ranks import judge_ranks
from conformance._audit.summary import Summary
from conformance._audit.trusted import Runner, Trusted
from conformance._audit.verdict import judge_audit, with_comparison
from conformance._audit.worker.auditor import Audit
from conformance._audit.worker.imports import AfterImport
from conformance._audit.worker.schedule import Plan
from conformance._core.accepting import describe_suspicion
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
    golden: str = ""
    """What ``--update-golden`` did."""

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


@dataclass(frozen=True)
class Request:
    script: Script
    steps: int | None
    """As given."""
    plan: Plan
    keep: Path | None = None
    against: Script | None = None
    golden_dir: Path | None = None
    updates_golden: bool = False
    restart: Script | None = None


def audit_script(request: Request, ranks: Ranks) -> AuditOutcome:
    """Alone, or as rank 0."""
    script, plan = request.script, request.plan
    script.interpreter()
    stored = None
    if request.golden_dir and request.updates_golden:
        require_replaceable(golden.folder_of(request.golden_dir, script))
    elif request.golden_dir:
        stored = golden.Stored(request.golden_dir, script)
        plan = replace(plan, steps=request.steps or stored.steps)
    with scratch_folder() as folder:
        trusted = _trusted(request, plan, stored, ranks, folder / "trusted")
        resume = request.restart and Resume(script, request.restart, ranks, folder / "resume")
        handover = trusted.handover if trusted else SKETCHES_ONLY if resume else None
        job = {"handover": asdict(handover)} if handover else {}
        with ranks.dry_run(script, request.keep) as files:
            run = ranks.run(script, plan, folder / "script", files, **job)
            is_whole = not shortfall(run.summary, plan) and not run.summary.failure
            if resume and is_whole and not run.gap:
                resume.try_after(run, files)
        summary, comparisons = run.summary, []
        if summary.refusal:
            raise CannotJudge(stored.stale(summary.refusal) if stored else summary.refusal)
        if handover and run.gap and is_whole:
            raise CannotJudge(f"{script.name} cannot be compared: {run.gap}.")
        if trusted and summary.steps and not summary.failure and not run.gap:
            comparisons.append(trusted.compare(summary, list(run.steps())))
            if stored:
                stored.explain(comparisons[0], summary)
        if resume and is_whole:
            if not request.steps:
                resume.search(run)
            comparisons.append(resume.compare(summary))
        if run.ranks > 1 and not summary.failure:
            comparisons.append(_of_ranks(run))
        if script.is_dry and len(run.trainers) == ranks.count == 1 and could_decide(summary):
            summary.effect = measure_effect(summary, script, plan, folder / "corrected")
        if (step := summary.not_finite_at) is not None:
            _add_way_to_the_operator(summary, step, script)
        outcome = conclude(summary, script.name, plan, this_command(), comparisons)
        if trusted and request.golden_dir and request.updates_golden:
            return replace(outcome, golden=_store(request, trusted, outcome, comparisons[:1]))
    return outcome


def _trusted(
    request: Request, plan: Plan, stored: golden.Stored | None, ranks: Ranks, folder: Path
) -> Trusted | None:
    script = request.script
    if stored:
        return stored.unpack(folder, plan.steps or 0)
    if request.against:
        trusted, _ = Runner.alone(request.against, plan, folder, ranks).record()
    elif request.updates_golden:
        trusted, _ = Runner(script, plan, folder, ranks, script.title).record()
    else:
        return None
    if request.golden_dir:
        golden.require_room(trusted, request.golden_dir)
    return trusted


def _of_ranks(run: Run) -> StepComparison:
    if not run.gap:
        return judge_ranks(run.steps(), run.ranks, run.summary.audited)
    found = StepComparison("the other ranks", summary="the ranks were not compared")
    found.tally.missed("backward", run.gap)
    return found


def _store(
    request: Request, trusted: Trusted, outcome: AuditOutcome, against: Sequence[StepComparison]
) -> str:
    """Only a run that has just been repeated, and in which nothing was found wrong."""
    assert request.golden_dir
    is_repeated = against and all(x.is_sharp for x in against[0].coverage.values())
    if outcome.verdict.findings or outcome.error or not is_repeated:
        return "no golden was stored, since the script does not conform to the run to be stored"
    folder = golden.folder_of(request.golden_dir, request.script)
    return golden.store(folder, trusted, request.against or request.script, outcome.summary)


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
    for invariant, text in (x for found in comparisons for x in found.suspicions.items()):
        summary.accepted += [invariant] if invariant in plan.accept else []
        summary.notices.append(describe_suspicion(invariant, text, "", invariant in plan.accept))
    verdict = judge_audit(summary, name, load_divergences(SHIPPED_GOLDENS), plan.accept)
    verdict = reduce(with_comparison, comparisons, verdict)
    if error := shortfall(summary, plan):
        error = verdict.doubt = f"{name} {error}"
    result = of_verdict(verdict, None, command)
    describe_environment(result, summary.frameworks, "as the script chose", {})
    return AuditOutcome(summary, verdict, result, error)
