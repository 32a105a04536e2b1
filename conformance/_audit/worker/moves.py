"""How an optimizer's step moved one parameter, judged in one pass over its pieces."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from conformance._core.audit import Weight
from conformance._core.contract import Array
from conformance._core.coverage import sharp_error
from conformance._core.resident import Device, device_of
from conformance._judge.nearby import rms_of
from conformance._judge.ruling import Ruling, rule_within
from conformance._spec.call import TensorCheck
from conformance._spec.operator_spec import scalar
from conformance._spec.optimizers.check import Update, of_update, update_check
from conformance._spec.optimizers.equations import SGD, Adam
from conformance._spec.optimizers.update import Clipping
from conformance._spec.precision import PRECISIONS
from conformance._spec.rounded import Rounded

_PIECE = 2**15


@dataclass
class Move:
    wrong: TensorCheck | None = None
    resolution: float = 0.0
    due: int = 0
    """The elements that should change."""
    lost: int = 0
    """Those of them that did not."""
    gradient: float = 0.0
    """The size of its largest element."""

    def count(self, xp: Any, old: list[Any], found: Any, expected: Any) -> None:
        due = expected != old[0]
        self.due += int(xp.count_nonzero(due))
        self.lost += int(xp.count_nonzero(due & (found == old[0])))
        self.gradient = max(self.gradient, float(abs(old[1]).max()))


def move_of(weight: Weight, clip: Clipping | None, doubt: float, before: list[Any]) -> Move:
    """`before` has flat copies of the weight, the gradient and the state."""
    now, _, *state = (x.reshape(-1) for x in weight.read())
    move, device = Move(), device_of(now)
    for piece in flat_pieces(now):
        old, new = [x[piece] for x in before], [x[piece] for x in (now, *state)]
        if device and _passes_nearby(move, device, weight, clip, doubt, old, new):
            move.resolution = max(move.resolution, sharp_error(weight.dtype))
            continue
        old, new = [*map(np.asarray, old)], [*map(np.asarray, new)]
        ruling = step_ruling(weight, clip, doubt, old, new)
        if ruling.outcome.fails:
            return replace(move, wrong=ruling.check)
        move.resolution = max(move.resolution, capped_resolution(ruling, weight.dtype))
        move.count(np, old, new[0], ruling.check.expected[0])
    return move


def flat_pieces(flat: Any) -> Iterator[slice]:
    """They fit the cache, or keep a device busy. An update has many arrays in use at a time."""
    size = device.piece // 8 if (device := device_of(flat)) else _PIECE
    return (slice(start, start + size) for start in range(0, flat.size, size))


def capped_resolution(ruling: Ruling, dtype: str) -> float:
    """However wide its tolerance, no error above the limit would have passed."""
    return min(ruling.resolution, sharp_error(dtype)) if ruling.outcome.passes else math.inf


def _updates(weight: Weight, clip: Clipping | None) -> Iterator[Update]:
    """A kernel may round its settings to float32 before it takes 1 - beta."""
    settings = dict(weight.rule or {})
    kind: Any = {"sgd": SGD, "adam": Adam}[settings.pop("name")]
    count = settings.pop("count")
    rounded = {k: scalar(x) if isinstance(x, float) else x for k, x in settings.items()}
    return (Update(kind(**own), count, clip) for own in (settings, rounded))


def _passes_nearby(
    move: Move,
    device: Device,
    weight: Weight,
    clip: Clipping | None,
    doubt: float,
    old: list[Any],
    new: list[Any],
) -> bool:
    """A 16-bit step gets half of what its roundings could do, which the host would allow whole."""
    precision = PRECISIONS[weight.dtype]
    precision = replace(precision, unit=precision.short / 2 or precision.unit)
    old, new = [device.wide(x) for x in old], [device.wide(x) for x in new]
    gradient = old[1] if weight.factor == 1 else old[1] * weight.factor
    given = [old[0], clip(gradient) if clip else gradient, *old[2:]]
    for update in _updates(weight, clip):
        expected = update.optimizer.step(update.count, *given)
        allowed = of_update(precision, update, doubt, given, expected)
        gaps = [abs(x - y) for x, y in zip(new[: 1 + len(update.kept)], expected, strict=False)]
        is_within = all((x - y).max() <= 0 for x, y in zip(gaps, allowed, strict=False))
        if is_within and rms_of(gaps[0]) <= sharp_error(weight.dtype) * rms_of(expected[0]):
            move.count(device.xp, old, new[0], expected[0])
            return True
    return False


def step_ruling(
    weight: Weight, clip: Clipping | None, doubt: float, old: list[Array], new: list[Array]
) -> Ruling:
    old = [old[0], old[1].astype(np.float64) * weight.factor, *old[2:]]
    rulings, precision = [], PRECISIONS[weight.dtype]
    for update in _updates(weight, clip):
        results = new[: 1 + len(update.kept)]
        check = update_check("", update, precision, *old, *results, doubt=doubt)
        if precision.short and check.call:
            given = (Rounded.of(x, weight.dtype) for x in check.call.arguments.values())
            rows = update.optimizer.step(update.count, *given)[: len(results)]
            check = replace(check, allowed=check.allowed + np.array([x.error for x in rows]))
        allowed = np.where(np.isfinite(check.expected), check.allowed, np.inf)
        check = replace(check, allowed=allowed, finite=False)
        rulings.append(rule_within(check, weight.dtype, "the optimizer's bound"))
        if not rulings[-1].outcome.fails:
            return rulings[-1]
    return rulings[0]
