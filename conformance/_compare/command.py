"""`conformance compare`: two sides, their steps matched, and their losses judged."""

from dataclasses import dataclass

import numpy as np

from conformance._compare.align import align, align_figure, onto_recipe, shift_steps
from conformance._compare.bounds import within_envelope, within_tolerance, without_cut_line
from conformance._compare.outcome import Comparison, GoldenLosses, SeriesPair, Side, Tolerance
from conformance._compare.sides import (
    implied_golden,
    open_golden,
    open_side,
    own_verdicts,
    parameter_difference,
)
from conformance._core.coverage import Coverage, Covered, best, worst
from conformance._core.errors import CannotJudge
from conformance._io.logs import patterns
from conformance._io.logs.history import FIGURES
from conformance._training.checker import Checker

RTOL, ATOL = 1e-5, 0.0
"""Any absolute tolerance would pass all losses that are small enough."""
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
class CompareRequest:
    sources: tuple[str, str]
    losses: tuple[str, str] = ("", "")
    """Each side's name for its training loss."""
    patterns: tuple[str, str] = ("", "")
    """Each side's regular expression for its lines."""
    shifts: tuple[int, int] = (0, 0)
    recipe: str | None = None
    dtype: str | None = None
    rtol: float | None = None
    atol: float | None = None
    common_steps: bool = False
    by_order: bool = False


def compare(checker: Checker, question: CompareRequest) -> Comparison:
    a, b = sides = _open_sides(checker, question)
    golden_losses = _golden_losses(checker, question, a, b)
    verdicts = [verdict for side in sides for verdict in own_verdicts(checker, side, golden_losses)]
    # A log that ends early in a NaN differs, whatever its length.
    partly = question.common_steps or any(x.history.not_finite for x in sides)
    for side, shift in zip(sides, question.shifts, strict=True):
        shift_steps(side.history, shift)
        if golden_losses and not side.info and not side.golden_losses:
            onto_recipe(side.history, golden_losses, partly)
    notes = [
        f"{x}: {note}" for x, side in zip("AB", sides, strict=True) for note in side.history.notes
    ]
    # A golden covers only the first steps of a long run.
    partly = partly or bool((a.golden_losses and b.info) or (b.golden_losses and a.info))
    x, y = align(a.history, b.history, partly, notes)
    if golden_losses:
        tolerance, losses = within_envelope(golden_losses, question.dtype, a, b, x, y, notes)
    else:
        rtol, atol = question.rtol, question.atol
        tolerance = Tolerance(
            rtol=RTOL if rtol is None else rtol, atol=ATOL if atol is None else atol
        )
        losses = within_tolerance(x, y, tolerance)
    losses = without_cut_line(losses, a, b, question.common_steps, notes)
    tracks = {}
    for name in (x for x in FIGURES if x in a.history.figures and x in b.history.figures):
        if pair := align_figure(a.history.figures[name], b.history.figures[name]):
            judged = name == "validation loss" and not golden_losses
            tracks[name] = (
                within_tolerance(*pair, tolerance) if judged else SeriesPair.unjudged(*pair)
            )
        else:
            notes.append(f"the two sides' {name} has no step in common, and is left out")
    comparison = Comparison(
        histories=(a.history, b.history),
        infos=(a.info, b.info),
        tolerance=tolerance,
        losses=losses,
        tracks=tracks,
        parameter_difference=parameter_difference(a, b),
        verdicts=verdicts,
        notes=notes,
        coverage=_coverage(sides, losses),
    )
    _qualify(comparison, a, b)
    return comparison


def _open_sides(checker: Checker, question: CompareRequest) -> list[Side]:
    """One pattern for both sides need only fit one of them."""
    given = list(zip(question.sources, question.losses, question.patterns, strict=True))
    sides = [open_side(checker, x, loss, question.by_order, pattern) for x, loss, pattern in given]
    for pattern in filter(None, question.patterns):
        own = [x.history for x, y in zip(sides, question.patterns, strict=True) if y == pattern]
        if not any(history.source.startswith(patterns.FORMAT) for history in own):
            raise patterns.unmatched(" or ".join(history.name for history in own))
    return sides


def _coverage(sides: list[Side], losses: SeriesPair) -> Coverage:
    """A golden is right by definition. Of a log, or a run that was not judged, only losses show."""
    own = Covered(loose=len(losses.a), check="compare", why="only the losses were compared")
    others = [side for side in sides if not side.golden_losses] or sides
    judged = ([{"forward": own}, *(x.coverage for x in side.verdicts)] for side in others)
    return worst(map(best, judged))


def _golden_losses(
    checker: Checker, question: CompareRequest, a: Side, b: Side
) -> GoldenLosses | None:
    by_hand = question.rtol is not None or question.atol is not None
    if question.recipe and (by_hand or a.golden_losses or b.golden_losses):
        raise CannotJudge(
            "--recipe goes with neither --rtol, --atol nor a golden as a side. Drop one."
        )
    found = a.golden_losses or b.golden_losses
    if question.recipe:
        found = open_golden(checker, question.recipe)
    elif not found and not by_hand:
        found = implied_golden(checker, a, b)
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


def _qualify(comparison: Comparison, a: Side, b: Side) -> None:
    """Say what the verdict is worth, or refuse one that is worth nothing."""
    losses, notes = comparison.losses, comparison.notes
    if a.info and b.info and a.info.inputs_digest != b.info.inputs_digest:
        notes.append("the two runs did not have the same weights and batches")
    coarse = min(a.history, b.history, key=lambda history: history.significant)
    if comparison.conforms and not coarse.significant and comparison.tolerance.atol <= 0:
        raise CannotJudge(
            f"every loss of {coarse.name} is printed as zero, which could hide any difference. "
            "Print more digits, or pass --atol."
        )
    if comparison.conforms and (losses.difference > losses.allowed).any():
        if coarse.significant < _FEWEST_DIGITS:
            raise CannotJudge(
                f"{coarse.name} has only {coarse.significant} significant digits, which could hide "
                f"a difference of {losses.difference.max():.1g}. Print more, or pass --atol."
            )
        notes.append(f"the printed digits allow up to {losses.rounding.max():.1e} more")
        sizes = np.maximum(np.abs(losses.a.values), np.abs(losses.b.values))
        if blunt := int((losses.rounding > 10.0 ** (1 - _FEWEST_DIGITS) * sizes).sum()):
            notes.append(f"at {blunt:,} of the steps, they could hide a difference of over 1%")
    if comparison.tolerance.recipe or comparison.conforms:
        if not all(side.golden_losses or side.judged for side in (a, b)):
            notes.append(_LOSSES_PROVE_LITTLE)
    elif (
        comparison.findings and not comparison.findings[0].cause and not comparison.looks_like_drift
    ):
        notes.append(_DRIFT)
