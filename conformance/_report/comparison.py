"""A comparison as text, as JSON and as CSV series."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from conformance._core.arrays import Array
from conformance._core.text import one_line
from conformance._io.files import write_atomically
from conformance._judge.compare.figures import Extreme, Figures
from conformance._judge.compare.outcome import Comparison
from conformance._report.coverage import describe_coverage
from conformance._report.text import describe_failure, describe_passes

_ROWS_AT_ONCE = 50_000


def headline(comparison: Comparison) -> str:
    if not comparison.findings:
        return f"the losses agree within {comparison.tolerance}"
    first = comparison.findings[0]
    text = f"the {first.where} is out of bounds at step {first.step}, by {comparison.tolerance}"
    return text + "; both runs pass replay, which points to rounding" * comparison.looks_like_drift


def figure_texts(comparison: Comparison, figures: Figures) -> dict[str, str]:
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


def describe_comparison(comparison: Comparison, figures: Figures) -> str:
    lines = [f"{comparison.word}: {headline(comparison)}"]
    wrong = [x for x in comparison.verdicts if x.word == comparison.word and not x.conforms]
    if wrong and not comparison.findings:
        how = "fails" if wrong[0].differs else "is left in doubt by"
        lines[0] += f", but {wrong[0].target} {how} its {wrong[0].check} check"
    for x in comparison.findings:
        gap = x.cause or f"{x.error:.1e} apart, allowed {x.allowed:.1e}"
        lines.append(f"  {x.where} at step {x.step}: {gap} ({x.context})")
    lines += [f"  {name:<25} {text}" for name, text in figure_texts(comparison, figures).items()]
    lines += [f"  note: {one_line(note)}" for note in comparison.notes]
    if comparison.word != "differs":
        covered = describe_coverage(comparison.coverage, comparison.tolerance.dtype)
        lines += [f"  {line}" for line in covered]
    for target in dict.fromkeys(x.target for x in comparison.verdicts):
        own = [x for x in comparison.verdicts if x.target == target]
        if passed := [x for x in own if not x.differs]:
            lines.append(f"{target}, on its tensors:\n{describe_passes(passed)}")
        lines += [describe_failure(x) for x in own if x.differs]
    return "\n".join(lines)


def comparison_document(comparison: Comparison, figures: Figures) -> dict[str, Any]:
    sides = zip("ab", comparison.histories, strict=True)
    return {
        "conforms": comparison.conforms,
        "verdict": comparison.word,
        "coverage": comparison.coverage,
        **{side: {"name": x.name, "read_as": x.source} for side, x in sides},
        "tolerance": comparison.tolerance,
        **msgspec.structs.asdict(figures),
        "findings": comparison.findings,
        "notes": comparison.notes,
        "verdicts": comparison.verdicts,
    }


def write_series(comparison: Comparison, folder: Path) -> None:
    """The files hold numbers under fixed headings, and so none of a log's own text."""
    losses = comparison.losses
    tables: dict[str, dict[str, Array]] = {
        "loss": {"step": losses.a.steps, "a": losses.a.values, "b": losses.b.values}
    }
    tables["loss"] |= {"difference": losses.difference, "allowed": losses.bound}
    for name, track in comparison.tracks.items():
        tables[name] = {"step": track.a.steps, "a": track.a.values, "b": track.b.values}
    for name in ("step seconds", "eval seconds"):
        a, b = (history.figures.get(name) for history in comparison.histories)
        if a and b:
            steps, mine, theirs = np.intersect1d(a.steps, b.steps, return_indices=True)
            tables[name] = {"step": steps, "a": a.values[mine], "b": b.values[theirs]}
    if gaps := comparison.parameter_difference:
        tables["parameter difference"] = {"step": gaps.steps, "mean": gaps.values}
    for name, columns in tables.items():
        write_atomically(folder / series_file(name), _csv(columns))


def series_file(name: str) -> str:
    return f"{name.replace(' ', '_').replace('-', '')}.csv"


def _csv(columns: dict[str, Array]) -> bytes:
    parts = [",".join(columns).encode() + b"\n"]
    for start in range(0, len(columns["step"]), _ROWS_AT_ONCE):
        # msgspec prints a float in its shortest form, several times faster than repr.
        own = [x[start : start + _ROWS_AT_ONCE] for x in columns.values()]
        cells = [x.tolist() if np.isfinite(x).all() else list(map(str, x.tolist())) for x in own]
        text = msgspec.json.encode(list(zip(*cells, strict=True)))
        parts.append(text[2:-2].replace(b"],[", b"\n").replace(b'"', b"") + b"\n")
    return b"".join(parts)
