"""`conformance compare`: two sides, their steps matched, and their losses judged."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from conformance._checker import Checker
from conformance._comparison import figures
from conformance._comparison.align import align, align_figure, onto_recipe, shifted
from conformance._comparison.outcome import Comparison, Tolerance, Track
from conformance._comparison.sides import (
    Side,
    Yardstick,
    implied_yardstick,
    open_side,
    own_verdicts,
)
from conformance._comparison.sides import open_yardstick as open_yardstick
from conformance._errors import CannotJudge
from conformance._judge.envelope import MEANINGFUL_LOSS_BOUND
from conformance._logs.steps import Series

RTOL, ATOL = 1e-5, 1e-8
_FEWEST_DIGITS = 3
_LOSSES_PROVE_LITTLE = (
    "Losses alone prove little: many faults, such as a dropped weight decay, move them less than "
    "rounding does. `conformance diagnose` judges every tensor."
)
_DRIFT = (
    "Without a recipe's envelope this does not tell a bug from rounding: two right float32 runs "
    "drift apart within a few steps. Pass --recipe, or train with `conformance run --replay-every`."
)


@dataclass(frozen=True, kw_only=True)
class Question:
    sources: tuple[str, str]
    losses: tuple[str, str] = ("", "")
    """Each side's name for its training loss."""
    shifts: tuple[int, int] = (0, 0)
    recipe: str | None = None
    dtype: str | None = None
    rtol: float | None = None
    atol: float | None = None
    common_steps: bool = False
    by_order: bool = False


def compare(checker: Checker, question: Question) -> Comparison:
    a, b = sides = [
        open_side(checker, source, loss, question.by_order)
        for source, loss in zip(question.sources, question.losses, strict=True)
    ]
    yardstick = _yardstick(checker, question, a, b)
    verdicts = [verdict for side in sides for verdict in own_verdicts(checker, side, yardstick)]
    for side, shift in zip(sides, question.shifts, strict=True):
        shifted(side.history, shift)
        if yardstick and not side.info and not side.yardstick:
            onto_recipe(side.history, yardstick, question.common_steps)
    notes = [
        f"{x}: {note}" for x, side in zip("AB", sides, strict=True) for note in side.history.notes
    ]
    # A golden covers only the opening of a long run.
    partly = question.common_steps or bool((a.yardstick and b.info) or (b.yardstick and a.info))
    x, y = align(a.history, b.history, partly, notes)
    if yardstick:
        tolerance, losses = _within_envelope(yardstick, question.dtype, a, b, x, y, notes)
    else:
        rtol, atol = question.rtol, question.atol
        tolerance = Tolerance(
            rtol=RTOL if rtol is None else rtol, atol=ATOL if atol is None else atol
        )
        losses = _within_tolerance(x, y, tolerance)
    losses = _without_cut_line(losses, a, b, question.common_steps, notes)
    tracks = {}
    for name in (x for x in figures.TRACKED if x in a.history.figures and x in b.history.figures):
        if pair := align_figure(a.history.figures[name], b.history.figures[name]):
            judged = name == "validation loss" and not yardstick
            tracks[name] = _within_tolerance(*pair, tolerance) if judged else Track.unjudged(*pair)
        else:
            notes.append(f"the two sides' {name} has no step in common, and is left out")
    comparison = Comparison(
        histories=(a.history, b.history),
        infos=(a.info, b.info),
        tolerance=tolerance,
        losses=losses,
        tracks=tracks,
        parameter_difference=figures.parameter_difference(a, b),
        verdicts=verdicts,
        notes=notes,
    )
    _qualify(comparison, a, b)
    return comparison


def _yardstick(checker: Checker, question: Question, a: Side, b: Side) -> Yardstick | None:
    by_hand = question.rtol is not None or question.atol is not None
    if question.recipe and (by_hand or a.yardstick or b.yardstick):
        raise CannotJudge(
            "--recipe goes with neither --rtol, --atol nor a golden as a side. Drop one."
        )
    found = a.yardstick or b.yardstick
    if question.recipe:
        found = open_yardstick(checker, question.recipe)
    elif not found and not by_hand:
        found = implied_yardstick(checker, a, b)
    for side in (a, b):
        if (
            found
            and side.info
            and (side.info.recipe_digest, side.info.inputs_digest) != found.digests
        ):
            raise CannotJudge(
                f"{side.history.name} was not made from the recipe and inputs of {found.name}'s "
                "golden. Compare it with another run, or repeat it with that golden's --golden-dir."
            )
    return None if by_hand else found


def _within_tolerance(x: Series, y: Series, tolerance: Tolerance) -> Track:
    size = np.minimum(np.abs(x.values), np.abs(y.values))
    with np.errstate(invalid="ignore"):
        return Track(x, y, tolerance.atol + tolerance.rtol * size)


def _within_envelope(
    yardstick: Yardstick,
    dtype: str | None,
    a: Side,
    b: Side,
    x: Series,
    y: Series,
    notes: list[str],
) -> tuple[Tolerance, Track]:
    dtypes = {
        side.info.dtype if side.info else dtype or "float32"
        for side in (a, b)
        if not side.yardstick
    }
    dtype = "float32" if "float32" in dtypes else "float64"
    bounds = np.array(yardstick.bounds[dtype])
    inside = (x.steps >= 0) & (x.steps < len(bounds))
    steps = x.steps[inside]
    if not (sharp := bounds[steps] < MEANINGFUL_LOSS_BOUND).any():
        raise CannotJudge(
            f"{yardstick.name}'s envelope proves nothing at these steps. Compare from step 0 on."
        )
    if not sharp.all():
        notes.append(f"from step {steps[~sharp][0]} on, the envelope is too wide to prove anything")
    if not inside.all():
        notes.append(f"only the first {len(bounds)} steps have an envelope, and are judged")
    # A listed divergence that only one side has is allowed for, exactly.
    first, second = (yardstick.expected(side.conventions)[steps] for side in (a, b))
    size = np.minimum(np.abs(x.values), np.abs(y.values))[inside]
    if a.yardstick or b.yardstick:
        size = np.abs((x if a.yardstick else y).values[inside])
    allowed = np.full(len(x), np.inf)
    allowed[inside] = bounds[steps] * size + np.abs(first - second)
    return Tolerance(recipe=yardstick.name, dtype=dtype), Track(x, y, allowed)


def _without_cut_line(track: Track, a: Side, b: Side, may_drop: bool, notes: list[str]) -> Track:
    """A last loss that lacks digits, and differs by no more than those, is no difference."""
    for side in (a, b):
        history, digit = side.history, side.history.last_digit
        own = history.losses.values[-1]
        at_end = own in (track.a.values[-1], track.b.values[-1]) and len(track.a) > 1
        if digit and at_end and track.outside[-1] and (track.difference[-1] < digit or digit == 1):
            problem = f"the last line of {history.name} seems to be cut off, at {own:g}"
            if track.outside[:-1].any() or may_drop:
                notes.append(f"{problem}, and was left out")
                return track.take(slice(-1))
            raise CannotJudge(
                f"{problem}. Pass --common-steps to leave it out; or, if it is whole, end the line."
            )
    return track


def _qualify(comparison: Comparison, a: Side, b: Side) -> None:
    """Say what the verdict is worth, or refuse one that is worth nothing."""
    losses, notes = comparison.losses, comparison.notes
    if a.info and b.info and a.info.inputs_digest != b.info.inputs_digest:
        notes.append("the two runs did not have the same weights and batches")
    if comparison.conforms and (losses.difference > losses.allowed).any():
        coarse = min(a.history, b.history, key=lambda history: history.significant)
        if coarse.significant < _FEWEST_DIGITS:
            raise CannotJudge(
                f"{coarse.name} has only {coarse.significant} significant digits, which could hide "
                f"a difference of {losses.difference.max():.1g}. Print more, or pass --atol."
            )
        notes.append(f"the printed digits allow up to {losses.rounding.max():.1e} more")
    if comparison.tolerance.recipe or comparison.conforms:
        if not all(side.yardstick or side.judged for side in (a, b)):
            notes.append(_LOSSES_PROVE_LITTLE)
    elif (
        comparison.findings and not comparison.findings[0].cause and not comparison.looks_like_drift
    ):
        notes.append(_DRIFT)
