"""Judging each paired layer, and the code between layers, on the trusted model's tensors."""

import math
from dataclasses import replace

import numpy as np

from conformance._core.contract import Arrays
from conformance._core.coverage import PHASES
from conformance._core.verdict import Finding, Verdict
from conformance._io.port.golden import TrustedReplay, TrustedTensor
from conformance._io.port.tape import stretches
from conformance._judge.port.causes import PAIRS, operator_cause, unlike_settings
from conformance._judge.port.coverage import Tally
from conformance._judge.port.cuts import Cut, Item, items
from conformance._judge.port.declared import count_treatments, declared_findings
from conformance._judge.port.pairing import CallPair, Pairing, kind
from conformance._judge.port.tensors import FLOAT32, PortCheck, check_tensor, parts, zero_gradients
from conformance._spec.call import TensorCheck
from conformance._spec.causes.explain import NO_CAUSE, explain
from conformance._spec.operators.batch_norm import BIASED_VARIANCE_CAUSE
from conformance._worker.port.masks import HUGE, INFINITE, split
from conformance._worker.port.points import MODEL, point

_MOST_PER_PHASE = 5
_AGAIN = "write it again with --update-golden"
_UNDEFINED = "its pair holds NaN; --map LAYER= judges a layer with the code around it"
_MASK_CAUSES = {
    INFINITE: "its infinities are not its pair's; if that is meant, use --map LAYER=",
    HUGE: "its huge elements, such as a mask's, are not its pair's",
}


class PortReplay:
    """`points` are all that face each other. Without `between`, only paired layers are judged."""

    def __init__(
        self,
        pairing: Pairing,
        points: list[Cut],
        replay: TrustedReplay,
        weights: Arrays,
        between: bool,
    ) -> None:
        self._pairing, self._points, self._between = pairing, points, between
        self._replay = replace(replay, expected=replay.expected | zero_gradients(replay.expected))
        self._weights = weights
        taken = set(replay.points)
        self.cuts = [cut for cut in points if cut.theirs in taken]
        self.suspects: set[str] = set()
        """The trusted ports at which wrong tensors were seen in training."""
        self.not_finite = False
        """Whether a tensor has NaN or an infinity that its pair has not."""
        self.tally = Tally()

    def fill(self, verdict: Verdict, results: Arrays) -> Verdict:
        findings, counts, used = list[Finding](), dict.fromkeys(PHASES, 0), (0.0, "")
        for item in items(self._pairing, self.cuts):
            if not (held := self._hold(item, results, verdict.dtype)):
                continue
            shares = {suffix: x.check.excess() for suffix, x in held.items()}
            share, own = max(shares.values()), verdict.layers.setdefault(item.phase, {})
            pair = item.cut.pair if item.cut else item.pair
            layer = pair.mine.layer.replace(MODEL, "the output") if pair else item.where
            own[layer] = max(own.get(layer, 0.0), float(f"{share:.2g}"))
            if share <= 1:
                used = max(used, (share, f"{item.where}, {item.what}"))
            else:
                part = next(suffix for suffix, x in shares.items() if x > 1)
                check = held[part].check
                self.not_finite |= part == INFINITE or not np.isfinite(check.found).all()
                self.suspects |= {item.theirs} if item.cut and item.phase != "eval" else set()
                earlier = sum(x.phase == item.phase for x in findings)
                if earlier < _MOST_PER_PHASE:
                    finding = self._finding(item, check, counts[item.phase], not earlier)
                    cause = _MASK_CAUSES.get(part, finding.cause)
                    if item.phase != "backward" and f"{item.phase}:{item.mine}" not in results:
                        cause = "your model gave no such tensor"
                    findings.append(replace(finding, cause=cause))
            counts[item.phase] += 1
            self._count(item, held)
        for cut in (x for x in self._points if f"forward:{x.theirs}" in self._replay.undefined):
            self.tally.missed("forward", [cut.mine], _UNDEFINED)
        count_treatments(self._pairing, self.tally)
        verdict.findings = self._with_declared(findings)
        verdict.summary = (
            f"{sum(counts.values())} {'sketches' if self._replay.condensed else 'tensors'} in a "
            f"step and an eval; uses {used[0]:.0%} of its bounds ({used[1]})"
        )
        return verdict

    def _hold(self, item: Item, results: Arrays, dtype: str) -> dict[str, PortCheck]:
        """By the suffix of each part. A gradient that only one side has is held against zeros."""
        replay, name = self._replay, f"{item.phase}:{item.theirs}"
        found, expected = results.get(f"{item.phase}:{item.mine}"), replay.expected.get(name)
        if why := self._obstacle(item, found is not None, expected is not None):
            self.tally.missed(item.phase, [item.mine], why)
            return {}
        if (found is None and expected is None) or (found is not None and not found.size):
            return {}
        if found is None:
            assert expected is not None
            # Only a gradient may be left out for being zero.
            found = np.full_like(expected.value, 0.0 if item.phase == "backward" else np.nan)
            own = split(found, replay.cutoffs.get(name))
        else:
            found = item.cut.to_theirs(found) if item.cut else np.squeeze(found)
            own = parts(found, replay.cutoffs.get(name), replay.condensed)
        # In float64 only settings round: frameworks keep some of them in float32.
        rounding = FLOAT32.of_sum(self._terms(item) if dtype == "float32" else 0)
        if item.phase == "buffers" and item.pair:
            # A share of 0.001 is far from exact if it is kept as a float32 0.999.
            share = self._pairing.theirs.modules[item.pair.theirs.layer].settings.get("momentum")
            rounding += FLOAT32.unit / share if share and isinstance(share, float) else 0
        held = {}
        for suffix, x in own.items():
            right = replay.expected.get(name + suffix) or TrustedTensor(np.zeros_like(x), 0.0, 0.0)
            if x.size:
                x = x if item.cut else x.reshape(right.value.shape)
                held[suffix] = check_tensor(item, x, right, rounding)
        return held

    def _obstacle(self, item: Item, found: bool, expected: bool) -> str:
        """What keeps it from being judged, if anything."""
        if not (self._between or item.pair):
            return "some weights have no pair"
        if f"{item.phase}:{item.theirs}" in self._replay.undefined:
            return _UNDEFINED
        # A layer may run only in training, and a tensor may have no gradient.
        needless = item.phase == "backward" or (item.phase == "eval" and not found)
        return "" if expected or needless else "the trusted side gave none"

    def _count(self, item: Item, held: dict[str, PortCheck]) -> None:
        _, resolution, why = max(held.values(), key=lambda x: x.resolution)
        weight = self._pairing.theirs.tensors.get(item.theirs)
        if f"{item.phase}:{item.theirs}" in self._replay.drowned:
            resolution, why = math.inf, f"a mask drowns the rest in this golden; {_AGAIN}"
        elif weight and weight.used and item.pair and self._is_starved(item.pair):
            resolution, why = math.inf, f"this golden gives its layer a gradient of zero; {_AGAIN}"
        self.tally.judged(item.phase, item.mine, resolution, why)

    def _is_starved(self, pair: CallPair) -> bool:
        """Whether a golden gives its calls only gradients of zero. A live tape has none such."""
        own = (x for x in self.cuts if x.pair.mine.layer == pair.mine.layer and x.side == "output")
        given = [self._replay.tape[f"gradient:{cut.theirs}"] for cut in own]
        return self._replay.condensed and bool(given) and not any(x.any() for x in given)

    def _terms(self, item: Item) -> int:
        """The longest sum that a layer is likely to hold: over a weight's row, or a channel."""
        theirs, pair = self._pairing.theirs, item.pair or (item.cut and item.cut.pair)
        shapes = list((pair.theirs.points if pair else theirs.points).values())
        rows = [
            math.prod(x) // min(x[1], x[-1]) if len(x) == 3 else _per_channel(x) for x in shapes
        ]
        own = theirs.layers.get(pair.theirs.layer, {}).values() if pair else ()
        return max([1, *rows, *(math.prod(theirs.tensors[name].shape[1:]) for name in own)])

    def _finding(self, item: Item, check: TensorCheck, before: int, first: bool) -> Finding:
        where, pair, cause = item.where, item.pair, ""
        context = item.what + f"; {before} before it agree" * (first and before > 0)
        if first:
            cause = self._operator_cause(item, check) or explain([check])[1]
            cause = NO_CAUSE if cause.startswith(NO_CAUSE) and self._replay.condensed else cause
        if item.cut and item.phase == "forward" and (misfit := self._misfit_before(item.cut)):
            pair, (mine, theirs) = misfit.pair, misfit.shapes
            where = pair.mine.layer if misfit.side == "output" else f"before {pair.mine.layer}"
            context, cause = f"its {misfit.side} is {mine}; its pair's is {theirs}", NO_CAUSE
        near = pair or (item.cut and item.cut.pair)
        unlike = unlike_settings(self._pairing, near, around=not pair) if near else ""
        if first and near and cause.startswith(NO_CAUSE):
            cause = unlike or cause
            if item.mine in self._pairing.mine.biased:
                cause = BIASED_VARIANCE_CAUSE
        elif first and unlike:
            cause = unlike if PAIRS in cause else f"{cause}; {unlike}"
        if item.uncut and not pair:
            context += f"; these run there: {item.uncut}"
        sides = self._pairing.mine, self._pairing.theirs
        if pair and kind(sides[0], pair.mine.layer) != kind(sides[1], pair.theirs.layer):
            own, other = sides[0].modules[pair.mine.layer], sides[1].modules[pair.theirs.layer]
            context += f"; {own.kind} against {other.kind}"
        if pair and pair.mine.number:
            context += f"; its call number {pair.mine.number + 1}"
        if pair and pair.how == "order":
            context += f"; paired by order with {pair.theirs.layer}"
        error, allowed = check.worst_element()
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

    def _operator_cause(self, item: Item, check: TensorCheck) -> str:
        if not (item.cut and item.pair) or item.phase == "backward" or self._replay.condensed:
            return ""
        theirs, call, tape = self._pairing.theirs, item.pair.theirs, self._replay.tape
        name = point(call.layer, call.number, "input", 0)
        if len(call.inputs) != 1 or (key := f"value:{name}") not in tape:
            return ""
        factor = stretches({key: tape[key]}, theirs).get(name, 1) if item.phase == "eval" else 1
        weights = (self._weights[x] for x in theirs.layers[call.layer].values())
        return operator_cause(check, [factor * tape[key], *weights], theirs.modules[call.layer])

    def _misfit_before(self, cut: Cut) -> Cut | None:
        """Where the shapes part, if they meet again only here."""
        found = None
        for other in reversed(self._points[: self._points.index(cut)]):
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
