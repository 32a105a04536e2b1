"""``python -m benchmarks.overhead``."""

import sys
import tempfile
from collections.abc import Iterator
from itertools import chain
from pathlib import Path

import click

from benchmarks.overhead.bare import TARGETS
from benchmarks.overhead.comparisons import Comparisons, Row
from benchmarks.overhead.growth import growth
from conformance._io.targets import find_target
from conformance._runtime.settings import make_settings

PARTS = ("start-up", "run", "steps", "graph", "suite", "first", "ports", "oneflow", "growth")


@click.command()
@click.option(
    "--target",
    "names",
    multiple=True,
    type=click.Choice(TARGETS),
    default=("torch_dynamic", "paddle_static"),
    show_default=True,
)
@click.option("--only", multiple=True, type=click.Choice(PARTS), default=PARTS)
@click.option("--rounds", type=click.IntRange(min=1), default=3, help="of the shorter parts")
@click.option("--threads", type=int)
@click.option("--python", multiple=True, metavar="FRAMEWORK=PATH")
def main(
    names: tuple[str, ...],
    only: tuple[str, ...],
    rounds: int,
    threads: int | None,
    python: tuple[str, ...],
) -> None:
    """Print the suite's costs beside a bare script's. Exit 1 if one is over its limit."""
    click.echo("| what | the suite | bare | ratio | limit |\n|---|---|---|---|---|")
    missed = False
    with tempfile.TemporaryDirectory() as scratch:
        settings, torch = make_settings(python, threads=threads), find_target("torch_dynamic")
        comparisons = Comparisons(settings, Path(scratch), rounds)
        rows = _rows(comparisons, names, only)
        if "growth" in only:
            own = comparisons.flags, settings.interpreter(torch.adapter), Path(scratch)
            rows = chain(rows, growth(*own))
        for row in rows:
            missed |= row.figure > row.limit
            click.echo(_line(row))
    sys.exit(missed)


def _rows(comparisons: Comparisons, names: tuple[str, ...], only: tuple[str, ...]) -> Iterator[Row]:
    if "start-up" in only:
        yield from comparisons.start_up()
    for name in names if "run" in only else ():
        yield from comparisons.run(find_target(name))
    if "steps" in only:
        yield from comparisons.steps()
    for name in names if "graph" in only else ():
        yield from comparisons.graph(find_target(name))
    for name in names if "suite" in only else ():
        yield from comparisons.suite(find_target(name))
    if "first" in only:
        yield from comparisons.first_verdict()
    if "ports" in only:
        yield from comparisons.ports()
    if "oneflow" in only:
        yield from comparisons.largest_worker()


def _line(row: Row) -> str:
    def amount(x: float) -> str:
        return f"{x:,.0f} {row.unit}" if x >= 100 else f"{x:.3g} {row.unit}"

    cells = [amount(row.bare), f"{row.figure:.2f}", f"{row.limit:g}"] if row.bare else []
    cells = [row.what, amount(row.ours), *(cells or ["", "", amount(row.limit)])]
    return f"| {' | '.join(cells)}{', MISSED' * (row.figure > row.limit)} |"


main()
