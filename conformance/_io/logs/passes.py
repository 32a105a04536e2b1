"""Separating evaluation from training where both print alike, as Keras and `paddle.Model` do.

An epoch has one training pass, so a step count that restarts within it belongs to an evaluation.
"""

from itertools import pairwise

import numpy as np

from conformance._core.contract import Array
from conformance._io.logs.parsed import Column, LineKind, ParsedLog, Rows


def split_passes(log: ParsedLog, column: Column, announcements: Array) -> None:
    """Give extra passes their own columns. After a line like "Eval begin", they are validation."""
    rows = column.rows()
    if np.isnan(rows.totals).any():
        return
    extra, held_out = np.zeros((2, len(rows.lines)), bool)
    for start, end in _extra_passes(log, rows):
        above = rows.lines[start - 1] if start else 0
        announced = np.diff(np.searchsorted(announcements, [above, rows.lines[start]]))[0]
        (held_out if announced else extra)[start:end] = True
    kept = ~(extra | held_out)
    if kept.all() or not kept.any():
        return
    column.parts = [rows.take(kept)]
    # If the extra passes are much longer than the first, they may be the training.
    kind = column.kind if extra.sum() > 2 * kept.sum() else LineKind.EXTRA
    for prefix, moved, own_kind in (("", extra, kind), ("val ", held_out, column.kind)):
        if moved.any():
            added = log.add(prefix + column.name, rows.take(moved), own_kind, "extra pass")
            added.digits = column.digits


def _extra_passes(log: ParsedLog, rows: Rows) -> list[tuple[int, int]]:
    steps, totals, marks = rows.steps, rows.totals, log.epoch_headings
    epochs, marked = np.nan_to_num(np.floor(rows.epochs)), False
    if marks is not None and len(marks.lines) > 1 and np.isnan(rows.epochs).all():
        epochs, marked = np.searchsorted(marks.lines, rows.lines), True
    ended = (steps == totals) & ~rows.redrawn
    breaks = np.flatnonzero((np.diff(epochs) != 0) | (np.diff(totals) != 0) | ended[:-1]) + 1
    usual = totals[(epochs > 0).argmax()]
    found, first, over = [], 0, False
    for start, end in pairwise([0, *breaks.tolist(), len(steps)]):
        if epochs[start] != epochs[first]:
            first, over = start, False
        restarted = start > first and steps[start] <= steps[first]
        if marked and epochs[start] == 0:
            extra = totals[start] != usual  # Before the first epoch.
        elif totals[start] != totals[first]:
            # A run that is resumed for longer has another total too, but counts on.
            extra = restarted or steps[start] == totals[start]
        else:
            extra = marked and over and restarted
            over = over or ended[end - 1]
        if extra:
            found.append((start, end))
    return found
