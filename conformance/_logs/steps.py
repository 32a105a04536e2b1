"""From a column in the file's order to a series in the order of steps: epochs and restarts."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from conformance._logs.sheet import Column, Kind, Sheet

if TYPE_CHECKING:
    from conformance._contract import Array

_BY_ORDER = "To take the lines as they come, pass --by-order."
_SAME_START = 1e-3
"""A run that starts over has its first loss again, to this share."""


@dataclass(frozen=True)
class Series:
    steps: Array
    """Rising. If the file gave none, they count from 0 and `numbered` is false."""
    values: Array
    rounding: Array
    """How far printing may have moved each value."""
    numbered: bool = True

    @classmethod
    def exact(cls, steps: Array | list[int], values: Array | list[float]) -> Series:
        return cls(np.asarray(steps, np.int64), np.asarray(values, float), np.zeros(len(values)))

    def __len__(self) -> int:
        return len(self.steps)

    @property
    def finite(self) -> bool:
        return bool(np.isfinite(self.values).all())

    def take(self, rows: Array | slice) -> Series:
        return Series(self.steps[rows], self.values[rows], self.rounding[rows], self.numbered)


def training_series(sheet: Sheet, column: Column, by_order: bool) -> tuple[Series, Array]:
    """The series, and each step's line."""
    rows = column.rows()
    if column.kind is Kind.BAR:
        # A bar shows each loss again as it moves on.
        rows = rows[:, np.append(True, (np.diff(rows[1]) != 0) | np.isnan(rows[1, 1:]))]
    elif rows[4].any():
        rows = rows[:, ~np.append((rows[4, :-1] == 1) & (np.diff(rows[2]) == 0), False)]
    lines, values, steps, epochs, _ = rows
    epochs = _with_marks(sheet, lines, epochs)
    if np.isnan(steps).all() and (epochs % 1 == 0).all() and np.diff(epochs).all():
        steps, epochs = epochs, np.full(len(lines), np.nan)
    if by_order or np.isnan(steps).all():
        return _series(column, np.arange(len(values)), values, False), lines
    if (unnumbered := np.isnan(steps)).any():
        if not np.isfinite(values[unnumbered]).all():
            raise sheet.error(lines[unnumbered.argmax()], f"it has no step. {_BY_ORDER}")
        sheet.notes.append(f"passed over {unnumbered.sum():,} of its losses that have no step")
        lines, values, steps, epochs = (x[~unnumbered] for x in (lines, values, steps, epochs))
    if (odd := ~(np.abs(steps) < 2**53) | (steps != np.floor(steps))).any():
        raise sheet.error(lines[odd.argmax()], f"the step is not a whole number. {_BY_ORDER}")
    steps = _across_epochs(sheet, steps, epochs)
    kept, values = _last_attempt(sheet, lines, steps, values)
    return _series(column, steps[kept], values[kept], True), lines[kept]


def side_series(column: Column, training: Series, training_lines: Array) -> Series:
    """Any other figure. Without rising steps of its own, it takes the training step before it."""
    lines, values, steps, _, _ = column.rows()
    numbered = bool(np.isfinite(steps).all() and (np.diff(steps) > 0).all())
    if not numbered:
        order = np.argsort(training_lines)
        before = np.searchsorted(training_lines[order], lines, "right") - 1
        steps = np.where(before < 0, training.steps[0] - 1, training.steps[order][before])
        if len(lines) > 1 and lines[0] == 1 and (np.diff(lines) == 1).all():
            steps = np.arange(len(values))  # An array of its own, or a dense column.
    last = _standing(steps)
    return _series(column, steps[last], values[last], numbered)


def _standing(steps: Array) -> Array:
    """Whether each row's step lies below those of all later rows."""
    return np.append(steps[:-1] < np.minimum.accumulate(steps[::-1])[::-1][1:], True)


def _series(column: Column, steps: Array, values: Array, numbered: bool) -> Series:
    sizes = np.abs(np.where(np.isfinite(values), values, 0))
    rounding = column.digits.rounding(values) + column.relative * sizes
    return Series(steps.astype(np.int64), values.copy(), rounding, numbered)


def _with_marks(sheet: Sheet, lines: Array, epochs: Array) -> Array:
    """Where lines do not say their epoch, the last line that announced one does."""
    if not sheet.epoch_marks or not np.isnan(epochs).all():
        return epochs
    at, numbers = np.concatenate(sheet.epoch_marks, axis=1)
    order = np.argsort(at)
    before = np.searchsorted(at[order], lines) - 1
    return np.asarray(np.where(before < 0, numbers[order][0] - 1, numbers[order][before]))


def _across_epochs(sheet: Sheet, steps: Array, epochs: Array) -> Array:
    """Steps that count within each epoch become steps of the run."""
    turns = np.diff(epochs) > 0
    if (epochs % 1 != 0).any() or not turns.any() or (np.diff(steps)[turns] > 0).any():
        return steps
    stride = max(sheet.steps_per_epoch, steps.max() + (steps.min() == 0))
    sheet.notes.append(f"its steps count within each epoch, and an epoch is taken as {stride:,.0f}")
    return np.asarray(steps + (epochs - epochs.min()) * stride)


def _last_attempt(sheet: Sheet, lines: Array, steps: Array, values: Array) -> tuple[Array, Array]:
    """Which rows stand once a restart has replaced the steps that it repeats."""
    moves = np.diff(steps)
    if (moves > 0).all():
        return np.arange(len(steps)), values
    if (moves < 0).all():
        return np.arange(len(steps))[::-1], values
    twins = np.flatnonzero((moves == 0) & (np.diff(values) != 0) & np.isfinite(np.diff(values)))
    if len(twins) > max(1, len(steps) // 10):
        raise sheet.error(
            lines[twins[0] + 1],
            f"step {steps[twins[0]]:.0f} has a second, different loss, as do {len(twins) - 1} "
            f"others. Keep the lines of one rank and one loss. {_BY_ORDER}",
        )
    for index in np.flatnonzero((moves < 0) & (steps[1:] <= steps[0])) + 1:
        if not abs(values[index] - values[0]) <= _SAME_START * abs(values[0]):
            raise sheet.error(
                lines[index],
                f"the steps start again at {steps[index]:.0f}, with another loss. If this is "
                f"another run, keep only one. If it is a new epoch, print the epoch. {_BY_ORDER}",
            )
    kept = _standing(steps)
    if (moves < 0).any() or len(twins):
        line = lines[np.flatnonzero(moves <= 0 if len(twins) else moves < 0)[0] + 1]
        sheet.notes.append(
            f"it restarts at {sheet.unit} {line:.0f}, which replaces {(~kept).sum():,} losses"
        )
    # A restart does not make up for a NaN.
    values, rows = values.copy(), np.flatnonzero(kept)
    spoilt = ~kept & ~np.isfinite(values)
    again = np.searchsorted(steps[rows], steps[spoilt]).clip(max=len(rows) - 1)
    values[rows[again]] = values[spoilt]
    return rows, values
