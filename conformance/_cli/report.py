"""``conformance report``."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING

import click

from conformance._cli.options import json_option, shared, with_outputs
from conformance._cli.output import print_json

if TYPE_CHECKING:
    from conformance._report.files import Outputs


@click.command()
@click.argument(
    "sources", nargs=-1, required=True, metavar="DIR...", type=click.Path(path_type=Path)
)
@with_outputs
@shared("--allow-inconclusive")
@json_option
def report(
    sources: tuple[Path, ...], outputs: Outputs, allow_inconclusive: bool, as_json: bool
) -> int:
    """Merge results into one matrix of targets, versions and checks.

    Each DIR is searched for HTML reports, JUnit XML and runs. It may be one such file.
    """
    import msgspec

    from conformance._io.results.result import overall_coverage, overall_status, overall_word
    from conformance._report.build import this_command
    from conformance._report.collect import collect
    from conformance._report.overview import describe_matrix, overview

    results = collect(list(sources), outputs.paths)
    outputs.write(results, this_command())
    seen = overview(results)
    if as_json:
        rows = [msgspec.structs.asdict(x) | {"verdict": x.word} for x in results]
        brief = [{key: x for key, x in row.items() if key != "charts"} for row in rows]
        verdict = {"verdict": overall_word(results), "coverage": overall_coverage(results)}
        print_json({"conforms": seen.status == "ok", **verdict, "results": brief})
    else:
        click.echo(describe_matrix(seen))
    return overall_status(results, allow_inconclusive=allow_inconclusive)
