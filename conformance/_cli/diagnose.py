"""``conformance diagnose``."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from conformance._cli.options import (
    dump_graph_option,
    golden_dir_option,
    json_option,
    load_golden_part,
    open_checker,
    with_outputs,
    with_pool,
    with_recipe_flags,
)
from conformance._cli.output import print_json
from conformance._errors import CONFORMS, DIFFERS, CannotJudge

if TYPE_CHECKING:
    from conformance._reports.files import Outputs
    from conformance._workers.pool import Pool


@click.command()
@click.argument("source", metavar="RECIPE")
@click.option("--target", "name", required=True, help="the target to examine")
@click.option(
    "--dtype",
    type=click.Choice(["float32", "float64"]),
    help="default: float32, then float64 if that finds nothing",
)
@click.option(
    "--reproducer",
    metavar="DIR",
    type=click.Path(file_okay=False, path_type=Path),
    help="write a standalone script that shows the first finding",
)
@with_recipe_flags
@with_outputs
@golden_dir_option
@dump_graph_option
@with_pool
@json_option
def diagnose(
    pool: Pool,
    source: str,
    flags: dict[str, Any],
    name: str,
    dtype: str | None,
    reproducer: Path | None,
    outputs: Outputs,
    golden_dir: str | None,
    as_json: bool,
) -> int:
    """Find the first wrong step, phase and layer, and the cause.

    RECIPE is a built-in name or a TOML file. It needs no golden.
    """
    from conformance import _diagnose
    from conformance._reports.text import describe_diagnosis
    from conformance._reproducers.replayed import finding_reproducer
    from conformance._results.build import of_verdict, this_command
    from conformance._targets import find_target

    target, recipe = find_target(name), load_golden_part(source, flags)
    checker = open_checker(pool, golden_dir, flags)
    diagnosis = _diagnose.diagnose(checker, target, recipe, dtype)
    findings, script = diagnosis.verdicts[-1].findings, None
    if reproducer and findings:
        try:
            found = finding_reproducer(target, diagnosis.run, findings[0])
            script = str(found.write(target.adapter, reproducer))
        except CannotJudge as reason:
            click.echo(f"no reproducer: {reason}", err=True)
    if outputs.paths:
        results = [of_verdict(x, diagnosis.run.info, this_command()) for x in diagnosis.verdicts]
        outputs.write(results, this_command())
    if as_json:
        print_json(
            {
                "target": target.name,
                "recipe": recipe.name,
                "conforms": not findings,
                "findings": findings,
                "verdicts": diagnosis.verdicts,
                "skipped": diagnosis.skipped,
                "reproducer": script,
            }
        )
    else:
        click.echo(describe_diagnosis(diagnosis.verdicts, diagnosis.skipped))
        if script:
            click.echo(f"  script  {script}")
    return DIFFERS if findings else CONFORMS
