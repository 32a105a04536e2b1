"""The figures of a comparison. They describe it, and never decide its verdict."""

from __future__ import annotations

import msgspec
import numpy as np

from conformance._core.arrays import Array
from conformance._engine.compare.sides import Side
from conformance._io.logs.steps import Series
from conformance._io.runs import checkpoint
from conformance._judge.compare.outcome import Comparison, SeriesPair
from conformance._spec.models.network import PARAMETERS


class Extreme(msgspec.Struct):
    step: int
    value: float


class Figures(msgspec.Struct, kw_only=True):
    """None is a figure that the two sides do not give."""

    steps: int
    steps_out_of_bounds: int
    first_step_out_of_bounds: int | None
    largest_loss_difference: Extreme
    smallest_loss_difference: Extreme
    loss_correlation: float | None
    accuracy_correlation: float | None
    smallest_parameter_difference: Extreme | None
    largest_parameter_difference: Extreme | None
    train_time_ratio: float | None
    """B's median time for a step over A's."""
    eval_time_ratio: float | None


def measure(comparison: Comparison) -> Figures:
    losses, gaps = comparison.losses, comparison.parameter_difference
    accuracy = next((x for name, x in comparison.tracks.items() if "top-1" in name), None)
    of_losses = _extremes(losses.a.steps, losses.difference)
    of_parameters = _extremes(gaps.steps, gaps.values) if gaps else (None, None)
    outside = losses.a.steps[losses.outside]
    return Figures(
        steps=len(losses.a),
        steps_out_of_bounds=len(outside),
        first_step_out_of_bounds=int(outside[0]) if len(outside) else None,
        smallest_loss_difference=of_losses[0],
        largest_loss_difference=of_losses[1],
        loss_correlation=_correlation(losses),
        accuracy_correlation=_correlation(accuracy) if accuracy else None,
        smallest_parameter_difference=of_parameters[0],
        largest_parameter_difference=of_parameters[1],
        train_time_ratio=_time_ratio(comparison, "step seconds"),
        eval_time_ratio=_time_ratio(comparison, "eval seconds"),
    )


def parameter_difference(a: Side, b: Side) -> Series | None:
    """As recorded, if they trained in step; or else from checkpoints of the same step."""
    if b.folder and a.folder != b.folder:
        mine = a.history.differences.get(b.info.target if b.info else b.folder.name)
        theirs = b.history.differences.values()
        if mine and any(np.array_equal(mine.values, x.values, equal_nan=True) for x in theirs):
            return mine
    paths = [side.folder / checkpoint.FILE_NAME for side in (a, b) if side.folder]
    if len(paths) < 2 or not all(path.exists() for path in paths):
        return None
    headers = [checkpoint.load_header(path) for path in paths]
    if len({(x.standing.step, x.settings["model.classes"]) for x in headers}) > 1:
        return None
    first, second = (
        checkpoint.load_tensors(*x)[0]["value"] for x in zip(paths, headers, strict=True)
    )
    total = sum(np.abs(first[name] - second[name]).sum(dtype=float) for name in PARAMETERS)
    return Series.exact(
        [headers[0].standing.step], [total / sum(first[x].size for x in PARAMETERS)]
    )


def _extremes(steps: Array, values: Array) -> tuple[Extreme, Extreme]:
    ranked = np.where(np.isnan(values), np.inf, values)
    low, high = (
        Extreme(int(steps[x]), float(values[x])) for x in (ranked.argmin(), ranked.argmax())
    )
    return low, high


def _correlation(track: SeriesPair) -> float | None:
    """Pearson's. Two points always give 1 or -1."""
    with np.errstate(all="ignore"):
        varies = len(track.a) > 2 and np.ptp(track.a.values) and np.ptp(track.b.values)
        found = float(np.corrcoef(track.a.values, track.b.values)[0, 1]) if varies else np.nan
    return found if np.isfinite(found) else None


def _time_ratio(comparison: Comparison, name: str) -> float | None:
    found = (history.figures.get(name) for history in comparison.histories)
    first, second = (float(np.median(x.values)) if x else 0.0 for x in found)
    return second / first if first > 0 and second > 0 else None
