"""A comparison as JSON and as CSV series."""

from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from conformance._compare.figures import Figures
from conformance._compare.outcome import Comparison
from conformance._core.contract import Array
from conformance._core.text import printable
from conformance._io.ownership import OutputFolder

TEXT_FILE = "check_report.txt"
_TEXT_START = rb"(conforms|differs|inconclusive): the "
_SERIES_START = rb"step,(a,b|a,b,difference,allowed|mean)\n"
_ROWS_AT_ONCE = 50_000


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


def write_folder(comparison: Comparison, text: str, folder: Path) -> None:
    """Write the terminal's text, and each series as CSV."""
    series = _series(comparison)
    starts = {TEXT_FILE: _TEXT_START} | dict.fromkeys(series, _SERIES_START)
    OutputFolder("--out", folder).write({TEXT_FILE: printable(text).encode()} | series, starts)


def _series(comparison: Comparison) -> dict[str, bytes]:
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
    return {series_file(name): _csv(columns) for name, columns in tables.items()}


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
