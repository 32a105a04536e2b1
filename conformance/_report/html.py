"""One self-contained page. It has no script, loads nothing, and carries its results for merging."""

from pathlib import Path

import jinja2

from conformance._core.text import one_line
from conformance._io.results.result import Result, distinct, encode, escaped
from conformance._report.coverage import describe_coverage
from conformance._report.overview import overview, severity
from conformance._report.plot import plot
from conformance._report.speed import duration, tables

_FEW = 4
"""So few results all show their charts at once. Of more, only the first does, and failures."""


def render(results: list[Result], command: str) -> str:
    results, command = list(map(escaped, results)), one_line(command)
    templates = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).with_name("templates")),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    ordered = sorted(
        results, key=lambda x: (severity(x), x.check != "compare", not _has_cause(x), x.rank)
    )
    drawn = [result for result in ordered if result.charts]
    anchors = {id(result): f"r{number}" for number, result in enumerate(ordered)}
    environments: dict[tuple[tuple[str, str], ...], list[str]] = {}
    for result in (x for x in ordered if x.environment):
        own = {k: x for k, x in result.environment.items() if k not in ("ran as", "precision")}
        environments.setdefault(tuple(own.items()), []).append(result.target)
    return templates.get_template("report.html").render(
        overview=overview(results),
        results=ordered,
        unfolded={anchors[id(x)] for x in drawn[: _FEW if len(results) <= _FEW else 1]},
        anchor=lambda result: anchors[id(result)],
        plot=plot,
        describe_coverage=describe_coverage,
        speeds=list(tables(results)),
        duration=duration,
        divergences=distinct(x.divergences for x in results),
        environments=[(distinct([names]), own) for own, names in environments.items()],
        command=command,
        data=encode(results).replace("<", "\\u003c"),
    )


def _has_cause(result: Result) -> bool:
    return any(finding.cause for finding in result.findings[:1])
