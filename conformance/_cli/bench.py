"""``conformance bench``."""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from conformance._bench.workloads import GROUPS, STEPS, SUBGRAPHS
from conformance._cli.options import (
    dtype_option,
    json_option,
    load_golden_part,
    open_checker,
    shared,
    with_outputs,
    with_pool,
    with_recipe_flags,
    with_trace,
)
from conformance._cli.output import print_json

if TYPE_CHECKING:
    from conformance._io.results.result import Result
    from conformance._report.files import Outputs
    from conformance._training.pool import Pool

_MOST_SUBGRAPH_BATCH = 256


@click.command()
@click.argument("source", metavar="[RECIPE]", default="standard")
@click.option(
    "--target",
    "names",
    multiple=True,
    help="repeatable; ratios are to the first (default: two of each installed framework)",
)
@click.option(
    "--only",
    multiple=True,
    type=click.Choice([*GROUPS, *STEPS, *SUBGRAPHS]),
    metavar="WORKLOAD",
    help=f"repeatable: {', '.join([*GROUPS, *STEPS, *SUBGRAPHS])}",
)
@click.option(
    "--warm-up",
    "--warmup",
    type=click.IntRange(min=0),
    metavar="N",
    help="untimed calls (default: 3 steps, 100 of a subgraph)",
)
@click.option(
    "--repeats",
    type=click.IntRange(min=1),
    metavar="N",
    help="timed calls (default: 20 steps, 100 of a subgraph)",
)
@click.option(
    "--seconds",
    default=10.0,
    metavar="S",
    help="the budget of each target for each workload (default: 10)",
)
@click.option(
    "--baseline",
    type=click.Path(dir_okay=False, path_type=Path),
    metavar="FILE",
    help="show what has changed since this earlier --json or --html",
)
@click.option(
    "--deterministic",
    is_flag=True,
    help="on a device, time the repeatable kernels of the suite, not the framework's own choice",
)
@dtype_option("float32")
@shared("--channels-last")
@with_recipe_flags
@with_trace("trace one call for every N that were timed (default: up to 3 in all)")
@with_outputs
@shared("--golden-dir")
@with_pool
@json_option
def bench(
    pool: Pool,
    source: str,
    flags: dict[str, Any],
    names: tuple[str, ...],
    only: tuple[str, ...],
    baseline: Path | None,
    deterministic: bool,
    dtype: str | None,
    outputs: Outputs,
    golden_dir: str | None,
    as_json: bool,
    **given: Any,
) -> int:
    """Check, time and profile train and eval steps, and five subgraphs.

    RECIPE is a built-in name or a TOML file, by default `standard`. What is wrong is not timed.
    """
    from conformance._bench.baseline import FORMAT, Baseline
    from conformance._bench.plan import BenchPlan
    from conformance._bench.session import run_bench, usual_targets
    from conformance._io.results.result import overall_coverage, overall_status, overall_word
    from conformance._io.targets import find_target
    from conformance._report.build import this_command
    from conformance._report.coverage import describe_results, describe_verdict
    from conformance._report.speed import describe_speed, describe_untimed

    workloads = [name for x in only or GROUPS for name in GROUPS.get(x, (x,))]
    if not given["seconds"] > 0:
        raise click.UsageError("--seconds must be above zero.")
    if set(workloads) & set(SUBGRAPHS) and flags.get("batch_size", 0) > _MOST_SUBGRAPH_BATCH:
        raise click.UsageError(
            f"subgraphs take a batch of at most {_MOST_SUBGRAPH_BATCH}. Add --only steps."
        )
    earlier = Baseline(baseline) if baseline else None
    pool.settings = replace(pool.settings, repeatable=deterministic)
    plan = BenchPlan(
        targets=[find_target(x) for x in dict.fromkeys(names)] or usual_targets(pool.settings),
        recipe=load_golden_part(source, flags),
        checker=open_checker(pool, golden_dir, flags),
        dtype=dtype or "float32",
        command=this_command(),
        **given,
    )
    results = run_bench(plan, workloads, flags.get("batch_size"))
    timings = [x.timing for x in results if x.timing]
    for note in earlier.compare(timings) if earlier and timings else ():
        click.echo(f"note: {note}", err=True)
    if as_json:
        untimed = [_untimed(x) for x in results if not x.timing]
        verdict = {"verdict": overall_word(results), "coverage": overall_coverage(results)}
        print_json({"format": FORMAT, **verdict, "timings": timings, "not_timed": untimed})
    else:
        click.echo("\n\n".join(filter(None, (describe_speed(results), describe_untimed(results)))))
        click.echo(f"\n{describe_verdict(overall_word(results), describe_results(results))}")
    outputs.write(results, this_command())
    return overall_status(results)


def _untimed(result: Result) -> dict[str, Any]:
    workload, _, variant = result.recipe.partition(", ")
    place = {"target": result.target, "variant": variant, "workload": workload}
    reason = result.message or result.text
    return place | {"status": result.status, "reason": reason, "findings": result.findings}
