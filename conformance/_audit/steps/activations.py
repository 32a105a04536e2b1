"""The first module at which a script parts from the trusted command, forward or backward.

It only places a difference that the parameters' gradients have shown.
"""

import math
from collections.abc import Mapping, Sequence
from itertools import takewhile
from typing import Any, NamedTuple

import numpy as np

from conformance._audit.steps.gaps import floor_of
from conformance._audit.worker.recording import moments
from conformance._audit.worker.recording.moments import COUNT, SQUARES
from conformance._audit.worker.recording.record import Step
from conformance._audit.worker.recording.weights import is_within
from conformance._core.contract import Array
from conformance._core.coverage import Phase
from conformance._core.text import some, times
from conformance._core.verdict import Finding
from conformance._judge.noise import METHODS
from conformance._judge.steps import share
from conformance._spec.precision import PRECISIONS

_LEAP = 8
_MADE_UP_FOR = 1000
"""A difference that shrinks so much by the end of an enclosing module is no error in it."""


class Match(NamedTuple):
    error: float
    of_shares: float = math.inf
    """The error if the ranks' values are shares that are yet to be summed."""
    factor: float = 1.0
    after_factor: float = math.inf
    """The error without that factor."""


class Parting(NamedTuple):
    finding: Finding
    line: str
    is_explained: bool
    """Its cause accounts for the numbers."""


def joined(ranks: Sequence[Array | None]) -> Array | None:
    """Of ranks with equal values, one counts."""
    distinct: list[Array] = []
    for x in (x for x in ranks if x is not None):
        if not any(x[COUNT] == y[COUNT] and np.allclose(x, y, 1e-9, 0) for y in distinct):
            distinct.append(x)
    return np.sum(distinct, axis=0) if distinct else None


def compare(found: Array, expected: Array) -> Match | None:
    """None unless it has as many elements, or as many several times over."""
    copies = found[COUNT] / expected[COUNT]
    if copies % 1 or not (math.isfinite(expected[SQUARES]) and math.isfinite(found[SQUARES])):
        return None
    mean = found / copies
    by_column = bool(mean[moments.ROWS] == expected[moments.ROWS])
    of_shares = moments.distance_of_sums(found, expected, by_column) if copies > 1 else math.inf
    factor = moments.ratio(mean, expected)
    rest = moments.distance(moments.scaled(mean, 1 / factor), expected) if factor else math.inf
    return Match(moments.distance(mean, expected), of_shares, factor, rest)


class _Pass:
    """The points of one direction that can be compared, in the order in which it reaches them."""

    def __init__(
        self, key: str, ranks: Sequence[Step], trusted: Step, noises: Sequence[Any], dtype: str
    ) -> None:
        self.is_forward, self.expected = key == "values", getattr(trusted, key)
        self.matches, self.allowed = dict[str, Match](), dict[str, float]()
        self._modules = trusted.modules
        self._rounding = PRECISIONS[dtype].short or PRECISIONS[dtype].few
        scale = 1.0 if self.is_forward else None
        for point in list(self.expected)[:: 1 if self.is_forward else -1]:
            found = joined([getattr(x, key).get(point) for x in ranks])
            if found is None or not (match := compare(found, self.expected[point])):
                continue
            # The loss of a rank or a micro-batch may have any scale.
            scale = scale or (match.factor if math.isfinite(match.factor) else None)
            if match := compare(moments.scaled(found, 1 / (scale or 1)), self.expected[point]):
                noise = max((getattr(x, key).get(point, 0.0) for x in noises), default=0.0)
                self.matches[point] = match
                self.allowed[point] = max(floor_of(dtype), METHODS[dtype].margin * noise)

    def agrees(self, point: str) -> bool:
        return self.matches[point].error <= self.allowed[point] or self._is_made_up_for(point)

    def is_shares(self, point: str) -> bool:
        return not self.agrees(point) and self.matches[point].of_shares <= self.allowed[point]

    def _is_made_up_for(self, point: str) -> bool:
        """As a bias is that a layer leaves for its caller to add."""
        end, error = "output" if self.is_forward else "input", self.matches[point].error
        around = (k for k in self.matches if k.endswith(end) and is_within(_path(point), _path(k)))
        limits = {k: min(self.allowed[k], error / _MADE_UP_FOR) for k in around if k != point}
        return any(self.matches[k].error <= limit for k, limit in limits.items())

    def first(self) -> str | None:
        """Shares are wrong only if nothing has summed them by the next point."""
        suspect = None
        for point in self.matches:
            if self.agrees(point):
                suspect = None
            elif self.is_shares(point):
                suspect = suspect or point
            else:
                return suspect or self._origin(point)
        return suspect

    def _origin(self, wrong: str) -> str:
        """An error may be within the tolerance where it first leaps, and grow from there."""
        highest = self._rounding
        for point in takewhile(lambda x: x != wrong, self.matches):
            if (match := self.matches[point]).error > self.allowed[point]:
                continue
            if _LEAP * highest < match.error and self.matches[wrong].error < _LEAP * match.error:
                return point
            highest = max(highest, match.error)
        return wrong

    def culprit(self, point: str) -> tuple[str, str]:
        """The module whose work gave that point, and what the point is to it."""
        path, side = _path(point), point.rpartition(":")[2]
        is_made_here = (side == "output") == self.is_forward
        if not is_made_here and (caller := self._called(path.rpartition(".")[0])):
            return caller, f"the {side} of {path.removeprefix(f'{caller}.')}"
        if self.is_forward or not is_made_here:
            return path, f"its {side}"
        # The gradient of a tensor that several modules take is their sum.
        own = self.expected[point]
        takers = [
            _path(k)
            for k, x in self.expected.items()
            if k.endswith(side) and np.array_equal(x, own)
        ]
        inner = [x for x in takers if not any(y != x and is_within(y, x) for y in takers)]
        common = path
        while not all(is_within(x, common) for x in inner):
            common = common.rpartition(".")[0]
        if common == path:
            return path, "its input"
        common = self._called(common)
        return common, f"the input of {some((x.removeprefix(f'{common}.') for x in inner), 3)}"

    def _called(self, path: str) -> str:
        """That module, or the nearest around it if it is only a list of others."""
        while path and path not in self._modules:
            path = path.rpartition(".")[0]
        return path


def _path(point: str) -> str:
    return point.rpartition(":")[0]


def forward_agrees(ranks: Sequence[Step], trusted: Step, noises: Sequence[Any], dtype: str) -> bool:
    forward = _Pass("values", ranks, trusted, noises, dtype)
    return any(x.endswith("output") for x in forward.matches) and not forward.first()


def at_the_loss(step: int, losses: tuple[float, float], limit: float) -> Parting | None:
    """For forward passes that agree. A whole factor may be made up for by a reduction."""
    factor = share(abs(losses[0]), abs(losses[1]))
    if not 0 < factor < math.inf:
        return None
    if any(math.isclose(x, round(x), rel_tol=limit) for x in (factor, 1 / factor)):
        return None
    cause = "the modules' outputs agree, but the loss is {:.6g}, and the trusted one {:.6g}"
    cause = f"{cause.format(*losses)}: compare the labels and the loss functions"
    finding = Finding(
        step=step,
        phase="forward",
        where="the loss",
        error=abs(factor - 1),
        allowed=limit,
        cause=cause,
    )
    return Parting(finding, "", False)


def first_module(
    ranks: Sequence[Step], trusted: Step, noises: Sequence[Any], dtype: str
) -> Parting | None:
    """None if all agree, or if the gradients part at the loss. `noises` are each a `Noise`."""
    modules = {path: x for step in ranks[::-1] for path, x in step.modules.items()}
    phases: dict[Phase, str] = {"forward": "values", "backward": "slopes"}
    for phase, key in phases.items():
        direction = _Pass(key, ranks, trusted, noises, dtype)
        if not (point := direction.first()):
            continue
        before = list(direction.matches).index(point)
        if phase == "backward" and not before:
            return None
        (path, what), match = direction.culprit(point), direction.matches[point]
        mine = modules.get(path) or modules[_path(point)]
        cause = _by_numbers(direction, point, len(ranks))
        settings = _other_settings(mine, trusted.modules.get(path), len(ranks))
        what = what if phase == "forward" else f"the gradient of {what}"
        finding = Finding(
            step=ranks[0].number,
            phase=phase,
            where=mine["name"] if path in modules or not path else path,
            error=match.error,
            allowed=direction.allowed[point],
            cause="; ".join(filter(None, (cause, settings))),
            context=f"{mine['class']}; {what}; {before} before it agree",
        )
        return Parting(finding, mine["line"], bool(cause))
    return None


def _by_numbers(direction: _Pass, point: str, ranks: int) -> str:
    match = direction.matches[point]
    if direction.is_shares(point):
        return "the ranks' shares add up to the trusted one: an all-reduce is missing"
    if match.after_factor > min(direction.allowed[point], match.error / 8):
        return ""
    text = times("value" if direction.is_forward else "gradient", match.factor)
    for count in (x for x in range(2, ranks + 1) if not ranks % x):
        if math.isclose(match.factor, count, rel_tol=direction.allowed[point]):
            return f"{text}: a reduction over {count} ranks sums what each already had in full"
        if math.isclose(match.factor, 1 / count, rel_tol=direction.allowed[point]):
            return f"{text}: a reduction over {count} ranks takes the mean, where it should sum"
    return text


def _other_settings(mine: Mapping[str, Any], theirs: Mapping[str, Any] | None, ranks: int) -> str:
    """A rank's part of a module has a class and sizes of its own."""
    if not theirs:
        return ""
    pairs = ((k, x, theirs["settings"].get(k, x)) for k, x in mine["settings"].items())
    texts = [
        f"its {name} is {x}, and the trusted one's {other}"
        for name, x, other in pairs
        if x != other and not (ranks > 1 and x.isdigit())
    ]
    if mine["class"] != theirs["class"] and ranks == 1:
        texts.insert(0, f"it is a {mine['class']}, and the trusted one a {theirs['class']}")
    return some(texts, 3, "; ")
