"""One side of a comparison, and how it is built from a parsed log."""

from dataclasses import dataclass, field

import numpy as np

from conformance._io.logs import choice, not_finite
from conformance._io.logs.names import is_bound, is_validation, role
from conformance._io.logs.parsed import Column, ParsedLog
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
    """The format and the column that it was read from."""
    losses: Series
    figures: dict[str, Series] = field(default_factory=dict)
    """By the names in `FIGURES`, "step seconds" and "eval seconds"."""
    differences: dict[str, Series] = field(default_factory=dict)
    """The mean parameter difference from each target that it trained in step with."""
    notes: list[str] = field(default_factory=list)
    significant: int = 17
    """The significant digits with which its losses were printed."""
    last_digit: float = 0.0
    """If the last loss may have been cut short, the size of its last digit."""
    not_finite: NotFinite | None = None
    """The first such value in any of its losses, including those that are not compared."""


def history_of(log: ParsedLog) -> History:
    column = choice.training_loss(log)
    not_finite.drop_harmless_blanks(log, column)
    choice.note_others(log, column)
    losses, lines = training_series(log, column)
    source = f"{log.format}, `{choice.label(log, column)}`"
    history = History(str(log.path), source, losses, notes=log.notes)
    if column.digits.seen:
        history.significant = column.digits.with_smallest(losses.values).significant
    decimals = len(log.tail.partition(".")[2])
    if log.tail and float(log.tail) == losses.values[-1] and decimals < column.digits.decimals:
        history.last_digit = 10.0**-decimals
    entered = not_finite.first(log, column)
    if first := entered or log.first_not_finite:
        line, name = first
        step = int(steps_before(np.array([line]), losses, lines)[0])
        history.not_finite = NotFinite(name, step, f"{log.unit if entered else 'line'} {line}")
    candidates: dict[str, list[Column]] = {}
    for other in log.columns.values():
        if other is not column and (figure := _figure(other.name)):
            candidates.setdefault(figure, []).append(other)
    for figure, columns in candidates.items():
        best, *more = choice.best(columns)
        if more:
            names = choice.listed(log, columns)
            log.notes.append(f"its {figure} could be any of {names}, and is left out")
        else:
            history.figures[figure] = side_series(log, best, losses, lines)
    return history


def _figure(name: str) -> str:
    held_out, meaning = is_validation(name), role(name)
    if meaning == "seconds":
        return "eval seconds" if held_out else "step seconds"
    if meaning == "loss":
        return "validation loss" * (held_out and not is_bound(name))
    return meaning if held_out or not meaning else f"training {meaning}"
