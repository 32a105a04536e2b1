"""The results of a comparison."""

from collections.abc import Iterator

import numpy as np

from conformance._compare.figures import Extreme, Figures
from conformance._compare.outcome import Comparison, SeriesPair
from conformance._core.text import one_line
from conformance._io.results.result import Chart, Result
from conformance._report import charts
from conformance._report.build import describe_environment, of_verdict


def of_comparison(comparison: Comparison, figures: Figures, command: str) -> list[Result]:

    a, b = comparison.histories
    names = [x.target if x else y.name for x, y in zip(comparison.infos, (a, b), strict=True)]
    gaps = {"A from B": comparison.parameter_difference} if comparison.parameter_difference else {}
    result = Result(
        " against ".join(names),
        comparison.tolerance.recipe,
        "compare",
        comparison.tolerance.dtype,
        status="differs" if comparison.findings else "ok",
        text=_headline(comparison),
        findings=comparison.findings,
        figures=_figure_texts(comparison, figures),
        charts=[
            *_loss_charts(comparison.losses, names),
            *charts.history_charts({"A": a, "B": b}, gaps),
        ],
        notices=comparison.notes,
        command=command,
        coverage=comparison.coverage,
    )
    results = [result]
    for info in filter(None, comparison.infos):
        own = [x for x in comparison.verdicts if (x.target, x.dtype) == (info.target, info.dtype)]
        found = [of_verdict(verdict, info, info.command) for verdict in own]
        if not found:
            found = [
                Result(info.target, info.recipe, "run", info.dtype, "skipped", "not judged alone")
            ]
            describe_environment(found[0], info.versions, info.device, info.platform)
            found[0].command = info.command
        results += [x for x in found if x not in results]
    return results


def _loss_charts(track: SeriesPair, names: list[str]) -> Iterator[Chart]:
    steps, a, b = track.a.steps, track.a.values, track.b.values
    mark = charts.first_marked(steps, track.outside)
    yield Chart(
        title="Loss",
        lines=[
            charts.line(f"A: {names[0]}", steps, a),
            charts.line(f"B: {names[1]}", steps, b, "dashed"),
        ],
        mark=mark,
    )
    with np.errstate(all="ignore"):
        size = np.maximum(np.abs(a), np.abs(b))
        size[size == 0] = 1
        yield charts.error_chart(steps, track.difference / size, track.bound / size)


def _headline(comparison: Comparison) -> str:
    if not comparison.findings:
        return f"the losses agree within {comparison.tolerance}"
    first = comparison.findings[0]
    text = f"the {first.where} is out of bounds at step {first.step}, by {comparison.tolerance}"
    return text + "; both runs pass replay, which points to rounding" * comparison.looks_like_drift


def _figure_texts(comparison: Comparison, figures: Figures) -> dict[str, str]:
    def at(extreme: Extreme | None) -> str:
        return f"{extreme.value:.3g} at step {extreme.step}" if extreme else ""

    def number(value: float | None, form: str) -> str:
        return "not available" if value is None else form.format(value)

    few = any("top-1" in name and len(x.a) < 3 for name, x in comparison.tracks.items())
    steps, first = comparison.losses.a.steps, figures.first_step_out_of_bounds
    gaps = at(figures.smallest_parameter_difference), at(figures.largest_parameter_difference)
    sides = zip("AB", comparison.histories, strict=True)
    return {
        **{side: f"{one_line(x.name)} ({one_line(x.source)})" for side, x in sides},
        "steps": f"{figures.steps:,}, from {steps[0]} to {steps[-1]}",
        "tolerance": str(comparison.tolerance),
        "first step out of bounds": "none" if first is None else str(first),
        "largest loss difference": at(figures.largest_loss_difference),
        "smallest loss difference": at(figures.smallest_loss_difference),
        "loss correlation": number(figures.loss_correlation, "{:.6f}"),
        "accuracy correlation": number(figures.accuracy_correlation, "{:.6f}")
        + ": it takes three evals" * few,
        "parameter difference": " to ".join(dict.fromkeys(gaps)) or "not available",
        "train time, B / A": number(figures.train_time_ratio, "{:.2f}"),
        "eval time, B / A": number(figures.eval_time_ratio, "{:.2f}"),
    }
