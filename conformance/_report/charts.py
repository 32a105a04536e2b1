"""What to draw of a verdict, a run or a comparison. Long series are thinned, keeping extremes."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from conformance._core.contract import owner
from conformance._core.coverage import PHASES
from conformance._core.verdict import Finding, Verdict
from conformance._io.logs.history import History
from conformance._io.logs.steps import Series
from conformance._io.results.result import Chart, Line
from conformance._spec.models.model import Model

_BUCKETS = 400
_LOSS_ERROR = "Relative loss error, and what is allowed"


def line(name: str, x: Any, y: Any, style: Any = "solid") -> Line:
    x, y = np.asarray(x, float), np.asarray(y, float)
    if len(x) > 2 * _BUCKETS:
        ranked, edges = np.where(np.isnan(y), np.inf, y), np.linspace(0, len(x), _BUCKETS + 1)
        kept = {0, len(x) - 1}
        for start, end in zip(edges[:-1].astype(int), edges[1:].astype(int), strict=True):
            kept |= {
                start + int(ranked[start:end].argmin()),
                start + int(ranked[start:end].argmax()),
            }
        x, y = x[sorted(kept)], y[sorted(kept)]
    return Line(name, x.tolist(), [float(f"{value:.6g}") for value in y], style)


def verdict_charts(verdict: Verdict, model: Model | None) -> Iterator[Chart]:
    if verdict.layers:
        yield _layer_chart(verdict.layers, verdict.findings, model)
    if curves := verdict.curves:
        steps, found = np.arange(len(curves.found)), np.array(curves.found)
        lines = [line(verdict.target, steps, found)]
        if curves.expected:
            lines.append(line(curves.against, steps, curves.expected, "dashed"))
        yield Chart(title="Loss", lines=lines)
        if curves.allowed:
            with np.errstate(all="ignore"):
                error = np.abs(found / np.array(curves.expected) - 1)
            yield error_chart(steps, error, np.array(curves.allowed))


def history_charts(
    histories: Mapping[str, History], differences: Mapping[str, Series]
) -> Iterator[Chart]:
    """All but the training loss, of one side or two."""

    def lines(*figures: str) -> list[Line]:
        found = []
        for index, (name, history) in enumerate(histories.items()):
            for figure in (x for x in figures if history.figures.get(x)):
                series = history.figures[figure]
                percent = "top" in figure and np.nanmax(series.values, initial=0) <= 1
                label = f"{name}: {figure.removesuffix(' seconds')}" if len(figures) > 1 else name
                style = "dashed" if index else "solid"
                found.append(
                    line(label, series.steps, series.values * (100 if percent else 1), style)
                )
        return found

    accuracies = lines("top-1", "top-5") or lines("training top-1", "training top-5")
    gaps = [line(name, x.steps, x.values) for name, x in differences.items()]
    for title, own, log in (
        ("Validation loss", lines("validation loss"), False),
        ("Accuracy, %", accuracies, False),
        ("Mean parameter difference", gaps, True),
        ("Seconds", lines("step seconds", "eval seconds"), True),
    ):
        if own:
            yield Chart(title=title, lines=own, log=log)


def error_chart(steps: Any, error: Any, allowed: Any) -> Chart:
    bounded = np.isfinite(allowed)
    lines = [
        line("error", steps, error),
        line("allowed", steps[bounded], allowed[bounded], "bound"),
    ]
    return Chart(
        title=_LOSS_ERROR, lines=lines, log=True, mark=first_marked(steps, ~(error <= allowed))
    )


def first_marked(steps: Any, outside: Any) -> tuple[float, str] | None:
    step = int(steps[outside.argmax()])
    return (step, f"step {step:,}") if outside.any() else None


def _column(where: str, model: Model | None) -> str:
    """In a user's model, the code between two layers is drawn with the later one."""
    layer_of = model.layer_of if model else owner
    return layer_of(where.rpartition(" and ")[2].removeprefix("before "))


def _layer_chart(
    layers: Mapping[str, Mapping[str, float]], findings: list[Finding], model: Model | None
) -> Chart:
    shares = {phase: dict(layers.get(phase, {})) for phase in PHASES}
    for finding in findings:
        own, name = shares[finding.phase], _column(finding.where, model)
        share = finding.error / finding.allowed if finding.allowed else np.inf
        own[name] = max(own.get(name, 0), share)
    # A user's model has layers of its own, in the order in which they come.
    known = model.places if model else ()
    places = list(dict.fromkeys([*known, *(name for own in shares.values() for name in own)]))
    position = {name: index for index, name in enumerate(places)}
    lines = [
        line(phase, [position[name] for name in own], list(own.values()), "dots")
        for phase, own in shares.items()
        if own
    ]
    lines.append(line("allowed", [0, len(places) - 1], [1, 1], "bound"))
    marks = ((position[_column(x.where, model)], f"{x.where}, {x.phase}") for x in findings)
    return Chart(
        title="Error layer by layer, as a multiple of what is allowed",
        x_label="layer",
        lines=lines,
        log=True,
        places=places,
        mark=next(marks, None),
    )
