"""``conformance diagnose``."""

from __future__ import annotations

from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import click

from conformance._cli.options import (
    dtype_option,
    json_option,
    load_golden_part,
    open_checker,
    reproducer_option,
    shared,
    with_outputs,
    with_pool,
    with_recipe_flags,
)
from conformance._cli.output import print_json
from conformance._core.errors import CannotJudge

if TYPE_CHECKING:
    from conformance._core.verdict import Verdict
    from conformance._io.recipes import Recipe
    from conformance._io.runs.run import RunInfo
    from conformance._io.targets import KnownTarget
    from conformance._report.files import Outputs
    from conformance._training.checker import Checker
    from conformance._training.pool import Pool


@click.command()
@click.argument("source", metavar="RECIPE")
@click.option("--target", "name", required=True, help="the target to examine")
@dtype_option("float32, then float64 if that finds nothing")
@shared("--channels-last")
@reproducer_option
@click.option("--model", metavar="FACTORY", help="examine your model: MODULE:FUNCTION")
@click.option("--against", metavar="TARGET", help="the target of the trusted model")
@click.option("--against-model", metavar="FACTORY", help="the trusted model")
@click.option("--against-python", metavar="PATH", help="the trusted model's own interpreter")
@click.option("--inputs", metavar="SOURCE", help="both models' batches: a file or a factory")
@click.option("--loss", metavar="FUNCTION", help="your loss, of the output and the batch")
@click.option("--against-loss", metavar="FUNCTION", help="the trusted loss")
@click.option("--optimizer", metavar="FUNCTION", help="makes your optimizer, from the model")
@click.option("--against-optimizer", metavar="FUNCTION", help="makes the trusted optimizer")
@click.option("--convert", metavar="PATH", help="if it conforms, save the trusted weights for it")
@click.option(
    "--map",
    "pairs",
    multiple=True,
    metavar="YOURS=TRUSTED",
    help="pair two modules, and all in them (repeatable)",
)
@click.option("--update-golden", is_flag=True, help="store the trusted model's golden")
@with_recipe_flags
@with_outputs
@shared("--golden-dir", "--dump-graph")
@with_pool
@shared("--allow-inconclusive")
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
    allow_inconclusive: bool,
    as_json: bool,
    **of_models: Any,
) -> int:
    """Find the first wrong step, phase and layer, and the cause.

    RECIPE is a built-in name or a TOML file. It needs no golden. With --model, your own model
    takes the recipe's place, and is held to a trusted one.
    """
    from conformance._core.verdict import coverage_of, exit_status_of, word_of
    from conformance._io.targets import find_target
    from conformance._report.build import of_verdict, this_command
    from conformance._report.text import describe_diagnosis

    target, recipe = find_target(name), load_golden_part(source, flags)
    given = {key: x for key, x in of_models.items() if x}
    if given and reproducer:
        raise click.UsageError("--reproducer is for built-in models, and does not go with --model.")
    if given:
        found = _of_model(pool, recipe, name, dtype=dtype, golden_dir=golden_dir, **given)
    else:
        checker = open_checker(pool, golden_dir, flags)
        found = _of_recipe(checker, recipe, target, dtype, reproducer)
    findings, word = found.verdicts[-1].findings, word_of(found.verdicts)
    results = [of_verdict(x, found.info, this_command()) for x in found.verdicts]
    outputs.write(results, this_command())
    if as_json:
        document = {"target": target.name, "recipe": recipe.name, "conforms": word == "conforms"}
        document |= {"verdict": word, "coverage": coverage_of(found.verdicts)}
        document |= {"findings": findings, "verdicts": found.verdicts, "skipped": found.skipped}
        print_json(document | {"reproducer": None} | found.more)
    else:
        click.echo(describe_diagnosis(results, found.skipped))
        for label, key in (("script", "reproducer"), ("golden", "golden"), ("saved ", "converted")):
            if found.more.get(key):
                click.echo(f"  {label}  {found.more[key]}")
    return exit_status_of(word, allow_inconclusive)


class _Found(NamedTuple):
    verdicts: list[Verdict]
    skipped: list[str]
    info: RunInfo
    more: dict[str, Any]


def _of_recipe(
    checker: Checker, recipe: Recipe, target: KnownTarget, dtype: str | None, folder: Path | None
) -> _Found:
    from conformance._training import diagnose as _diagnose
    from conformance._training.diagnose import finding_reproducer

    diagnosis, more = _diagnose.diagnose(checker, target, recipe, dtype), {}
    if folder and (findings := diagnosis.verdicts[-1].findings):
        try:
            found = finding_reproducer(target, diagnosis.run.info, findings[0])
            more["reproducer"] = str(found.write(target.adapter, folder))
        except CannotJudge as reason:
            click.echo(f"no reproducer: {reason}", err=True)
    return _Found(diagnosis.verdicts, diagnosis.skipped, diagnosis.run.info, more)


def _of_model(
    pool: Pool,
    recipe: Recipe,
    target: str,
    model: str = "",
    pairs: Iterable[str] = (),
    **given: Any,
) -> _Found:
    from conformance._port.check import check_model
    from conformance._port.request import PortRequest

    for pair in (x for x in pairs if "=" not in x):
        raise CannotJudge(f"--map {pair}: write it as YOURS=TRUSTED.")
    names = dict(pair.split("=", 1) for pair in pairs)
    outcome = check_model(
        PortRequest(target=target, model=model, names=names, **given), recipe, pool
    )
    assert outcome.info is not None
    more: dict[str, Any] = {"pairing": outcome.pairing, "golden": outcome.golden or None}
    more["converted"] = outcome.converted or None
    return _Found(outcome.verdicts, outcome.skipped, outcome.info, more)
