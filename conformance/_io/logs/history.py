"""One side of a comparison, and how it is chosen from a sheet's columns."""

from __future__ import annotations

from dataclasses import dataclass, field

import numpy as np

from conformance._io.logs import choice, not_finite
from conformance._io.logs.names import is_bound, is_validation, role
from conformance._io.logs.sheet import Column, Sheet
from conformance._io.logs.steps import Series, side_series, steps_before, training_series

FIGURES = ("validation loss", "top-1", "top-5", "training top-1", "training top-5")


@dataclass(frozen=True)
class NotFinite:
    """A loss that is NaN, infinite or missing."""

    name: str
    step: int
    place: str


@dataclass
class History:
    name: str
    source: str
    """What it was read as."""
    losses: Series
    figures: dict[str, Series] = field(default_factory=dict)
    """Of `FIGURES`; and "step seconds" and "eval seconds"."""
    differences: dict[str, Series] = field(default_factory=dict)
    """The mean parameter difference from each target that it trained in step with."""
    notes: list[str] = field(default_factory=list)
    significant: int = 17
    """The digits of its losses."""
    last_digit: float = 0.0
    """If the last loss may have been cut short, the size of its last digit."""
    not_finite: NotFinite | None = None
    """The first among all its losses, those that are not compared too."""


def history_of(sheet: Sheet) -> History:
    column = choice.training_loss(sheet)
    not_finite.drop_harmless_blanks(sheet, column)
    choice.note_others(sheet, column)
    losses, lines = training_series(sheet, column)
    source = f"{sheet.format}, `{choice.label(sheet, column)}`"
    history = History(str(sheet.path), source, losses, notes=sheet.notes)
    history.significant = column.digits.significant or history.significant
    decimals = len(sheet.tail.partition(".")[2])
    if sheet.tail and float(sheet.tail) == losses.values[-1] and decimals < column.digits.decimals:
        history.last_digit = 10.0**-decimals
    entered = not_finite.first(sheet, column)
    if first := entered or sheet.sighted:
        line, name = first
        step = int(steps_before(np.array([line]), losses, lines)[0])
        history.not_finite = NotFinite(name, step, f"{sheet.unit if entered else 'line'} {line}")
    rivals: dict[str, list[Column]] = {}
    for other in sheet.columns.values():
        if other is not column and (figure := _figure(other.name)):
            rivals.setdefault(figure, []).append(other)
    for figure, columns in rivals.items():
        best, *more = choice.best(columns)
        if more:
            names = choice.listed(sheet, columns)
            sheet.notes.append(f"its {figure} could be any of {names}, and is left out")
        else:
            history.figures[figure] = side_series(sheet, best, losses, lines)
    return history


def _figure(name: str) -> str:
    held_out, meaning = is_validation(name), role(name)
    if meaning == "seconds":
        return "eval seconds" if held_out else "step seconds"
    if meaning == "loss":
        return "validation loss" * (held_out and not is_bound(name))
    return meaning if held_out or not meaning else f"training {meaning}"
