"""Whether the replicas of data parallelism stay equal, and gradients are the mean over ranks."""

import math
from collections.abc import Sequence

import numpy as np

from conformance._audit.steps.assembly import replicas
from conformance._audit.steps.comparison import StepComparison, scale_between
from conformance._audit.steps.equality import RanksJudge, Wrong
from conformance._audit.worker.invariants.randomness import Randomness
from conformance._audit.worker.recording.record import Step
from conformance._core.contract import Array
from conformance._judge.steps import Gap, norm
from conformance._spec.precision import PRECISIONS, coarsest

_UNKNOWN_SHARING = "the ranks share these in another way than plain data parallelism"


class DataParallel(RanksJudge):
    def __init__(self, ranks: Sequence[Step], found: StepComparison) -> None:
        super().__init__(ranks, found, {k: replicas(ranks, k) for x in ranks for k in x.sizes})
        self._precision = PRECISIONS[coarsest(x.precision for x in ranks) or "float32"]
        self._used = [k for k in ranks[0].sizes if any(k in x.applied for x in ranks)]
        self._names = self._data_parallel()

    def _data_parallel(self) -> list[str]:
        """Without a wrapper, ranks with other weights and gradients may hold a model's parts."""
        ranks, sharing = self._ranks, self._whole.sharing
        common = [k for k in self._used if all(x.sizes.get(k) == ranks[0].sizes[k] for x in ranks)]
        bare = [k for k in common if not sharing[k]]
        split = any(self._apart("weights", k) and self._apart("ready", k) for k in bare)
        names = [k for k in common if sharing[k] != "other" and (sharing[k] or not split)]
        for name in (k for k in self._used if k not in names):
            why = _UNKNOWN_SHARING
            if name in bare:
                why = (
                    "no wrapper synchronizes these, and the ranks' weights and gradients differ: "
                    "unless each rank holds a part of the model, wrap it for data parallelism"
                )
            self._found.tally.missed("backward", why, name)
        return names

    def judge(self) -> None:
        ranks = self._ranks
        own = "each rank applies its own gradient: none is averaged over the ranks"
        wrapped = f"{own}. The last backward pass ran under no_sync, or bypassed the wrapper"
        later = "the gradients are equal after the backward pass, but not when they are applied"

        def gradient(name: str) -> Wrong | None:
            if not self._apart("ready", name):
                return self._mean(name) or self._unequal("applied", name, later)
            if not self._apart("summed", name):
                return self._unequal("applied", name, later)
            # A script may clip its own gradients, and then average them by hand.
            if not self._apart("applied", name):
                self._found.doubt("backward", "gradients are changed before averaging")
                return None
            return self._unequal("applied", name, wrapped if self._whole.sharing[name] else own)

        if self._weights_part(self._names):
            return
        if self._report("backward", {k: gradient(k) for k in self._names}):
            return
        self._updates_part(self._names)
        if (
            len(set(ranks[0].draws)) > 1
            and not ranks[0].aliases
            and all(x.draws == ranks[0].draws for x in ranks)
        ):
            text = (
                "every rank draws the same random numbers, as for dropout: add the rank to the seed"
            )
            self._found.suspicions[Randomness.name] = text
        firsts = [x.parts[0] for x in ranks if x.parts]
        same = (np.array_equal(x[k], firsts[0].get(k, ())) for x in firsts for k in x)
        if len(firsts) > 1 and all(firsts) and all(same):
            text = "every rank computes the same gradients, so they probably read the same batches"
            self._found.notices[text] = None

    def _terms(self, name: str) -> list[Array]:
        """They add up to the mean."""
        ranks, count = self._ranks, len(self._ranks)
        if self._whole.sharing[name] != "sharded":
            own = [table for x in ranks for table in (x.earlier, x.parts[-1])]
            return [x[name] / count for x in own if name in x]
        # While it does not synchronize, a sharding wrapper keeps the sum to itself.
        step = self._whole
        kept = [step.stale[name]] if name in step.stale else []
        return kept + [x[name] / count for x in step.parts if name in x]

    def _mean(self, name: str) -> Wrong | None:
        step, count = self._whole, len(self._ranks)
        if not all(x.parts for x in self._ranks):
            why = "this framework does not show a rank's own gradients, so not their mean either"
            self._found.tally.missed("backward", why)
            return None
        terms, found = self._terms(name), step.ready.get(name, np.zeros(1))
        if not terms:
            self._found.tally.missed("backward", "no backward pass was seen to make it", name)
            return None
        mean, precision = np.sum(terms, axis=0), self._precision
        unit = precision.of_sum(len(terms)) + 2 * math.sqrt(len(terms) + 2) * precision.short
        allowed = unit * sum(map(norm, terms))
        allowed += count * precision.underflow * math.sqrt(step.sizes[name])
        if norm(found - mean) <= allowed < math.inf:
            return None
        if not math.isfinite(allowed):
            self._found.tally.missed("backward", "a rank's gradient is not finite", name)
            return None
        factor, passes = scale_between(found, mean), len(step.losses)
        fits = norm(found - factor * mean) <= allowed * max(abs(factor), 1)

        def near(number: float) -> bool:
            return fits and math.isclose(factor, number, rel_tol=1e-3 + 4 * precision.short)

        if near(1 / passes):
            return None
        error = Gap(norm(found - mean), allowed, norm(mean) or norm(found))
        was_right = norm(step.summed.get(name, 0) - mean) <= allowed
        if near(count) or (near(1 / count) and not was_right):
            how = "summed over the ranks" if factor > 1 else "divided by the number of ranks twice"
            if not any(x.loss_is_scaled for x in self._ranks):
                return Wrong(error, f"the gradient is {factor:.3g} times the mean: it is {how}")
        elif was_right:
            # What a script does alike to every rank's mean is its own affair.
            return None
        elif step.sharing[name] and not fits:
            cause = "the gradient is not the mean of the ranks' own: check any communication hook"
            return Wrong(error, cause)
        how = f"{factor:.3g} times the" if fits else "not the plain"
        why = f"the gradient is {how} mean over the ranks: --against shows whether that is meant"
        self._found.doubt("backward", why, name)
        return None
