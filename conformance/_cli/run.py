"""``conformance run``."""

from __future__ import annotations

from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from conformance._cli.options import (
    dtype_option,
    json_option,
    open_checker,
    shared,
    with_pool,
    with_recipe_flags,
    with_trace,
)
from conformance._cli.output import exit_status, print_json
from conformance._core.axes import FULL
from conformance._core.errors import CONFORMS

if TYPE_CHECKING:
    from conformance._training.pool import Pool
    from conformance._training.run.session import RunOutcome

_interval = partial(click.option, type=click.IntRange(min=1), metavar="N")


@click.command()
@click.argument("source", metavar="RECIPE")
@click.option("--target", "names", multiple=True, required=True, help="a target (repeatable)")
@click.option("--out", required=True, type=click.Path(file_okay=False, path_type=Path))
@dtype_option("float32, and float64 for the reference")
@shared("--channels-last")
@with_recipe_flags
@_interval("--print-every", help="steps between lines (default: 10 on a data set, else 1)")
@_interval("--replay-every", help="judge every Nth step, and each eval, by replay")
@_interval("--checkpoint-every", help="steps (default on a data set: each epoch and 10 minutes)")
@click.option("--resume", is_flag=True, help="go on from the checkpoints in OUT, if there are any")
@click.option(
    "--resume-from",
    metavar="CHECKPOINT",
    type=click.Path(path_type=Path),
    help="go on from any target's checkpoint, or the folder that holds it",
)
@click.option("--overwrite", is_flag=True, help="start again over checkpoints or changed files")
@click.option("--eval-only", is_flag=True, help="evaluate the weights, and do not train")
@with_trace("trace every Nth step (default: about ten steps in all)")
@shared("--golden-dir", "--dump-graph")
@with_pool
@shared("--allow-inconclusive")
@json_option
def run(
    pool: Pool,
    source: str,
    flags: dict[str, Any],
    names: tuple[str, ...],
    dtype: str | None,
    golden_dir: str | None,
    allow_inconclusive: bool,
    as_json: bool,
    **given: Any,
) -> int:
    """Train and evaluate the targets in step, and save each one's run in OUT/<target>.

    RECIPE is a built-in name or a TOML file. If it has a golden, each run is held to it.
    Without one, and without --replay-every, only its first loss is judged.
    """
    from conformance._core.coverage import worst
    from conformance._core.verdict import coverage_of, worst_word
    from conformance._io.recipes import load_recipe
    from conformance._io.targets import REFERENCE, find_target
    from conformance._report.build import of_verdict, this_command
    from conformance._report.coverage import describe_coverage, describe_verdict
    from conformance._report.text import describe_run
    from conformance._training.checks import first_loss
    from conformance._training.run.launched import take_launched_rank
    from conformance._training.run.lines import saved_lines
    from conformance._training.run.plan import RunOptions
    from conformance._training.run.session import Session

    choices = RunOptions(command=this_command(), **given)
    if choices.resume and choices.overwrite:
        raise click.UsageError("--resume and --overwrite exclude each other.")
    if choices.eval_only and (choices.resume or choices.resume_from):
        raise click.UsageError("--eval-only does not resume. Pass the checkpoint as --weights.")
    recipe = load_recipe(source, flags)
    dtypes = dict.fromkeys(map(find_target, names), dtype or "float32")
    if REFERENCE in dtypes and dtype not in FULL:
        dtypes[REFERENCE] = "float64"
    if rank := take_launched_rank(pool, recipe, dtypes):
        click.echo(f"rank {rank} has ended with rank 0, which has the verdict", err=True)
        if as_json:
            verdict = {"verdict": "inconclusive", "coverage": worst([])}
            print_json({"recipe": recipe.name, "rank": rank, **verdict, "runs": []})
        return CONFORMS
    checker = open_checker(pool, golden_dir, flags)
    judged = bool(golden_dir) or checker.store.has_golden(recipe)
    say = partial(click.echo, err=as_json)
    session = Session(checker, say, lambda text: click.echo(f"error: {text}", err=True))
    outcomes = session.run(recipe, dtypes, choices, judged)
    word = worst_word(x.word for x in outcomes.values())
    coverage = worst(coverage_of(x.verdicts) for x in outcomes.values())
    if as_json:
        runs = [_document(*x, allow_inconclusive) for x in outcomes.items()]
        print_json({"recipe": recipe.name, "verdict": word, "coverage": coverage, "runs": runs})
    else:
        for x in outcomes.values():
            results = [of_verdict(own, x.info) for own in x.verdicts]
            remarks = ["a loss is NaN or infinite"] * (not x.finite) + x.remarks
            if text := describe_run(results, saved_lines(x.label, x.folder, x.info), remarks):
                click.echo(text)
        # Each run has said above what was covered. Where that is little, it is said again.
        checks = ({x.check for x in outcome.verdicts} for outcome in outcomes.values())
        little = any(found <= {first_loss.CHECK} for found in checks)
        click.echo(describe_verdict(word, describe_coverage(coverage, "") if little else []))
    return exit_status(x.status(allow_inconclusive) for x in outcomes.values())


def _document(target: str, outcome: RunOutcome, allow_inconclusive: bool) -> dict[str, Any]:
    from conformance._core.verdict import THE_GOLDEN, coverage_of

    document: dict[str, Any] = {"target": target, "status": outcome.status(allow_inconclusive)}
    document["coverage"] = coverage_of(outcome.verdicts)
    if info := outcome.info:
        keys = ("first_step", "losses", "evaluations", "usage", "parameter_differences")
        document |= {"folder": str(outcome.folder)} | {key: getattr(info, key) for key in keys}
    for verdict in outcome.verdicts:
        if verdict.against == THE_GOLDEN:
            document["verdict"] = verdict
    document |= {"verdicts": outcome.verdicts, "remarks": outcome.remarks}
    return document | ({"error": outcome.error} if outcome.error else {})
