"""``conformance audit``."""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

import click

from conformance._cli.options import json_option, reproducer_option, shared, with_outputs
from conformance._cli.output import print_json
from conformance._core.errors import COULD_NOT_JUDGE, CannotJudge

if TYPE_CHECKING:
    from collections.abc import Sequence

    from conformance._audit.command import AuditOutcome
    from conformance._audit.process import Script
    from conformance._report.files import Outputs

_COUNT = click.IntRange(min=1)


@click.command(context_settings={"allow_interspersed_args": False})
@click.argument("script")
@click.argument("script_arguments", metavar="[ARGS]...", nargs=-1, type=click.UNPROCESSED)
@click.option("-m", "is_module", is_flag=True, help="SCRIPT is a module, as for `python -m`")
@click.option("--steps", type=_COUNT, metavar="N", help="audit the first N, then end (default: 3)")
@click.option("--every", type=_COUNT, metavar="N", help="run to the end, and audit every Nth step")
@click.option(
    "--from", "start", type=click.IntRange(min=0), default=0, metavar="N", help="begin at step N"
)
@click.option(
    "--accept",
    multiple=True,
    metavar="NAME",
    help="report this operator, function, module, invariant or difference without failing",
)
@click.option(
    "--reference",
    multiple=True,
    metavar="NAME=FILE.py:FUNCTION",
    help="what a custom function or operator means, in plain operators",
)
@click.option(
    "--keep",
    type=click.Path(path_type=Path),
    metavar="DIR",
    help="keep there what the script wrote in the dry run",
)
@click.option("--in-place", is_flag=True, help="no dry run: let the script change your files")
@click.option("--python", multiple=True, metavar="PATH", help="the script's interpreter")
@click.option(
    "--against", metavar='"SCRIPT ARGS"', help="a trusted command that should train alike"
)
@click.option(
    "--against-python",
    metavar="PATH",
    help="its interpreter (default: the script's, or its framework's)",
)
@click.option(
    "--golden-dir",
    type=click.Path(file_okay=False, path_type=Path),
    metavar="DIR",
    help="hold the script to its run that is stored there",
)
@click.option("--update-golden", is_flag=True, help="store that run, or the trusted command's")
@click.option(
    "--resume",
    metavar='"SCRIPT ARGS"',
    help="the command that goes on from the script's checkpoint",
)
@reproducer_option
@with_outputs
@shared("--allow-inconclusive")
@json_option
def audit(
    script: str,
    script_arguments: tuple[str, ...],
    is_module: bool,
    steps: int | None,
    every: int | None,
    start: int,
    accept: tuple[str, ...],
    reference: tuple[str, ...],
    keep: Path | None,
    in_place: bool,
    python: tuple[str, ...],
    against: str | None,
    against_python: str | None,
    golden_dir: Path | None,
    update_golden: bool,
    resume: str | None,
    reproducer: Path | None,
    outputs: Outputs,
    allow_inconclusive: bool,
    as_json: bool,
) -> int:
    """Check each call, gradient and update of a training script against float64.

    A run that the audit ends after some steps is a dry run, which cannot change your files.
    Options come before SCRIPT. All that follows it is the script's. Ranks are also compared
    with each other, whether the script starts them, or a launcher starts this command for each.
    """
    from conformance._audit.command import DEFAULT_STEPS, Request, audit_script, parse_references
    from conformance._audit.dry_run import require_empty
    from conformance._audit.process import Script
    from conformance._audit.ranks import Ranks
    from conformance._audit.trusted import parse_command
    from conformance._audit.worker.schedule import Plan

    if against_python and not against:
        raise CannotJudge('--against-python needs --against "SCRIPT ARGS".')
    _check_comparisons(against, golden_dir, update_golden, resume, bool(every or start))
    audited_steps = steps or (None if every else DEFAULT_STEPS)
    plan = Plan(audited_steps, every or 1, start, accept, parse_references(reference))
    is_dry = bool(plan.steps) and not in_place
    if keep and not is_dry:
        raise CannotJudge("--keep is for a dry run. With --every or --in-place, files stay anyway.")
    if resume and (keep or in_place):
        raise CannotJudge("--resume makes several dry runs, so it takes no --keep or --in-place.")
    if keep:
        require_empty(keep)
    command = ["-m", script, *script_arguments] if is_module else [script, *script_arguments]
    audited, trusted, restart = Script(command, python, quiet=as_json, is_dry=is_dry), None, None
    if against:
        trusted = Script(parse_command("--against", against), is_dry=is_dry)
        trusted = replace(trusted, pythons=_pythons(trusted, audited, against_python))
    if resume:
        restart = Script(parse_command("--resume", resume), [audited.interpreter()], role="restart")
        restart.interpreter()
    ranks = Ranks.as_launched()
    if ranks.rank:
        return ranks.follow([x for x in (audited, restart) if x], keep)
    golden_dir = golden_dir and golden_dir.expanduser()
    request = Request(audited, steps, plan, keep, trusted, golden_dir, update_golden, restart)
    outcome = audit_script(request, ranks)
    status = _report(outcome, script, reproducer, outputs, allow_inconclusive, as_json)
    ranks.announce(status)
    return status


def _check_comparisons(
    against: str | None, golden_dir: Path | None, updates: bool, resume: str | None, skips: bool
) -> None:
    given = {"--against": against, "--golden-dir": golden_dir, "--resume": resume}
    flags = [flag for flag, value in given.items() if value]
    if updates and not golden_dir:
        raise CannotJudge("--update-golden needs --golden-dir DIR.")
    if flags[1:] and not (updates and not resume):
        raise CannotJudge(
            f"{' and '.join(flags)} each name a run to compare with. Give one of them. To store "
            "the trusted command's run, give --against, --golden-dir and --update-golden."
        )
    if flags and skips:
        raise CannotJudge(f"{flags[0]} compares each step from the first: use only --steps.")


def _pythons(trusted: Script, script: Script, given: str | None) -> Sequence[str]:
    """The script's own, unless the two import different frameworks."""
    if given:
        return [given]
    mine, theirs = set(script.frameworks()), set(trusted.frameworks())
    if mine and theirs and not mine & theirs:
        return [x for x in script.pythons if x.partition("=")[0] in theirs]
    return [script.interpreter()]


def _report(
    outcome: AuditOutcome,
    script: str,
    reproducer: Path | None,
    outputs: Outputs,
    allow_inconclusive: bool,
    as_json: bool,
) -> int:
    from conformance._core.coverage import best
    from conformance._core.verdict import exit_status_of
    from conformance._report.build import this_command
    from conformance._report.text import describe_audit

    verdict, written = outcome.verdict, None
    if reproducer and verdict.findings:
        try:
            written = str(outcome.write_reproducer(reproducer))
        except CannotJudge as reason:
            click.echo(f"no reproducer: {reason}", err=True)
    outputs.write([outcome.result], this_command())
    if as_json:
        document = {"script": script, "verdict": verdict.word, "conforms": verdict.conforms}
        document |= {"coverage": best([]) | verdict.coverage, "findings": verdict.findings}
        document |= {"notices": verdict.notices, "divergences": verdict.divergences}
        document |= {key: getattr(outcome.summary, key) for key in _IN_JSON}
        document |= {"summary": verdict.summary, "doubt": verdict.doubt, "reproducer": written}
        print_json(document | ({"error": outcome.error} if outcome.error else {}))
    elif verdict.differs or not outcome.error:
        click.echo(describe_audit(outcome.result) + f"\n  script  {written}" * bool(written))
    if outcome.golden:
        click.echo(outcome.golden, err=True)
    if outcome.error:
        click.echo(f"error: {outcome.error}", err=True)
        return COULD_NOT_JUDGE
    return exit_status_of(verdict.word, allow_inconclusive)


_IN_JSON = ("steps", "audited", "frameworks", "evidence", "updates")
