"""From a column in the file's order to a series in the order of steps: epochs and restarts."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

from conformance._core.contract import Array
from conformance._io.logs.parsed import BY_ORDER, MAX_STEP, Column, LineKind, ParsedLog, Rows

_SAME_START = 1e-3
"""A restarted run repeats its first loss within this relative tolerance."""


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
        if (np.abs(np.asarray(steps, float)) >= MAX_STEP).any():
            raise OverflowError("a step is too large")
        return cls(np.asarray(steps, np.int64), np.asarray(values, float), np.zeros(len(values)))

    def __len__(self) -> int:
        return len(self.steps)

    @property
    def finite(self) -> bool:
        return bool(np.isfinite(self.values).all())

    def take(self, rows: Array | slice) -> Series:
        return Series(self.steps[rows], self.values[rows], self.rounding[rows], self.numbered)


def training_series(log: ParsedLog, column: Column) -> tuple[Series, Array]:
    """The series, and each step's line."""
    rows = column.rows()
    if column.kind is LineKind.BAR:
        # A bar shows each loss again as it moves on.
        rows = rows.take(np.append(True, np.diff(rows.values) != 0))
    elif rows.redrawn.any():
        rows = rows.take(~np.append(rows.redrawn[:-1] & (np.diff(rows.steps) == 0), False))
    rows = _checked(log, rows._replace(epochs=_epochs_of(log, rows)))
    if np.isnan(rows.steps).all() and (rows.epochs % 1 == 0).all() and np.diff(rows.epochs).all():
        rows = rows._replace(steps=rows.epochs, epochs=np.full(len(rows.lines), np.nan))
    if log.by_order or np.isnan(rows.steps).all():
        return _series(column, np.arange(len(rows.lines)), rows.values, False), rows.lines
    if (unnumbered := np.isnan(rows.steps)).any():
        if not np.isfinite(rows.values[unnumbered]).all():
            raise log.error(rows.lines[unnumbered.argmax()], f"it has no step. {BY_ORDER}")
        log.notes.append(f"passed over {unnumbered.sum():,} of its losses that have no step")
        rows = rows.take(~unnumbered)
    if (odd := rows.steps != np.floor(rows.steps)).any():
        raise log.error(rows.lines[odd.argmax()], f"the step is not a whole number. {BY_ORDER}")
    rows = _without_summaries(log, rows)
    rows = _checked(log, rows._replace(steps=_across_epochs(log, rows)))
    kept, values = _last_attempt(log, rows.lines, rows.steps, rows.values)
    return _series(column, rows.steps[kept], values[kept], True), rows.lines[kept]


def side_series(log: ParsedLog, column: Column, training: Series, training_lines: Array) -> Series:
    """Any other metric. If it has no rising steps, each value takes the training step above it."""
    lines, values, steps, *_ = _checked(log, column.rows())
    numbered = bool((np.abs(steps) < MAX_STEP).all() and (np.diff(steps) > 0).all())
    if not numbered:
        steps = steps_before(lines, training, training_lines)
        if len(lines) > 1 and lines[0] == 1 and (np.diff(lines) == 1).all():
            steps = np.arange(len(values))  # An array of its own, or a dense column.
    last = _not_superseded(steps)
    return _series(column, steps[last], values[last], numbered)


def steps_before(lines: Array, training: Series, training_lines: Array) -> Array:
    """The training step on each line, or the last one above it."""
    order = np.argsort(training_lines)
    before = np.searchsorted(training_lines[order], lines, "right") - 1
    return np.asarray(np.where(before < 0, training.steps[0] - 1, training.steps[order][before]))


def _checked(log: ParsedLog, rows: Rows) -> Rows:
    for what, counts in (("step", rows.steps), ("epoch", rows.epochs), ("total", rows.totals)):
        if not log.by_order and (huge := np.abs(counts) >= MAX_STEP).any():
            problem = f"the {what} is too large: the limit is 2**53. Correct it. {BY_ORDER}"
            raise log.error(rows.lines[huge.argmax()], problem)
    return rows


def _not_superseded(steps: Array) -> Array:
    """Whether each row's step lies below those of all later rows."""
    return np.append(steps[:-1] < np.minimum.accumulate(steps[::-1])[::-1][1:], True)


def _series(column: Column, steps: Array, values: Array, numbered: bool) -> Series:
    sizes = np.abs(np.where(np.isfinite(values), values, 0))
    rounding = column.digits.rounding(values) + column.relative * sizes
    return Series(steps.astype(np.int64), values.copy(), rounding, numbered)


def _epochs_of(log: ParsedLog, rows: Rows) -> Any:
    """Each row's epoch. If rows give none, that of the last epoch heading above them."""
    marks = log.epoch_headings
    if marks is None or not np.isnan(rows.epochs).all():
        return rows.epochs
    before = np.searchsorted(marks.lines, rows.lines) - 1
    return np.where(before < 0, marks.epochs[0] - 1, marks.epochs[before])


def _across_epochs(log: ParsedLog, rows: Rows) -> Any:
    """Steps that count within each epoch become steps of the run."""
    steps, epochs = rows.steps, rows.epochs
    turns = np.diff(epochs) > 0
    if (epochs % 1 != 0).any() or not turns.any() or (np.diff(steps)[turns] > 0).any():
        return steps
    stride = np.nanmax(rows.totals, initial=steps.max() + (steps.min() == 0))
    log.notes.append(f"its steps count within each epoch, and an epoch is taken as {stride:,.0f}")
    return steps + (epochs - epochs.min()) * stride


def _without_summaries(log: ParsedLog, rows: Rows) -> Rows:
    """Of two lines for one step, drop the one with the rarer template: it is a summary."""
    repeats = (
        (np.diff(rows.steps) == 0) & (np.diff(rows.templates) != 0) & ~(np.diff(rows.epochs) > 0)
    )
    # At its end, a progress line is printed once more, with the final figures.
    repeats &= (rows.steps != rows.totals)[1:]
    if not repeats.any():
        return rows
    rarer = np.diff(np.bincount(rows.templates)[rows.templates]) * repeats
    summaries = np.append(rarer > 0, False) | np.append(False, rarer < 0)
    if summaries.any():
        log.notes.append(f"passed over {summaries.sum():,} lines that repeat a step in other words")
    return rows.take(~summaries)


def _last_attempt(log: ParsedLog, lines: Array, steps: Array, values: Array) -> tuple[Array, Array]:
    """The rows that remain after restarts replace the steps they repeat, and the values."""
    moves = np.diff(steps)
    if (moves > 0).all():
        return np.arange(len(steps)), values
    if (moves < 0).all():
        return np.arange(len(steps))[::-1], values
    repeats = np.flatnonzero((moves == 0) & (np.diff(values) != 0) & np.isfinite(np.diff(values)))
    if len(repeats) > max(1, len(steps) // 10):
        raise log.error(
            lines[repeats[0] + 1],
            f"step {steps[repeats[0]]:.0f} has a second, different loss, as do {len(repeats) - 1} "
            f"others. Keep the lines of one rank and one loss. {BY_ORDER}",
        )
    for index in np.flatnonzero((moves < 0) & (steps[1:] <= steps[0])) + 1:
        if not abs(values[index] - values[0]) <= _SAME_START * abs(values[0]):
            raise log.error(
                lines[index],
                f"the steps start again at {steps[index]:.0f}, with another loss. If this is "
                f"another run, keep only one. If it is a new epoch, print the epoch. {BY_ORDER}",
            )
    kept = _not_superseded(steps)
    if (moves < 0).any() or len(repeats):
        line = lines[np.flatnonzero(moves <= 0 if len(repeats) else moves < 0)[0] + 1]
        log.notes.append(
            f"it restarts at {log.unit} {line:.0f}, which replaces {(~kept).sum():,} losses"
        )
    # A NaN is kept even if a restart repeats its step.
    values, rows = values.copy(), np.flatnonzero(kept)
    not_finite = ~kept & ~np.isfinite(values)
    again = np.searchsorted(steps[rows], steps[not_finite]).clip(max=len(rows) - 1)
    values[rows[again]] = values[not_finite]
    return rows, values
