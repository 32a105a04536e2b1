"""Judging each paired layer, and the code between layers, on the trusted model's tensors."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

import numpy as np
from msgspec.structs import replace

from conformance._diagnosis.explain import NO_CAUSE, explain
from conformance._judge.verdict import Finding, Phase, Verdict
from conformance._models.cuts import Cut
from conformance._models.declared import declared_findings, difference
from conformance._models.measure import Replay
from conformance._models.pairing import Pairing
from conformance._models.places import Item, items
from conformance._models.worker.ports import MODEL
from conformance._models.worker.training import condense
from conformance._replay.bounds import Bounds
from conformance._replay.claim import Claim

if TYPE_CHECKING:
    from conformance._contract import Array

    Arrays = dict[str, Array]

MARGIN = 2
PHASES: tuple[Phase, ...] = ("forward", "buffers", "backward", "update", "eval")
_MOST_PER_PHASE = 5
_BOUNDS = Bounds("float32")


class Judge:
    """`ports` are all that face each other. Without `between`, only paired layers are judged."""

    def __init__(self, pairing: Pairing, ports: list[Cut], replay: Replay, between: bool) -> None:
        self._pairing, self._ports, self._replay, self._between = pairing, ports, replay, between
        taken = set(replay.ports)
        self.cuts = [cut for cut in ports if cut.theirs in taken]
        self.suspects: set[str] = set()
        """The trusted ports at which wrong tensors were seen in training."""

    def fill(self, verdict: Verdict, results: Arrays) -> Verdict:
        findings, counts, used = list[Finding](), dict.fromkeys(PHASES, 0), (0.0, "")
        for item in (x for x in items(self._pairing, self.cuts) if self._between or x.pair):
            if not (claim := self._claim(item, results, verdict.dtype)):
                continue
            share, own = claim.excess(), verdict.layers.setdefault(item.phase, {})
            pair = item.cut.pair if item.cut else item.pair
            layer = pair.mine.layer.replace(MODEL, "the output") if pair else item.where
            own[layer] = max(own.get(layer, 0.0), float(f"{share:.2g}"))
            if share <= 1:
                used = max(used, (share, f"{item.where}, {item.what}"))
            else:
                self.suspects |= {item.theirs} if item.cut and item.phase != "eval" else set()
                earlier = sum(x.phase == item.phase for x in findings)
                if earlier < _MOST_PER_PHASE:
                    findings.append(self._finding(item, claim, counts[item.phase], not earlier))
            counts[item.phase] += 1
        verdict.findings = self._with_declared(findings)
        verdict.summary = (
            f"{sum(counts.values())} {'sketches' if self._replay.condensed else 'tensors'} in a "
            f"step and an eval; uses {used[0]:.0%} of its bounds ({used[1]})"
        )
        return verdict

    def _claim(self, item: Item, results: Arrays, dtype: str) -> Claim | None:
        """A result that only one side has is held against zeros."""
        found = results.get(f"{item.phase}:{item.mine}")
        expected = self._replay.expected.get(f"{item.phase}:{item.theirs}")
        if expected is None and (found is None or item.phase != "backward"):
            return None
        if found is not None:
            found = item.cut.to_theirs(found) if item.cut else np.squeeze(found)
            found = condense(found) if self._replay.condensed else found
        if expected is None:
            assert found is not None
            return Claim(item.phase, item.where, item.what, found, 0 * found, _BOUNDS.tiny)
        # In float64 only settings round: frameworks keep some of them in float32.
        rounding = _BOUNDS.of_sum(self._terms(item) if dtype == "float32" else 0)
        if item.phase == "buffers" and item.pair:
            # A share of 0.001 is far from exact if it is kept as a float32 0.999.
            share = self._pairing.theirs.modules[item.pair.theirs.layer].settings.get("momentum")
            rounding += _BOUNDS.unit / share if share and isinstance(share, float) else 0
        allowed = MARGIN * (rounding * expected.scale + expected.jumps) + _BOUNDS.tiny
        found = np.zeros_like(expected.value) if found is None else found
        if not item.cut:
            found = found.reshape(expected.value.shape)
        return Claim(item.phase, item.where, item.what, found, expected.value, allowed)

    def _terms(self, item: Item) -> int:
        """The longest sum that a layer is likely to hold: over a weight's row, or a channel."""
        theirs, pair = self._pairing.theirs, item.pair or (item.cut and item.cut.pair)
        shapes = list((pair.theirs.ports if pair else theirs.ports).values())
        rows = [
            math.prod(x) // min(x[1], x[-1]) if len(x) == 3 else _per_channel(x) for x in shapes
        ]
        own = theirs.layers.get(pair.theirs.layer, {}).values() if pair else ()
        return max([1, *rows, *(math.prod(theirs.tensors[name].shape[1:]) for name in own)])

    def _finding(self, item: Item, claim: Claim, before: int, first: bool) -> Finding:
        where, pair, cause = item.where, item.pair, ""
        context = item.what + f"; {before} before it agree" * (first and before > 0)
        if first:
            cause = explain([claim])[1]
            cause = NO_CAUSE if cause.startswith(NO_CAUSE) and self._replay.condensed else cause
        if item.cut and item.phase == "forward" and (misfit := self._misfit_before(item.cut)):
            pair, (mine, theirs) = misfit.pair, misfit.shapes
            where = pair.mine.layer if misfit.side == "output" else f"before {pair.mine.layer}"
            context, cause = f"its {misfit.side} is {mine}; its pair's is {theirs}", NO_CAUSE
        unlike = difference(self._pairing, pair) if pair else ""
        if first and pair and cause.startswith(NO_CAUSE):
            cause = unlike or cause
            if item.mine in self._pairing.mine.biased:
                cause = "the running variance is biased (divided by n, not n - 1)"
        elif first and unlike:
            cause += f"; {unlike}"
        if item.uncut and not pair:
            context += f"; these run there: {item.uncut}"
        if pair and pair.mine.number:
            context += f"; its call number {pair.mine.number + 1}"
        if pair and pair.how == "order":
            context += f"; paired by order with {pair.theirs.layer}"
        error, allowed = claim.worst_element()
        step = int(item.phase == "eval")
        return Finding(
            step=step,
            phase=item.phase,
            where=where or "the model",
            error=error,
            allowed=allowed,
            cause=cause,
            context=context,
        )

    def _misfit_before(self, cut: Cut) -> Cut | None:
        """Where the shapes part, if they meet again only here."""
        found = None
        for other in reversed(self._ports[: self._ports.index(cut)]):
            if other.fits:
                break
            found = other
        return found

    def _with_declared(self, measured: list[Finding]) -> list[Finding]:
        """A declared difference explains what was measured at its layer, or stands by itself."""
        findings = list(measured)
        for declared in declared_findings(self._pairing):
            for index, x in enumerate(findings):
                there = declared.where in (x.where, x.where.rpartition(".")[0])
                if there and x.phase == declared.phase and x in measured:
                    findings[index] = replace(x, cause=declared.cause)
                    break
            else:
                findings.append(declared)
        return sorted(findings, key=lambda x: PHASES.index(x.phase))


def _per_channel(shape: list[int]) -> int:
    return max(shape, default=1) if len(shape) < 3 else math.prod(shape) // shape[1]
