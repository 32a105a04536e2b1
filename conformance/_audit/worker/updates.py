"""Judging an optimizer's step, and the clipping or unscaling of gradients before it."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from conformance._audit.worker.blame import judged
from conformance._audit.worker.ledger import Ledger
from conformance._audit.worker.moves import capped_resolution, flat_pieces, move_of
from conformance._audit.worker.sites import Site
from conformance._core.arrays import wide
from conformance._core.audit import Weight
from conformance._core.contract import Array
from conformance._core.coverage import sharp_error
from conformance._core.resident import device_of
from conformance._core.text import some
from conformance._judge.rounding import is_short, unit_of
from conformance._judge.ruling import Ruling, rule_within
from conformance._spec.call import TensorCheck
from conformance._spec.causes.fit import Kind
from conformance._spec.optimizers.check import of_norm
from conformance._spec.optimizers.equations import CLIP_EPS
from conformance._spec.optimizers.update import (
    Clipping,
    NormClipping,
    ValueClipping,
    sum_of_squares,
)
from conformance._spec.precision import PRECISIONS

_MOST_FINDINGS, _MOST_EXPLAINED = 3, 8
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
        before = [[x.copy().reshape(-1) for x in weight.read()] for weight in known]

        def after() -> None:
            wrong, stuck, largest = [], [], 0.0
            for weight in known:
                moved = move_of(weight, clip, doubt, before.pop(0))
                largest = max(largest, moved.gradient)
                if moved.wrong:
                    wrong.append((weight, moved.wrong))
                    continue
                self._count(operator, site, moved.resolution, weight.dtype)
                if moved.lost > moved.due / 2:
                    stuck.append((weight, moved.gradient))
            self._report(operator, site, wrong, len(known), certain)
            lost = [weight for weight, gradient in stuck if gradient > _RESIDUE * largest]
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
        before = [gradient(x).copy().reshape(-1) for x in present]
        share = doubt + unit_of(dtype) * (4 if is_short(dtype) else 16)

        def expect(old: Any) -> tuple[Any, Any]:
            expected = clip(old) if clip else old * how["factor"]
            return expected, share * abs(expected) + PRECISIONS[dtype].underflow

        def passes_nearby(old: Any, found: Any) -> bool:
            if not (device := device_of(old)) or share > sharp_error(dtype):
                return False
            expected, allowed = expect(device.wide(old))
            return bool((abs(device.wide(found) - expected) <= allowed).all())

        def ruling(old: Any, found: Any) -> Ruling:
            found, (expected, allowed) = np.asarray(found), expect(wide(old))
            allowed[~np.isfinite(expected)] = np.inf
            # Causes are sought as for any other gradient.
            check = TensorCheck("backward", "", "gradient", found, expected, allowed, finite=False)
            return rule_within(check, dtype, "the norm's rounding")

        def after() -> None:
            resolution = 0.0
            for tensor, old in zip(present, before, strict=True) if math.isfinite(doubt) else ():
                found = gradient(tensor).reshape(-1)
                for piece in flat_pieces(old):
                    if passes_nearby(old[piece], found[piece]):
                        resolution = max(resolution, min(2 * share, sharp_error(dtype)))
                        continue
                    if (own := ruling(old[piece], found[piece])).outcome.fails:
                        finding = replace(judged(own.check)[0], phase="update")
                        if np.array_equal(found, old):
                            finding = replace(finding, cause="the gradient is left as it was")
                        self._ledger.add(finding, operator, site, tensor)
                        return
                    resolution = max(resolution, capped_resolution(own, dtype))
            self._count(operator, site, resolution, dtype)

        return after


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
