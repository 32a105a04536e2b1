"""One side of a comparison, and how it is chosen from a sheet's columns."""

from __future__ import annotations

from dataclasses import dataclass, field

from conformance._errors import CannotJudge
from conformance._logs.names import is_validation, role
from conformance._logs.sheet import Column, Kind, Sheet
from conformance._logs.steps import Series, side_series, training_series

_MOST_NAMED = 12
_PASSED_OVER = {Kind.UNNUMBERED: "lines without a step", Kind.BAR: "progress bars"}
FIGURES = ("validation loss", "top-1", "top-5", "training top-1", "training top-5")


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


def choose(sheet: Sheet, by_order: bool) -> History:
    column = _training_loss(sheet)
    losses, lines = training_series(sheet, column, by_order)
    source = f"{sheet.format}, `{column.name}`"
    history = History(str(sheet.path), source, losses, notes=sheet.notes)
    history.significant = column.digits.significant or history.significant
    decimals = len(sheet.tail.partition(".")[2])
    if sheet.tail and float(sheet.tail) == losses.values[-1] and decimals < column.digits.decimals:
        history.last_digit = 10.0**-decimals
    rivals: dict[str, list[Column]] = {}
    for other in sheet.columns.values():
        if other is not column and (figure := _figure(other.name)):
            rivals.setdefault(figure, []).append(other)
    for figure, columns in rivals.items():
        first, *more = _best_kind(columns)
        if more:
            sheet.notes.append(f"its {figure} could be any of {_names(columns)}, and is left out")
        else:
            history.figures[figure] = side_series(first, losses, lines)
    return history


def _figure(name: str) -> str:
    held_out, meaning = is_validation(name), role(name)
    if meaning == "seconds":
        return "eval seconds" if held_out else "step seconds"
    if meaning == "loss":
        return "validation loss" * held_out
    return meaning if held_out or not meaning else f"training {meaning}"


def _training_loss(sheet: Sheet) -> Column:
    columns = list(sheet.columns.values())
    losses = [x for x in columns if role(x.name) == "loss"]
    training = [x for x in losses if not is_validation(x.name)]
    named = [x for x in columns if sheet.is_chosen(x.name)]
    if sheet.chosen and not named and [x.name for x in training] != ["loss"]:
        raise CannotJudge(
            f"{sheet.path} has no `{sheet.chosen}`. It has {_names(columns, *sheet.others)}. To "
            "name each side's loss, pass --loss twice."
        )
    if not named and not training:
        found = _names(columns, *sheet.others)
        only = "only validation losses" if losses else "no loss"
        raise CannotJudge(
            f"{sheet.path}, read as {sheet.format}, has {only}. "
            + (f"It has {found}: choose one with --loss NAME." if found else "Print `loss: 1.23`.")
        )
    first, *more = best = _best_kind(named or training)
    if more:
        raise CannotJudge(
            f"{sheet.path} has several losses: {_names(best)}. Choose one with --loss NAME."
        )
    for other in named or training:
        if other is not first:
            where = _PASSED_OVER[other.kind]
            sheet.notes.append(f"passed over {other.count:,} of `{other.name}` in {where}")
    return first


def _best_kind(columns: list[Column]) -> list[Column]:
    best = min(column.kind for column in columns)
    return [column for column in columns if column.kind is best]


def _names(columns: list[Column], *others: str) -> str:
    names = list(dict.fromkeys([*(column.name for column in columns), *others]))
    return ", ".join(f"`{x}`" for x in names[:_MOST_NAMED]) + ", ..." * (len(names) > _MOST_NAMED)
