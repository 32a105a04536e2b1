"""``conformance compare``."""

from __future__ import annotations

import math
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from conformance._cli.options import json_option, open_checker, shared, with_outputs
from conformance._cli.output import print_json
from conformance._core.axes import PRECISION_NAMES
from conformance._io.flags import DEFAULT_TIMEOUT

if TYPE_CHECKING:
    from conformance._report.files import Outputs


def _tolerance(_: click.Context, __: click.Parameter, value: float | None) -> float | None:
    if value is not None and not 0 <= value < math.inf:
        raise click.BadParameter("it must be finite, and at least 0.")
    return value


def _for_each_side(
    _: click.Context, __: click.Parameter, given: tuple[str, ...]
) -> tuple[str, str]:
    if len(given) > 2:
        raise click.BadParameter("it is given once for both sides, or once for each.")
    return (given[0], given[-1]) if given else ("", "")


def _shift(_: click.Context, __: click.Parameter, value: int) -> int:
    if abs(value) >= 2**53:
        raise click.BadParameter("it is too large. Steps stay below 2**53.")
    return value


@click.command()
@click.argument("sources", nargs=2, metavar="A B")
@click.option("--recipe", metavar="RECIPE", help="judge by its golden's envelope")
@click.option("--dtype", type=click.Choice(PRECISION_NAMES), help="of the logs (default: float32)")
@click.option("--rtol", type=float, callback=_tolerance, help="without a recipe (default: 1e-5)")
@click.option("--atol", type=float, callback=_tolerance, help="without a recipe (default: 0)")
@click.option(
    "--loss",
    "losses",
    multiple=True,
    callback=_for_each_side,
    metavar="NAME",
    help="the loss's name; twice for A and B",
)
@click.option(
    "--pattern",
    "patterns",
    multiple=True,
    callback=_for_each_side,
    metavar="REGEX",
    help="read a log by its groups (?P<loss>...) and (?P<step>...); twice for A and B",
)
@click.option("--common-steps", is_flag=True, help="compare only the steps that both sides have")
@click.option("--by-order", is_flag=True, help="ignore the logs' step numbers")
@click.option("--shift-a", default=0, callback=_shift, metavar="N", help="add this to A's steps")
@click.option("--shift-b", default=0, callback=_shift, metavar="N", help="add this to B's steps")
@click.option(
    "--out",
    type=click.Path(file_okay=False, path_type=Path),
    help="a folder for check_report.txt and the series as CSV",
)
@with_outputs
@shared("--golden-dir", "--allow-inconclusive")
@json_option
def compare(
    shift_a: int,
    shift_b: int,
    out: Path | None,
    outputs: Outputs,
    golden_dir: str | None,
    allow_inconclusive: bool,
    as_json: bool,
    **given: Any,
) -> int:
    """Say whether two runs or loss logs agree.

    Each side is a run's folder, a recipe (for its golden), or a log: numbers, CSV, JSON, .npy,
    TensorBoard events, VisualDL records or console output.
    """
    from conformance._compare import command as _comparison
    from conformance._compare import export as reports
    from conformance._compare.figures import measure
    from conformance._compare.results import of_comparison
    from conformance._core.verdict import exit_status_of
    from conformance._report.build import this_command
    from conformance._report.text import describe_comparison
    from conformance._runtime.progress import Progress
    from conformance._runtime.settings import Settings
    from conformance._training.pool import Pool

    question = _comparison.CompareRequest(shifts=(shift_a, shift_b), **given)
    # Only the reference ever runs here, for a variant that a golden lacks.
    with Pool(Settings({}, "cpu", 1, DEFAULT_TIMEOUT), Progress(None)) as pool:
        comparison = _comparison.compare(open_checker(pool, golden_dir, {}), question)
    figures = measure(comparison)
    results = of_comparison(comparison, figures, this_command())
    text = describe_comparison(results)
    if out:
        reports.write_folder(comparison, text + "\n", out)
    outputs.write(results, this_command())
    if as_json:
        print_json(reports.comparison_document(comparison, figures))
    else:
        click.echo(text)
    return exit_status_of(comparison.word, allow_inconclusive)
