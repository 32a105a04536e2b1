"""How far apart two sides' losses may be."""

import numpy as np

from conformance._compare.outcome import GoldenLosses, SeriesPair, Side, Tolerance
from conformance._core.errors import CannotJudge
from conformance._io.logs.steps import Series
from conformance._judge.noise import METHODS
from conformance._training.checks.envelope import MEANINGFUL_LOSS_BOUND


def within_tolerance(x: Series, y: Series, tolerance: Tolerance) -> SeriesPair:
    size = np.minimum(np.abs(x.values), np.abs(y.values))
    with np.errstate(invalid="ignore"):
        return SeriesPair(x, y, tolerance.atol + tolerance.rtol * size)


def within_envelope(
    golden: GoldenLosses,
    dtype: str | None,
    a: Side,
    b: Side,
    x: Series,
    y: Series,
    notes: list[str],
) -> tuple[Tolerance, SeriesPair]:
    dtypes = {
        side.info.dtype if side.info else dtype or "float32"
        for side in (a, b)
        if not side.golden_losses
    }
    dtype = max(dtypes, key=lambda x: METHODS.get(x, METHODS["float32"]).noise, default="float64")
    if dtype not in golden.bounds:
        raise CannotJudge(
            f"the golden of {golden.name} has no bounds for {dtype}. Add them: run the suite "
            f"with `--precision {dtype} --update-golden`."
        )
    bounds = np.array(golden.bounds[dtype])
    inside = (x.steps >= 0) & (x.steps < len(bounds))
    steps = x.steps[inside]
    if not (sharp := bounds[steps] < MEANINGFUL_LOSS_BOUND).any():
        raise CannotJudge(
            f"{golden.name}'s envelope proves nothing at these steps. Compare from step 0 on."
        )
    if not sharp.all():
        notes.append(f"from step {steps[~sharp][0]} on, the envelope is too wide to prove anything")
    if not inside.all():
        notes.append(f"only the first {len(bounds)} steps have an envelope, and are judged")
    # A listed divergence that only one side has is allowed for, exactly.
    first, second = (golden.expected(side.conventions)[steps] for side in (a, b))
    size = np.minimum(np.abs(x.values), np.abs(y.values))[inside]
    if a.golden_losses or b.golden_losses:
        size = np.abs((x if a.golden_losses else y).values[inside])
    allowed = np.full(len(x), np.inf)
    allowed[inside] = bounds[steps] * size + np.abs(first - second)
    return Tolerance(recipe=golden.name, dtype=dtype), SeriesPair(x, y, allowed)


def without_cut_line(
    track: SeriesPair, a: Side, b: Side, may_drop: bool, notes: list[str]
) -> SeriesPair:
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
