"""Judging an optimizer's step, and the clipping or unscaling of gradients before it."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from conformance._audit.worker.blame import judged
from conformance._audit.worker.ledger import Ledger
from conformance._audit.worker.sites import Site
from conformance._core.audit import Weight
from conformance._core.contract import Array
from conformance._core.coverage import sharp_error
from conformance._core.text import some
from conformance._judge.rounding import is_short, unit_of
from conformance._judge.ruling import Ruling, rule_within
from conformance._spec.call import TensorCheck
from conformance._spec.causes.fit import Kind
from conformance._spec.operator_spec import scalar
from conformance._spec.optimizers.check import Update, of_norm, update_check
from conformance._spec.optimizers.equations import CLIP_EPS, SGD, Adam
from conformance._spec.optimizers.update import (
    Clipping,
    NormClipping,
    ValueClipping,
    sum_of_squares,
)
from conformance._spec.precision import PRECISIONS
from conformance._spec.rounded import Rounded

_MOST_FINDINGS, _MOST_EXPLAINED, _PIECE = 3, 8, 2**15
_RESIDUE = 1e-5
"""A gradient below this share of the largest may be zero but for rounding, as a key's bias's is."""


class UpdateJudge:
    def __init__(self, ledger: Ledger) -> None:
        self._ledger, self._told_of_loss = ledger, False

    def step(
        self,
        operator: str,
        site: Site,
        weights: Iterable[Weight],
        clipping: Mapping[str, float] | None,
        certain: bool,
    ) -> Callable[[], None]:
        known = [x for x in weights if x.rule and x.read()[0].size]
        gradients = (x.read()[1] for x in known) if clipping else ()
        clip, doubt = _clipping(clipping or {}, gradients, known[0].dtype if known else "float32")
        before = [[np.array(x).reshape(-1) for x in weight.read()] for weight in known]

        def after() -> None:
            wrong, lost = [], []
            largest = max((np.abs(old[1]).max() for old in before), default=0)
            for weight, old in zip(known, before, strict=True):
                now, _, *state = (x.reshape(-1) for x in weight.read())
                due = unmoved = 0
                resolution = 0.0
                for piece in _pieces(now.size):
                    new = [x[piece] for x in (now, *state)]
                    ruling = step_ruling(weight, clip, doubt, [x[piece] for x in old], new)
                    check, resolution = (
                        ruling.check,
                        max(resolution, _resolution(ruling, weight.dtype)),
                    )
                    if ruling.outcome.fails:
                        wrong.append((weight, check))
                        break
                    moves = check.expected[0] != old[0][piece]
                    due += int(moves.sum())
                    unmoved += int(np.sum(moves & (new[0] == old[0][piece])))
                else:
                    self._count(operator, site, resolution, weight.dtype)
                    if unmoved > due / 2 and np.abs(old[1]).max() > _RESIDUE * largest:
                        lost.append(weight)
            self._report(operator, site, wrong, len(known), certain)
            if lost and not self._told_of_loss:
                self._told_of_loss = True
                names = some((self._ledger.names.of(x.tensor) for x in lost), 3)
                text = f"most of the update of {names} is lost to rounding in {lost[0].dtype}"
                self._ledger.note(f"{text}: keep wider weights, or raise the rate")

        return after

    def _count(self, operator: str, site: Site, resolution: float, dtype: str) -> None:
        if math.isfinite(resolution):
            self._ledger.passed("update", resolution, dtype)
        else:
            why = f"is over {100 * sharp_error(dtype):g}% off, which rounding may explain"
            self._ledger.blunt("update", "loose", operator, why, site)

    def _report(
        self, operator: str, site: Site, wrong: list[Any], count: int, certain: bool
    ) -> None:
        """A cause may fit only the parameters whose state shows it, so the first that has one."""
        found = [(weight, *judged(check)) for weight, check in wrong[:_MOST_EXPLAINED]]
        found.sort(key=lambda x: x[2].kind is Kind.UNKNOWN)
        if found and not certain and found[0][2].kind in (Kind.UNKNOWN, Kind.VARIANT):
            weight, _, cause = found[0]
            name = {"sgd": "SGD", "adam": "Adam"}[weight.rule["name"]]
            how = f": {cause.text}" if cause.kind is Kind.VARIANT else ""
            why = f"is not plain {name}, which may be meant{how}"
            self._ledger.blunt("update", "unjudged", operator, why, site)
            return
        for weight, finding, _ in found[:_MOST_FINDINGS]:
            context = f"{finding.context}; {len(wrong)} of {count} parameters are wrong"
            self._ledger.add(replace(finding, context=context), operator, site, weight.tensor)

    def rescaling(
        self,
        operator: str,
        site: Site,
        tensors: Sequence[Any],
        gradient: Callable[[Any], Any],
        how: Mapping[str, float],
        dtype: str,
    ) -> Callable[[], None]:
        present = [x for x in tensors if gradient(x) is not None]
        clip, doubt = _clipping(how, map(gradient, present), dtype)
        before = [np.array(gradient(x)).reshape(-1) for x in present]
        share = doubt + unit_of(dtype) * (4 if is_short(dtype) else 16)

        def ruling(old: Array, found: Array) -> Ruling:
            old = old.astype(np.float64)
            expected = clip(old) if clip else old * how["factor"]
            allowed = share * np.abs(expected) + PRECISIONS[dtype].underflow
            allowed[~np.isfinite(expected)] = np.inf
            # Causes are sought as for any other gradient.
            check = TensorCheck("backward", "", "gradient", found, expected, allowed, finite=False)
            return rule_within(check, dtype, "the norm's rounding")

        def after() -> None:
            resolution = 0.0
            for tensor, old in zip(present, before, strict=True) if math.isfinite(doubt) else ():
                found = gradient(tensor).reshape(-1)
                for own in (ruling(old[x], found[x]) for x in _pieces(old.size)):
                    if own.outcome.fails:
                        finding = replace(judged(own.check)[0], phase="update")
                        if np.array_equal(found, old):
                            finding = replace(finding, cause="the gradient is left as it was")
                        self._ledger.add(finding, operator, site, tensor)
                        return
                    resolution = max(resolution, _resolution(own, dtype))
            self._count(operator, site, resolution, dtype)

        return after


def _resolution(ruling: Ruling, dtype: str) -> float:
    """However wide its tolerance, no error above the limit would have passed."""
    return min(ruling.resolution, sharp_error(dtype)) if ruling.outcome.passes else math.inf


def _pieces(size: int) -> Iterator[slice]:
    """Of a flat tensor. They fit the cache."""
    return (slice(start, start + _PIECE) for start in range(0, size, _PIECE))


def _clipping(
    how: Mapping[str, float], gradients: Iterable[Array], dtype: str
) -> tuple[Clipping | None, float]:
    """With the relative error that the norm may have."""
    if "norm" not in how:
        return ValueClipping(how["value"]) if "value" in how else None, 0.0
    arrays = {str(i): x for i, x in enumerate(gradients)}
    squares = {name: sum_of_squares(x) for name, x in arrays.items()}
    norm, precision = math.sqrt(sum(squares.values())), PRECISIONS[dtype]
    doubt = of_norm(precision, squares, arrays.__getitem__) + 2 * precision.short
    clipped = not norm * (1 + doubt) + CLIP_EPS < how["norm"]
    return NormClipping(how["norm"], norm, bool(how.get("exact"))), doubt * clipped


def step_ruling(
    weight: Weight, clip: Clipping | None, doubt: float, old: list[Array], new: list[Array]
) -> Ruling:
    """A kernel may round its settings to float32 before it takes 1 - beta."""
    settings = dict(weight.rule or {})
    kind: Any = {"sgd": SGD, "adam": Adam}[settings.pop("name")]
    count = settings.pop("count")
    old = [old[0], old[1].astype(np.float64) * weight.factor, *old[2:]]
    rounded = {k: scalar(x) if isinstance(x, float) else x for k, x in settings.items()}
    rulings = []
    for own in (settings, rounded):
        update, precision = Update(kind(**own), count, clip), PRECISIONS[weight.dtype]
        results = new[: 1 + len(update.kept)]
        check = update_check("", update, precision, *old, *results, doubt=doubt)
        if precision.short and check.call:
            given = (Rounded.of(x, weight.dtype) for x in check.call.arguments.values())
            rows = update.optimizer.step(count, *given)[: len(results)]
            check = replace(check, allowed=check.allowed + np.array([x.error for x in rows]))
        allowed = np.where(np.isfinite(check.expected), check.allowed, np.inf)
        check = replace(check, allowed=allowed, finite=False)
        rulings.append(rule_within(check, weight.dtype, "the optimizer's bound"))
        if not rulings[-1].outcome.fails:
            return rulings[-1]
    return rulings[0]
