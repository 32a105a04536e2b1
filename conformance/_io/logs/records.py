"""Adding rows of named cells, from a table or from JSON, to a parsed log."""

from collections.abc import Mapping, Sequence
from functools import cached_property
from itertools import compress
from typing import Any

import numpy as np

from conformance._core.contract import Array
from conformance._io.logs.cells import (
    is_number,
    is_placeholder,
    plain,
    quick_cells,
    to_counts,
    to_values,
)
from conformance._io.logs.names import is_training_loss, is_validation, role, step_rank
from conformance._io.logs.parsed import ParsedLog, Rows, equal_groups, sample

Cells = Mapping[str, Sequence[Any]]
"""Columns by name. None is a cell that the row lacks, and "" is an empty cell."""

_PHASES = ("phase", "split", "mode", "stage", "kind", "type", "set", "subset")
_TAGS = ("tag", "metric", "name", "key")
_OTHER_KINDS = ("epoch", "summary")


def matters(log: ParsedLog, name: str) -> bool:
    return log.wants(name) or bool(role(name)) or name.lower() in (*_PHASES, *_TAGS, "value")


def enter(log: ParsedLog, cells: Cells, lines: Array) -> None:
    lower = {name.strip().lower(): name for name in cells}
    counters = sorted((name for name in cells if role(name) == "step"), key=step_rank)
    epoch = next((name for name in cells if role(name) == "epoch"), None)
    steps, epochs = (
        to_counts(log, name, cells[name], lines) if name else np.full(len(lines), np.nan)
        for name in (next(iter(counters), None), epoch)
    )
    prefixes = _prefixes(next((cells[lower[x]] for x in _PHASES if x in lower), ()))
    tag = next((lower[x] for x in _TAGS if x in lower), None)
    if "value" in lower and not any(role(name) == "loss" for name in cells):
        # One value a row, named by its tag if it has one.
        tags = list(map(str, cells[tag])) if tag else ["loss"] * len(lines)
        names = list(filter(log.wants, dict.fromkeys(tags)))
        log.check_size(len(names))
        tagged = list(zip(tags, cells[lower["value"]], strict=True))
        cells = {name: [x if own == name else None for own, x in tagged] for name in names}
    wanted = {name: own for name, own in cells.items() if log.wants(name)}
    missing = _MissingValues(wanted, steps)
    where = Rows(lines, np.nan, steps, epochs, templates=_templates(log, cells, steps))
    for name, own in wanted.items():
        blank = np.zeros(len(lines), bool)
        if not log.is_loss(name):
            own = _numbers_only(own)
        elif not any(map(is_number, filter(None, own))) and any(own):
            # Such as the loss function's name.
            blank = np.array([bool(cell) and is_placeholder(cell) for cell in own])
            own = [None] * len(own)
        elif "" in own:
            blank = missing.of(name)
        if blank.any():
            own = ["nan" if gap else cell for cell, gap in zip(own, blank.tolist(), strict=True)]
        present = _filled(own)
        for prefix, rows in prefixes.items():
            if (taken := present & rows).any():
                kept = own if taken.all() else list(compress(own, taken))
                values, texts = to_values(log, name, kept, lines[taken])
                found = where.take(taken)._replace(
                    values=values, blank=blank[taken] if blank.any() else False
                )
                log.add(prefix + name, found).digits.see(map(str, sample(texts)))


def enter_unnamed(log: ParsedLog, columns: Sequence[Sequence[Any]], lines: Array) -> None:
    """With two columns, a rising first one is the step. With more, the user must choose."""
    names = [str(number) for number in range(1, len(columns) + 1)]
    if len(columns) == 3 and all(is_number(x) and float(plain(x)) > 1e9 for x in columns[0][:9]):
        names = ["wall time", "step", "loss"]  # As TensorBoard exports them.
    elif len(columns) == 1:
        names = ["loss"]
    elif _counts_up(columns[0]) and not log.is_chosen("1"):
        names[0] = "step"
        names[1] = "loss" if len(columns) == 2 and not log.is_chosen("2") else "2"
    enter(log, dict(zip(names, columns, strict=True)), lines)


def _counts_up(cells: Sequence[Any]) -> bool:
    counts = [float(plain(x)) if is_number(x) else np.nan for x in cells[:3]]
    return all(x.is_integer() for x in counts) and counts == sorted(set(counts))


def _numbers_only(cells: Sequence[Any]) -> Sequence[Any]:
    """Blank the cells that are not numbers: a secondary metric must not stop the comparison."""
    if quick_cells(cells) is not None:
        return cells
    try:
        sum(map(float, filter(None, cells)))
    except (TypeError, ValueError, OverflowError):
        return [cell if is_number(cell) else None for cell in cells]
    return cells


def _prefixes(phases: Sequence[Any]) -> dict[str, Any]:
    """For each name prefix, such as "val ", a mask of the rows that take it."""
    texts = list(map(str, phases))
    meaning = {
        x: "val " if is_validation(x) else f"{x} " if x in _OTHER_KINDS else "" for x in set(texts)
    }
    if not any(meaning.values()):
        return {"": True}
    found = np.array([meaning[text] for text in texts])
    return {prefix: found == prefix for prefix in set(meaning.values())}


def _filled(cells: Sequence[Any]) -> Array:
    if None not in cells and "" not in cells:
        return np.ones(len(cells), bool)
    return np.array([cell is not None and cell != "" for cell in cells])


def _templates(log: ParsedLog, cells: Cells, steps: Array) -> Any:
    """Each row's template: the cells that it fills. Needed only if a step has several rows."""
    if not cells or np.diff(steps).all():
        return 0
    filled = np.array([_filled(own) for own in cells.values()]).T.copy()
    templates = np.zeros(len(steps), int)
    for rows in equal_groups(filled.view(f"S{len(cells)}")[:, 0]):
        templates[rows] = log.template(frozenset(compress(cells, filled[rows[0]])))
    return templates


class _MissingValues:
    """Finds the empty cells that mean NaN, as pandas and JavaScript write it.

    An empty cell in a row that reports other metrics is not one of them.
    """

    def __init__(self, cells: Cells, steps: Array) -> None:
        self._cells, self._steps = cells, steps

    @cached_property
    def _all_filled(self) -> Array:
        return np.array([_filled(own) for own in self._cells.values()])

    def of(self, name: str) -> Array:
        own = self._cells[name]
        filled, empty = _filled(own), np.array([cell == "" for cell in own])
        empty &= ~np.isin(self._steps, self._steps[filled])
        count, rows = filled.sum(), np.flatnonzero(filled)
        if is_validation(name):
            # If other rows lack the key, a `null` without a training loss is a measurement.
            alone = ~self._all_filled[list(map(is_training_loss, self._cells))].any(axis=0)
            later = empty & (np.arange(len(own)) > filled.argmax())
            full = count >= 4 * later.sum()
            return np.asarray((empty & alone & (None in own)) | (later & full))
        # Judge how full the column is up to its last value, since the rest may be NaN.
        if count * 2 <= (rows[-1] + 1 if count > 1 else len(own)):
            return np.zeros(len(own), bool)
        others = self._all_filled
        apart = (others.sum(axis=1) * 2 <= len(own)) | ~others[:, filled].any(axis=1)
        return np.asarray(empty & ~others[apart].any(axis=0))
