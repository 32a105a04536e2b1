"""The figures of a comparison. They describe it, and never decide its verdict."""

import msgspec
import numpy as np

from conformance._compare.outcome import Comparison, SeriesPair
from conformance._core.contract import Array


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
