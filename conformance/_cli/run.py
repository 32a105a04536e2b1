"""``conformance run``."""

from __future__ import annotations

import math
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from conformance._cli.options import golden_dir_option, json_option, with_pool
from conformance._cli.output import exit_status, print_json
from conformance._errors import CONFORMS, COULD_NOT_JUDGE, DIFFERS, CannotJudge

if TYPE_CHECKING:
    from conformance._checker import Checker
    from conformance._workers.pool import Pool, Request


@click.command()
@click.argument("source", metavar="RECIPE")
@click.option("--target", "names", multiple=True, required=True, help="a target (repeatable)")
@click.option("--out", required=True, type=click.Path(file_okay=False, path_type=Path))
@click.option(
    "--dtype",
    type=click.Choice(["float32", "float64"]),
    help="default: float32, and float64 for the reference",
)
@golden_dir_option
@with_pool
@json_option
def run(
    pool: Pool,
    source: str,
    names: tuple[str, ...],
    out: Path,
    dtype: str | None,
    golden_dir: str | None,
    as_json: bool,
) -> int:
    """Train and evaluate, and save each target's run in OUT/<target>.

    RECIPE is a built-in name or a TOML file. If it has a golden, each run is held to it.
    """
    from conformance._checker import Checker
    from conformance._goldens.store import Store, golden_root
    from conformance._recipes import load_recipe
    from conformance._targets import REFERENCE, find_target
    from conformance._workers.pool import Request

    recipe = load_recipe(source)
    requests = [
        Request(target, recipe, dtype or ("float64" if target is REFERENCE else "float32"))
        for target in map(find_target, dict.fromkeys(names))
    ]
    checker = Checker(pool, Store(golden_root(golden_dir), pool))
    judged = bool(golden_dir) or checker.store.has_golden(recipe)
    out.mkdir(parents=True, exist_ok=True)
    pool.start(*requests)
    results = []
    for request in requests:
        result: dict[str, Any] = {"target": request.target.name}
        try:
            result["status"], text = _train(checker, request, out, judged, result)
        except CannotJudge as error:
            result |= {"status": COULD_NOT_JUDGE, "error": str(error)}
            click.echo(f"error: {request}: {error}", err=True)
        else:
            if not as_json:
                click.echo(text)
        results.append(result)
    if as_json:
        print_json({"recipe": recipe.name, "runs": results})
    return exit_status(result["status"] for result in results)


def _train(
    checker: Checker, request: Request, out: Path, judged: bool, result: dict[str, Any]
) -> tuple[int, str]:
    from conformance._reports.text import describe_failure, describe_passes, describe_run
    from conformance._runs.run import save_run

    run, folder = checker.pool.run(request), out / request.target.name
    save_run(run, folder)
    info = run.info
    result |= {"folder": str(folder), "losses": info.losses, "evaluations": info.evaluations}
    text = f"{request}: saved in {folder}\n{describe_run(info)}\n"
    if judged:
        verdict = result["verdict"] = checker.golden(request.target, request.recipe, request.dtype)
        if not verdict.conforms:
            return DIFFERS, text + describe_failure(verdict)
        return CONFORMS, text + describe_passes([verdict])
    if not all(map(math.isfinite, [*info.losses, *(x.loss for x in info.evaluations)])):
        return DIFFERS, text + "  a loss is NaN or infinite"
    return CONFORMS, text + "  not judged: the recipe has no golden"
