"""What a restart has lost of the run that wrote its checkpoint."""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from conformance._audit.steps.batches import describe_other_batch
from conformance._audit.steps.gaps import floor_of, other_settings
from conformance._audit.worker.recording.record import Arrays, Step
from conformance._core.contract import Array
from conformance._core.coverage import Phase, sharp_error
from conformance._core.text import some
from conformance._core.verdict import Finding
from conformance._judge.steps import norm, share

_NEAR = 0.25
"""Of a step's length: weights that are nearer than this to its end are that step's."""


class Start(NamedTuple):
    step: int
    lost: dict[str, float]
    """The parameters that are not as they were then, with their relative errors."""


def _apart(found: Array, expected: Array) -> float:
    return share(norm(found - expected), norm(expected))


def find_start(restart: Step, steps: Sequence[Step]) -> Start | None:
    """The step that follows the update whose weights most of the restart's are nearest to."""
    best: tuple[int, float, Step] | None = None
    for step in steps:
        names = [
            k for k, x in step.updated.items() if x.shape == restart.weights.get(k, x[:0]).shape
        ]
        moves = {k: norm(step.updated[k] - step.weights[k]) for k in names}
        gaps = {k: norm(restart.weights[k] - step.updated[k]) for k in names}
        votes = sum(gaps[k] < _NEAR * moves[k] for k in names)
        if votes and (not best or (votes, -sum(gaps.values())) > best[:2]):
            best = votes, -sum(gaps.values()), step
    if not best:
        return None
    step = best[2]
    errors = {
        k: _apart(restart.weights[k], x) for k, x in step.updated.items() if k in restart.weights
    }
    return Start(step.number + 1, {k: x for k, x in errors.items() if x > floor_of("float64")})


def lost_weights(start: Start) -> Iterator[Finding]:
    for name, error in list(start.lost.items())[:1]:
        cause = f"the restart has lost weights, or has them rounded: {some(start.lost, 4)}"
        yield Finding(
            step=start.step, phase="forward", where=name, error=error, allowed=0.0, cause=cause
        )


def lost_state(restart: Step, unbroken: Step, parted: bool, dtype: str) -> Iterator[Finding]:
    """`parted` says whether the gradients or updates differ in this step. A generator's state and
    the batch's values count only then."""
    limit = sharp_error(dtype)

    def finding(phase: Phase, where: str, cause: str, error: float = math.inf) -> Finding:
        allowed, cause = limit if math.isfinite(error) else 0.0, f"the restart has lost {cause}"
        return Finding(
            step=unbroken.number,
            phase=phase,
            where=where,
            error=error,
            allowed=allowed,
            cause=cause,
        )

    redraws = parted and restart.draws != unbroken.draws and len(set(unbroken.draws)) > 1
    if parted and (batch := describe_other_batch([restart], unbroken, floor_of(dtype))):
        yield finding("forward", "the batch", f"its place in the data: {batch}")
    if redraws:
        yield finding(
            "forward", "the generators", "the generators' state, so it draws other numbers"
        )
    buffers = _far(
        {k: x for k, x in restart.start.items() if k not in restart.sizes}, unbroken.start, limit
    )
    # A restart may load its checkpoint only after its first call.
    was_loaded = not _far(restart.weights, restart.start, limit)
    for name, error in list(buffers.items())[:1] if was_loaded else ():
        yield finding("forward", name, f"buffers or frozen weights: {some(buffers, 4)}", error)
    if not math.isclose(restart.unscaling, unbroken.unscaling):
        scales = 1 / restart.unscaling, 1 / unbroken.unscaling
        yield finding(
            "backward", "the loss scale", "the loss scale: it is {:g}, and was {:g}".format(*scales)
        )
    yield from (finding("update", *x) for x in _of_optimizer(restart, unbroken))


def _far(found: Arrays, expected: Mapping[str, Array], limit: float) -> dict[str, float]:
    both = (k for k, x in found.items() if k in expected and x.shape == expected[k].shape)
    errors = {k: _apart(found[k], expected[k]) for k in both}
    return {k: x for k, x in errors.items() if x > limit}


def _of_optimizer(restart: Step, unbroken: Step) -> Iterator[tuple[str, str]]:
    """Each with the first parameter that shows it."""
    texts: dict[str, tuple[str, str]] = {}
    for name, parts in unbroken.state.items():
        mine, counts = (
            restart.state.get(name, ()),
            [x.counts.get(name) for x in (restart, unbroken)],
        )
        # A parameter whose gradient is only rounding has a state that no two runs share.
        if any(not norm(a) and norm(b) for a, b in zip(mine, parts, strict=False)):
            texts.setdefault("state", (name, "the optimizer's state: it starts from zero"))
        elif None not in counts and counts[0] != counts[1]:
            text = "the optimizer's state: it has counted {} updates, and not {}".format(*counts)
            texts.setdefault("state", (name, text))
        if settings := other_settings(restart.settings.get(name), unbroken.settings.get(name)):
            what = "the schedule" if "learning rate" in settings else "the optimizer's settings"
            settings = settings.replace("trusted command", "unbroken run")
            texts.setdefault("settings", (name, f"{what}: {settings}"))
    yield from texts.values()
