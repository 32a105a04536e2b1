"""Judging an optimizer's step, and the clipping or unscaling of gradients before it."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from conformance._audit.worker.blame import judged
from conformance._audit.worker.calls import SAMPLED
from conformance._audit.worker.ledger import Ledger
from conformance._audit.worker.problem import WHOLE_UP_TO, picks
from conformance._audit.worker.sites import Site
from conformance._audit.worker.tolerance import unit_of
from conformance._core.audit import Weight
from conformance._core.axes import MIXED
from conformance._core.contract import Array
from conformance._core.text import some
from conformance._spec.call import TensorCheck
from conformance._spec.causes.explain import NO_CAUSE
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

_SAMPLE, _MOST_FINDINGS = 2**15, 3
_RESIDUE = 1e-5
"""A gradient below this share of the largest may be zero but for rounding, as a key's bias's is."""
_NO_VARIANT = (
    "bias correction",
    "are reset",
    "momentum is lost",
    "not updated",
    "goes up",
    "twice",
)
"""No variant of a known optimizer does these on purpose."""


def sample_of(size: int) -> Callable[[Array], Array]:
    """The same elements of any array of that size, as a flat copy."""
    if size <= WHOLE_UP_TO:
        return lambda x: np.array(x).reshape(-1)
    places = picks(size, _SAMPLE, np.random.default_rng(size))
    return lambda x: x[np.unravel_index(places, x.shape)]


class UpdateJudge:
    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger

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
        samples = [sample_of(x.read()[0].size) for x in known]
        before = [list(map(take, x.read())) for x, take in zip(known, samples, strict=True)]

        def after() -> None:
            wrong, lost = [], []
            largest = max((np.abs(old[1]).max() for old in before), default=0)
            for weight, take, old in zip(known, samples, before, strict=True):
                now, _, *state = weight.read()
                self._ledger.evidence[SAMPLED] += now.size > WHOLE_UP_TO
                check = _step_check(weight, clip, doubt, old, [take(x) for x in (now, *state)])
                if check.excess() > 1:
                    wrong.append((weight, check))
                    continue
                self._ledger.passed("update")
                moved = check.expected[0] != old[0]
                if moved.any() and np.mean(check.found[0][moved] == old[0][moved]) > 0.5:
                    lost += [weight] * bool(np.abs(old[1]).max() > _RESIDUE * largest)
            self._report(operator, site, wrong, len(known), certain)
            if lost and not any("lost to rounding" in x for x in self._ledger.notices):
                names = some((self._ledger.names.of(x.tensor) for x in lost), 3)
                text = f"most of the update of {names} is lost to rounding in {lost[0].dtype}"
                self._ledger.notices[f"{text}: keep wider weights, or raise the rate"] = None

        return after

    def _report(
        self, operator: str, site: Site, wrong: list[Any], count: int, certain: bool
    ) -> None:
        """A cause may fit only the parameters whose state shows it, so the first that has one."""
        found = [(x, own) for x, check in wrong[:8] if (own := judged(check))]
        found.sort(key=lambda pair: pair[1].cause.startswith(NO_CAUSE))
        for weight, finding in found[:_MOST_FINDINGS]:
            cause = finding.cause
            if not certain and (not any(x in cause for x in _NO_VARIANT) or "eps" in cause):
                name = f"{weight.rule['name']}".replace("sgd", "SGD").replace("adam", "Adam")
                text = f"{operator} is not plain {name}, so it is held only to itself in float64"
                self._ledger.notices[text] = None
                return
            context = f"{finding.context}; {len(wrong)} of {count} parameters are wrong"
            own = replace(finding, context=context)
            self._ledger.add(own, operator, site, weight.tensor)

    def rescaling(
        self,
        operator: str,
        site: Site,
        tensors: Sequence[Any],
        gradient: Callable[[Any], Any],
        how: Mapping[str, float],
        dtype: str,
    ) -> Callable[[], None]:
        own = [x for x in tensors if gradient(x) is not None]
        clip, doubt = _clipping(how, map(gradient, own), dtype)
        samples = [sample_of(gradient(x).size) for x in own]
        before = [
            take(gradient(x)).astype(np.float64) for x, take in zip(own, samples, strict=True)
        ]

        def after() -> None:
            for tensor, take, old in zip(own, samples, before, strict=True):
                expected = clip(old) if clip else old * how["factor"]
                share = doubt + unit_of(dtype) * (4 if dtype in MIXED else 16)
                allowed = share * np.abs(expected) + PRECISIONS[dtype].underflow
                allowed[~np.isfinite(expected)] = np.inf
                found = take(gradient(tensor))
                check = TensorCheck(
                    "update", "", "gradient", found, expected, allowed, finite=False
                )
                if found.size and check.excess() > 1 and math.isfinite(doubt):
                    finding = judged(replace(check, phase="backward"))
                    assert finding
                    same = np.array_equal(found, old)
                    cause = "the gradient is left as it was" if same else finding.cause
                    finding = replace(finding, phase="update", cause=cause)
                    self._ledger.add(finding, operator, site, tensor)
                    return
            self._ledger.passed("update")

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


def _step_check(
    weight: Weight, clip: Clipping | None, doubt: float, old: list[Array], new: list[Array]
) -> TensorCheck:
    """A kernel may round its settings to float32 before it takes 1 - beta."""
    settings = dict(weight.rule or {})
    kind: Any = {"sgd": SGD, "adam": Adam}[settings.pop("name")]
    count = settings.pop("count")
    old = [old[0], old[1].astype(np.float64) * weight.factor, *old[2:]]
    rounded = {k: scalar(x) if isinstance(x, float) else x for k, x in settings.items()}
    checks = []
    for own in (settings, rounded):
        update, precision = Update(kind(**own), count, clip), PRECISIONS[weight.dtype]
        results = new[: 1 + len(update.kept)]
        check = update_check("", update, precision, *old, *results, doubt=doubt)
        if precision.short and check.call:
            given = (Rounded.of(x, weight.dtype) for x in check.call.arguments.values())
            rows = update.optimizer.step(count, *given)[: len(results)]
            check = replace(check, allowed=check.allowed + np.array([x.error for x in rows]))
        allowed = np.where(np.isfinite(check.expected), check.allowed, np.inf)
        checks.append(replace(check, allowed=allowed, finite=False))
        if checks[-1].excess() <= 1:
            return checks[-1]
    return checks[0]
