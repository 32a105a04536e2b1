"""Matching two sides' steps. What would be a guess is an error that names an option."""

from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from conformance._compare.outcome import GoldenLosses
from conformance._core.errors import CannotJudge
from conformance._io.logs.history import History
from conformance._io.logs.steps import Series


def shift_steps(history: History, shift: int) -> None:
    if shift:
        history.losses = replace(history.losses, steps=history.losses.steps + shift, numbered=True)
        history.figures = {k: replace(x, steps=x.steps + shift) for k, x in history.figures.items()}
        if found := history.not_finite:
            history.not_finite = replace(found, step=found.step + shift)


def onto_recipe(history: History, golden_losses: GoldenLosses, partly: bool) -> None:
    """Number a log's steps as the recipe does."""
    count, losses = len(golden_losses.losses[()]), history.losses
    if np.array_equal(losses.steps, np.arange(count) + 1):
        shift_steps(history, -1)
        history.notes.append("its steps count from 1, and here from 0")
    elif len(losses) and not partly and not np.array_equal(losses.steps, np.arange(count)):
        raise CannotJudge(
            f"{history.name} has {_span(losses)}, but {golden_losses.name} has {count}, 0 to "
            f"{count - 1}. Pass --common-steps to compare those that both have; if the log counts "
            f"from 1, also --shift-a -1 or --shift-b -1.{_notes(history)}"
        )
    history.losses = replace(history.losses, numbered=True)


def align(a: History, b: History, partly: bool, notes: list[str]) -> tuple[Series, Series]:
    x, y = a.losses, b.losses
    for history in (a, b):
        if not len(history.losses):
            raise CannotJudge(f"{history.name} has no training step.")
    if x.numbered != y.numbered:
        bare, counted = (y, x) if x.numbered else (x, y)
        steps = counted.steps if len(x) == len(y) else bare.steps + min(counted.steps[0], 1)
        notes.append(
            f"{'B' if x.numbered else 'A'} gives no steps, so its first is step {steps[0]}"
        )
        x, y = (x, replace(y, steps=steps)) if x.numbered else (replace(x, steps=steps), y)
    if np.array_equal(x.steps, y.steps):
        return x, y
    _, mine, theirs = np.intersect1d(x.steps, y.steps, assume_unique=True, return_indices=True)
    both = f"{a.name} has {_span(x)}, and {b.name} has {_span(y)}"
    offset = int(x.steps[0] - y.steps[0])
    fixes = [f"--shift-b {offset} if the same steps are numbered otherwise"] * bool(offset)
    if not len(mine):
        fix = f"Pass {', or '.join([*fixes, '--by-order to ignore the numbers'])}."
        raise CannotJudge(f"no step in common: {both}. {fix}{_notes(a)}{_notes(b)}")
    if not partly:
        fix = f"Pass {', or '.join([*fixes, '--common-steps to compare those that both have'])}."
        raise CannotJudge(f"the steps differ: {both}. {fix}{_notes(a)}{_notes(b)}")
    notes.append(f"only the {len(mine):,} common steps are compared: {both}")
    return _with_lone_nan(x, y, mine, theirs)


def align_figure(x: Series, y: Series) -> tuple[Series, Series] | None:
    """An eval may be numbered by the last step before it, or by the steps made."""
    if len(x) == len(y) and (
        not (x.numbered and y.numbered) or (abs(x.steps - y.steps) <= 1).all()
    ):
        return (x, y) if len(x) else None
    _, mine, theirs = np.intersect1d(x.steps, y.steps, return_indices=True)
    return (x.take(mine), y.take(theirs)) if len(mine) else None


def _with_lone_nan(
    x: Series, y: Series, mine: NDArray[np.intp], theirs: NDArray[np.intp]
) -> tuple[Series, Series]:
    """A NaN is a difference even at a step that the other side lacks."""
    spoilt = np.union1d(*(side.steps[~np.isfinite(side.values)] for side in (x, y)))
    lone = np.setdiff1d(spoilt, x.steps[mine])[:1]
    at = np.searchsorted(x.steps[mine], lone)

    def widened(side: Series) -> Series:
        arrays = (side.steps, lone), (side.values, np.nan), (side.rounding, 0)
        steps, values, rounding = (np.insert(array, at, new) for array, new in arrays)
        return Series(steps, values, rounding)

    return widened(x.take(mine)), widened(y.take(theirs))


def _span(series: Series) -> str:
    numbers = f", {series.steps[0]} to {series.steps[-1]}" * series.numbered
    return f"{len(series):,} steps{numbers}"


def _notes(history: History) -> str:
    return "".join(f"\n  {history.name}: {note}" for note in history.notes)
