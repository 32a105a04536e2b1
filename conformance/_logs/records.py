"""Rows of named cells, as tables and JSON have them, entered into a sheet."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from itertools import compress
from typing import TYPE_CHECKING, Any

import numpy as np

from conformance._logs.cells import is_number, plain, quick_cells, to_counts, to_values
from conformance._logs.names import is_validation, role, step_rank
from conformance._logs.sheet import Sheet, sample

if TYPE_CHECKING:
    from conformance._contract import Array

Cells = Mapping[str, Sequence[Any]]
"""By name. None is a cell that the row lacks, and "" one that it left empty."""

_PHASES = ("phase", "split", "mode", "stage", "kind", "type", "set", "subset")
_TAGS = ("tag", "metric", "name", "key")
_OTHER_KINDS = ("epoch", "summary")


def enter(sheet: Sheet, cells: Cells, lines: Array) -> None:
    lower = {name.strip().lower(): name for name in cells}
    counters = sorted((name for name in cells if role(name) == "step"), key=step_rank)
    epoch = next((name for name in cells if role(name) == "epoch"), None)
    steps, epochs = (
        to_counts(sheet, name, cells[name], lines) if name else np.full(len(lines), np.nan)
        for name in (next(iter(counters), None), epoch)
    )
    prefixes = _prefixes(next((cells[lower[x]] for x in _PHASES if x in lower), ()))
    tag = next((lower[x] for x in _TAGS if x in lower), None)
    if "value" in lower and not any(role(name) == "loss" for name in cells):
        # One value a row, named by its tag if it has one.
        tags = cells[tag] if tag else ["loss"] * len(lines)
        named = {
            str(x): _only(cells[lower["value"]], tags, x) for x in dict.fromkeys(map(str, tags))
        }
        cells = named
    wanted = {name: own for name, own in cells.items() if sheet.wants(name)}
    for name, own in wanted.items():
        if role(name) != "loss" and not sheet.is_chosen(name):
            own = _numbers_only(own)
        elif not any(map(is_number, filter(None, own))) and any(own):
            continue  # Such as the loss function's name.
        elif "" in own and not is_validation(name):
            own = _with_gaps_as_nan(own, [x for x in wanted.values() if x is not own], steps)
        present = np.ones(len(lines), bool)
        if None in own or "" in own:
            present = np.array([cell is not None and cell != "" for cell in own])
        for prefix, rows in prefixes.items():
            if (taken := present & rows).any():
                kept = own if taken.all() else list(compress(own, taken))
                values, texts = to_values(sheet, name, kept, lines[taken])
                column = sheet.add(prefix + name, lines[taken], values, steps[taken], epochs[taken])
                column.digits.see(map(str, sample(texts)))


def enter_unnamed(sheet: Sheet, columns: Sequence[Sequence[Any]], lines: Array) -> None:
    """A rising count before one other column is the step. Otherwise the user must choose."""
    names = [str(number) for number in range(1, len(columns) + 1)]
    if len(columns) == 3 and all(is_number(x) and float(plain(x)) > 1e9 for x in columns[0][:9]):
        names = ["wall time", "step", "loss"]  # As TensorBoard exports them.
    elif len(columns) == 1:
        names = ["loss"]
    elif _counts_up(columns[0]) and not sheet.is_chosen("1"):
        names[0] = "step"
        names[1] = "loss" if len(columns) == 2 and not sheet.is_chosen("2") else "2"
    enter(sheet, dict(zip(names, columns, strict=True)), lines)


def _counts_up(cells: Sequence[Any]) -> bool:
    counts = [float(plain(x)) if is_number(x) else np.nan for x in cells[:3]]
    return all(x.is_integer() for x in counts) and counts == sorted(set(counts))


def _only(values: Sequence[Any], tags: Sequence[Any], wanted: str) -> list[Any]:
    return [value if str(tag) == wanted else None for value, tag in zip(values, tags, strict=True)]


def _numbers_only(cells: Sequence[Any]) -> Sequence[Any]:
    """A figure that is only reported need not stop the comparison."""
    if quick_cells(cells) is not None:
        return cells
    try:
        sum(map(float, filter(None, cells)))
    except (TypeError, ValueError, OverflowError):
        return [cell if is_number(cell) else None for cell in cells]
    return cells


def _prefixes(phases: Sequence[Any]) -> dict[str, Any]:
    """What goes before a name, for each group of rows."""
    texts = list(map(str, phases))
    meaning = {
        x: "val " if is_validation(x) else f"{x} " if x in _OTHER_KINDS else "" for x in set(texts)
    }
    if not any(meaning.values()):
        return {"": True}
    found = np.array([meaning[text] for text in texts])
    return {prefix: found == prefix for prefix in set(meaning.values())}


def _with_gaps_as_nan(own: Sequence[Any], others: list[Sequence[Any]], steps: Array) -> list[Any]:
    """pandas and JavaScript write NaN as nothing. A row that is about something else is no gap."""
    filled = {step for step, cell in zip(steps.tolist(), own, strict=True) if cell}
    dense = sum(map(bool, own)) * 2 > len(own)
    sparse = [x for x in others if sum(map(bool, x)) * 2 <= len(x)]
    return [
        "nan"
        if cell == "" and dense and step not in filled and not any(x[i] for x in sparse)
        else cell
        for i, (step, cell) in enumerate(zip(steps.tolist(), own, strict=True))
    ]
