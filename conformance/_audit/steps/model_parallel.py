"""Ranks that split one model: what starts equal stays equal, and all clip by one factor."""

import math
from collections.abc import Sequence

import numpy as np

from conformance._audit.steps.comparison import StepComparison, scale_between
from conformance._audit.steps.copies import Copies
from conformance._audit.steps.equality import RanksJudge, Wrong
from conformance._audit.worker.recording.record import Step
from conformance._core.text import some
from conformance._judge.steps import Gap, norm
from conformance._spec.precision import PRECISIONS, coarsest

_OWN_GRADIENT = "several ranks hold a copy of it, and each applies a gradient of its own"
_UNSURE = (
    "these start equal on several ranks and then part, which is right only if they are shards: "
    "--against shows which they are"
)


class ModelParallel(RanksJudge):
    def __init__(self, ranks: Sequence[Step], found: StepComparison, copies: Copies) -> None:
        super().__init__(ranks, found, copies.groups)
        self._unsure = copies.unsure
        precision = PRECISIONS[coarsest(k for x in ranks for k in x.dtypes.values()) or "float32"]
        self._rounding = 2 * precision.short or precision.few

    def judge(self) -> None:
        names = []
        for name in self._whole.applied:
            if self._whole.sharing[name] == "other":
                self._found.tally.missed("backward", "its copies are allowed to part", name)
            elif name in self._unsure and (
                self._apart("applied", name) or self._apart("weights", name)
            ):
                self._found.doubt("backward", _UNSURE, name)
            else:
                names.append(name)
        if self._weights_part(names) or self._clipping_parts():
            return
        # The last one that parts is the nearest to the cause.
        gradients = {k: self._unequal("applied", k, self._why_apart(k)) for k in reversed(names)}
        if not self._report("backward", gradients):
            self._updates_part(names)

    def _why_apart(self, name: str) -> str:
        key = f"{name.rpartition('.')[0]}:output"

        def is_shared(table: str) -> bool:
            values = [getattr(x, table).get(key) for x in self._ranks]
            pairs = [(values[i], values[own[0]]) for own in self._copies[name] for i in own]
            return all(x is not None and np.array_equal(x, y) for x, y in pairs)

        if is_shared("values") and not is_shared("slopes"):
            return (
                f"{_OWN_GRADIENT}. Its module's output is equal on them, and that output's "
                "gradient is not: the layer that follows lacks an all-reduce in its backward"
            )
        return f"{_OWN_GRADIENT}: an all-reduce is missing, of this gradient or before it"

    def _clipping_parts(self) -> bool:
        factors = {i: x for i, x in enumerate(map(self._factor, self._ranks)) if x is not None}
        if len(factors) < 2:
            return False
        spread = max(factors.values()) / min(factors.values()) - 1
        listed = some((f"{x:.4g} on rank {i}" for i, x in factors.items()), 4)
        cause = (
            f"the ranks clip by different factors ({listed}): each takes the norm of its own part. "
            "Sum the squared norms over the ranks, counting each copy once"
        )
        wrong = Wrong(Gap(spread, self._rounding), cause) if spread > self._rounding else None
        return self._report("update", {"clipping": wrong})

    def _factor(self, step: Step) -> float | None:
        """By which a rank has scaled its gradients, but for those that it changed otherwise."""
        before, factors = step.unclipped or step.summed, []
        for name, x in step.applied.items():
            old = before.get(name, 0 * x)
            factor = scale_between(x, old)
            if 0 < factor < math.inf and norm(x - factor * old) <= self._rounding * norm(x):
                factors.append(factor)
        is_one = factors and max(factors) <= min(factors) * (1 + self._rounding)
        return float(np.median(factors)) if is_one else None
