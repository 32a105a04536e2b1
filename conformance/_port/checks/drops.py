"""Judging where and how much a port drops, from what each mask does in both models."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from conformance._core.contract import Array
from conformance._core.coverage import sharp_error
from conformance._core.verdict import Finding
from conformance._port.checks.coverage import describe_tensor
from conformance._port.files.drops import Drop, Drops, Probe
from conformance._port.worker.effects import FAINT
from conformance._spec.causes.fit import number

RATE_TOLERANCE = 1e-4
"""A rate that was typed with four decimals, such as 0.0333, is the same rate."""
_SHARP = sharp_error("float32")
_MARGIN = 4
"""Over a measured error, of which a sketch gives only an estimate."""
Follow = Callable[[int, Probe, bool], Probe]
"""Repeats a trusted probe in that draw of the port: at the same index, or by a search."""


@dataclass
class DropJudgement:
    findings: list[Finding] = field(default_factory=list)
    doubts: list[str] = field(default_factory=list)
    crossed: list[str] = field(default_factory=list)
    """The trusted points before which only one of two like masks acts."""


def same_rate(a: float | None, b: float | None) -> bool:
    return a is b if a is None or b is None else abs(a - b) <= RATE_TOLERANCE


def rate_finding(drop: Drop, rate: float, pair: str, context: str = "") -> Finding:
    """For a mask of the port's, whose trusted `pair` has that rate."""
    assert drop.rate is not None
    cause = (
        f"it drops at a rate of {_rate(drop.rate)}; its pair, {place_of(pair)}, at {_rate(rate)}"
    )
    if same_rate(drop.rate, 1 - rate):
        cause += "; the share to keep may have been taken for the share to drop"
    return drop_finding(place_of(drop.module), cause, context, abs(drop.rate - rate))


def drop_finding(where: str, cause: str, context: str = "", gap: float = math.inf) -> Finding:
    """`gap` is between two rates, if that is what differs."""
    allowed = RATE_TOLERANCE if math.isfinite(gap) else 0
    context = ", ".join(filter(None, ("in training", context)))
    return Finding(
        step=0,
        phase="forward",
        where=where,
        error=gap,
        allowed=allowed,
        cause=cause,
        context=context,
    )


def unread_doubts(side: Drops, whose: str) -> list[str]:
    return [f"in {whose} {x or 'model'}, {why}" for x, why in side.unread.items()]


def place_of(module: str) -> str:
    return module or "the model"


def disagreeing(a: Array, b: Array, slack: Any = 0.0) -> Any:
    """For each row of two effects, whether they are further apart than rounding explains."""
    rounding = FAINT * np.sqrt(np.maximum(a[..., -1], b[..., -1])) + slack
    return _size(a - b) > _SHARP * np.maximum(_size(a), _size(b)) + _MARGIN * rounding


class DropComparison:
    """`names` has the port's name for each point."""

    def __init__(self, mine: Drops, theirs: Drops, names: list[str], follow: Follow) -> None:
        self._mine, self._theirs, self._names, self._follow = mine, theirs, names, follow
        self._gaps = _size(mine.idle - theirs.idle)
        self._comparable = ~disagreeing(mine.idle, theirs.idle)
        """The points at which the models agree when nothing random runs."""
        self._spoilt = np.zeros(len(names), bool)
        """The points that a fault which is already reported reaches."""
        self._own, self._others = list(mine.drops), list(theirs.drops)
        """Those that have no pair yet."""
        self._result = DropJudgement()

    def judge(self) -> DropJudgement:
        pairs, result = self._pair(), self._result
        result.doubts += unread_doubts(self._mine, "your") + unread_doubts(
            self._theirs, "the trusted"
        )
        for own, other in pairs:
            if not same_rate(own.rate, other.rate):
                assert other.rate is not None
                self._report(rate_finding(own, other.rate, other.module, self._at(own)), own, other)
        self._judge_unpaired()
        for own, other in pairs:
            if same_rate(own.rate, other.rate) and _reach(own) != _reach(other):
                self._judge_moved(own, other)
        for own, other in pairs:
            self._judge_effects(own, other, [x for x, _ in pairs])
        wrong = self._wrong(self._mine.kept, self._theirs.kept) & ~self._spoilt
        if wrong.any() and not result.doubts:
            cause = (
                "it agrees with the random modules in eval, but not when they train and keep all"
            )
            result.findings.append(drop_finding(self._point(int(wrong.argmax())), cause))
        return result

    def _pair(self) -> list[tuple[Drop, Drop]]:
        """By the most that two draws have in common. They come in the port's order."""

        def reach(a: Drop, b: Drop) -> bool:
            return _reach(a) == _reach(b)

        def rate(a: Drop, b: Drop) -> bool:
            return same_rate(a.rate, b.rate)

        def count(a: Drop, b: Drop) -> bool:
            return a.count == b.count

        pairs = [*self._take(rate, count, self._acts_alike)]
        self._take_divided()
        self._take_repeated()
        for tests in (
            (rate, self._acts_alike),
            (rate, count, reach),
            (count, reach),
            (rate, reach),
            (rate, self._is_near),
            (reach,),
        ):
            pairs += self._take(*tests)
        return sorted(pairs, key=lambda pair: self._index(pair[0]))

    def _take(self, *tests: Callable[[Drop, Drop], bool]) -> Iterator[tuple[Drop, Drop]]:
        for own in list(self._own):
            alike = (x for x in self._others if (x.rate is None) == (own.rate is None))
            if other := next((x for x in alike if all(test(own, x) for test in tests)), None):
                self._remove([own, other])
                yield own, other

    def _take_divided(self) -> None:
        """One model may draw a mask in pieces, as for each head, that the other draws whole."""
        kept_wrong = self._wrong(self._mine.kept, self._theirs.kept) | ~self._comparable
        for rate in [x.rate for x in self._own if x.rate is not None]:
            sides = [[x for x in y if same_rate(x.rate, rate)] for y in (self._own, self._others)]
            own, other = (self._reached(*side) for side in sides)
            counts = {sum(x.count for x in side) for side in sides}
            alike = len(counts) == 1 and np.array_equal(own, other) and not kept_wrong[own].any()
            if alike and len(sides[0]) != len(sides[1]):
                self._remove([*sides[0], *sides[1]])

    def _take_repeated(self) -> None:
        """Two like masks in a row are one, which keeps the product of their shares."""
        for first in [x for x in self._own if x.rate is not None]:
            sides = [
                [x for x in side if x.count == first.count and self._acts_alike(x, first)]
                for side in (self._own, self._others)
            ]
            shares = [math.prod(1 - (x.rate or 0) for x in side) for side in sides]
            if len(sides[0]) != len(sides[1]) and all(sides) and same_rate(*shares):
                self._remove([*sides[0], *sides[1]])

    def _acts_alike(self, a: Drop, b: Drop) -> bool:
        """If both drop everything."""
        return _reach(a) == _reach(b) and not self._wrong(a.effect, b.effect).any()

    def _remove(self, drops: list[Drop]) -> None:
        taken = set(map(id, drops))
        self._own = [x for x in self._own if id(x) not in taken]
        self._others = [x for x in self._others if id(x) not in taken]

    def _is_near(self, own: Drop, other: Drop) -> bool:
        """Whether no trusted mask of its rate, paired or not, acts nearer to it."""
        distances = [
            abs(_reach(x) - _reach(own)) for x in self._others if same_rate(x.rate, own.rate)
        ]
        return abs(_reach(other) - _reach(own)) == min(distances)

    def _judge_unpaired(self) -> None:
        """What one model does with a mask, the other may do in a way that was not measured."""
        for side, other, left, prefix, whose in (
            (self._mine, self._theirs, self._own, "", "the trusted"),
            (self._theirs, self._mine, self._others, "the trusted ", "your"),
        ):
            draws = bool(other.drops or other.unread)
            noisy = other.unread or any(x.rate is None for x in (*self._own, *self._others))
            for drop in left:
                where = prefix + drop.module if drop.module else f"{prefix or 'the '}model"
                if draws and (noisy or drop.rate is None):
                    self._result.doubts.append(f"no draw in {whose} model acts as that in {where}")
                    self._spoilt |= self._reached(drop)
                elif drop.rate is None:
                    cause = f"it adds noise, and nothing in {whose} model does"
                    self._report(drop_finding(where, cause, self._at(drop)), drop)
                else:
                    cause = f"it drops at a rate of {_rate(drop.rate)}; {whose} model, there, at 0"
                    self._report(drop_finding(where, cause, self._at(drop), drop.rate), drop)
            for module in () if draws else list(side.unread)[:1]:
                cause = f"it draws random numbers, and nothing in {whose} model does"
                self._report(drop_finding(prefix + (module or "model"), cause))

    def _judge_moved(self, own: Drop, other: Drop) -> None:
        reaches = _reach(own), _reach(other)
        if self._is_blocked(own, other, reaches):
            return
        self._result.crossed.append(self._theirs.points[min(reaches)])
        cause = f"{_alike_but(own, other)} elsewhere: that one reaches {self._point(reaches[1])}"
        self._report(drop_finding(place_of(own.module), cause, self._at(own)), own, other)

    def _judge_effects(self, own: Drop, other: Drop, paired: list[Drop]) -> None:
        if self._is_blocked(own, other, (_reach(own), _reach(other))):
            return
        wrong = self._wrong(own.effect, other.effect) & ~self._spoilt
        if wrong.any() and own.rate is None:
            self._result.doubts.append(f"the noise in {place_of(own.module)} is not its pair's")
        elif wrong.any():
            point = int(wrong.argmax())
            cause = self._effect_cause(own, other, point)
            rivals = [x.module for x in paired if x is not own and _reach(x) == _reach(own)]
            if rivals := [x for x in dict.fromkeys(rivals) if x != own.module]:
                cause += (
                    f"; or the fault is in {', '.join(map(place_of, rivals))}, on the same path"
                )
            self._report(drop_finding(place_of(own.module), cause, self._at(own)), own, other)
        elif own.rate is not None:
            self._judge_grain(own, other)

    def _effect_cause(self, own: Drop, other: Drop, point: int) -> str:
        start = _alike_but(own, other)
        a, b = own.effect[point], other.effect[point]
        factor = float(a[:-1] @ b[:-1] / (b[:-1] @ b[:-1] or math.inf))
        if not factor or disagreeing(a, np.append(factor * b[:-1], b[-1])):
            return f"{start} elsewhere or with another scale: they differ at {self._point(point)}"
        unscaled = own.rate is not None and abs(factor - (1 - own.rate)) <= _SHARP
        hint = "; it is not divided by 1 - rate" if unscaled else ""
        return f"{start} what it keeps is {number(factor, 4)} times as large{hint}"

    def _judge_grain(self, own: Drop, other: Drop) -> None:
        """Whether one number of each mask decides the same unit: an element, channel or sample."""
        where = place_of(own.module)
        if not other.probes and own.count != other.count:
            self._result.doubts.append(f"one element of the mask in {where} is too faint to judge")
        for probe in other.probes:
            if not (found := self._unlike_probe(own, other, probe)):
                continue
            axes = ([size > 1 for size in x.extent] for x in (found, probe))
            if own.count == other.count and next(axes) == next(axes):
                self._result.doubts.append(f"the mask in {where} falls otherwise than its pair's")
            else:
                cause = (
                    f"{_alike_but(own, other)} other units: its mask is {own.shape}, and one "
                    f"number moves {found.extent} of {self._point(probe.point)}; its pair's is "
                    f"{other.shape}, and one moves {probe.extent}"
                )
                self._result.findings.append(drop_finding(where, cause, self._at(own)))
            return

    def _unlike_probe(self, own: Drop, other: Drop, probe: Probe) -> Probe | None:
        """None if an element of the port's mask acts as the probe's. It may have another index."""
        for search in (False, True) if own.count == other.count else (True,):
            found = self._follow(self._index(own), probe, search)
            if not (self._wrong(found.effect, probe.effect) & ~self._spoilt).any():
                return None
        return found

    def _is_blocked(self, own: Drop, other: Drop, reaches: tuple[int, int]) -> bool:
        """Whether their effects cannot be compared. Unless a fault explains that, it is a doubt."""
        if self._mine.unread or self._theirs.unread or not same_rate(own.rate, other.rate):
            return True
        visible = [x for x in reaches if x < len(self._names)]
        if self._spoilt[visible].any():
            return True
        if len(visible) == 2 and self._comparable[visible].all():
            return False
        why = "the models differ there without dropout" if len(visible) == 2 else "it is too faint"
        self._result.doubts.append(f"the effect of {place_of(own.module)} is unknown, as {why}")
        self._spoilt |= self._reached(own, other)
        return True

    def _report(self, finding: Finding, *drops: Drop) -> None:
        self._result.findings.append(finding)
        self._spoilt |= self._reached(*drops)

    def _wrong(self, a: Array, b: Array) -> Any:
        return disagreeing(a, b, self._gaps) & self._comparable

    def _reached(self, *drops: Drop) -> Any:
        return np.any([np.zeros(len(self._names)), *(x.effect[:, -1] for x in drops)], axis=0)

    def _index(self, drop: Drop) -> int:
        return next(i for i, x in enumerate(self._mine.drops) if x is drop)

    def _point(self, index: int) -> str:
        text = describe_tensor(self._names[index])
        return text if text.startswith("the ") else f"the {text}"

    def _at(self, drop: Drop) -> str:
        parts = [f"after {drop.after}"] if drop.after else []
        if (reach := _reach(drop)) < len(self._names):
            parts.append(f"reaching {self._point(reach)}")
        return ", ".join(parts)


def _alike_but(own: Drop, other: Drop) -> str:
    does = "adds noise" if own.rate is None else f"drops at a rate of {_rate(own.rate)}"
    return f"it {does}, as its pair, {place_of(other.module)}, does; but"


def _reach(drop: Drop) -> int:
    """The first point that it changes, or the number of points if it changes none visibly."""
    return int(np.append(drop.effect[:, -1], 1).nonzero()[0][0])


def _size(effect: Array) -> Any:
    return np.linalg.norm(effect[..., :-1], axis=-1)


def _rate(rate: float) -> str:
    return f"{round(rate, 4):g}"
