"""Judging each paired layer, and the code between layers, on the trusted model's tensors."""

import math
import re
from collections.abc import Collection
from dataclasses import replace

import numpy as np

from conformance._core.contract import Arrays
from conformance._core.coverage import PHASES
from conformance._core.verdict import Finding, Verdict
from conformance._judge.ruling import Ruling
from conformance._judge.tally import Tally
from conformance._port.checks.coverage import describe_tensor
from conformance._port.checks.cuts import THE_LOSS_IN_WORDS, Cut, Item, items
from conformance._port.checks.explain import Explainer
from conformance._port.checks.independent import Wrong, independent
from conformance._port.checks.pairing import CallPair, Pairing
from conformance._port.checks.tensors import FLOAT32, check_tensor, parts, zero_gradients
from conformance._port.files.golden import TrustedReplay, TrustedTensor
from conformance._port.worker.masks import HUGE, INFINITE, split
from conformance._port.worker.points import LOSS, MODEL

_MOST_FINDINGS, _MOST_EXPLAINED = 200, 16
_ENDS = {MODEL: "the output", LOSS: THE_LOSS_IN_WORDS}
_ABSENT = "#absent"
_AGAIN = "write it again with --update-golden"
_UNDEFINED = "its pair holds NaN; --map LAYER= judges a layer with the code around it"
_PART_CAUSES = {
    _ABSENT: "your model gave no such tensor",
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
        self.points, taken = replay.points, set(replay.points)
        self.cuts = [cut for cut in points if cut.theirs in taken]
        self.wrong: list[Wrong] = []
        self.tally = Tally()

    @property
    def suspects(self) -> set[str]:
        """The trusted points at which wrong tensors were seen in training."""
        return {x.item.theirs for x in self.wrong if x.item.cut and x.item.phase != "eval"}

    @property
    def not_finite(self) -> bool:
        """Whether a tensor has NaN or an infinity that its pair has not."""
        return any(x.part == INFINITE or not np.isfinite(x.check.found).all() for x in self.wrong)

    @property
    def wrong_forward(self) -> list[Cut]:
        return [x.item.cut for x in self.wrong if x.item.cut and x.item.phase == "forward"]

    def wrong_values(self, results: Arrays, dtype: str) -> list[Cut]:
        """Of a forward pass alone."""
        forward = (x for x in items(self._pairing, self.cuts) if x.phase == "forward")
        held = ((x.cut, self._hold(x, results, dtype).values()) for x in forward)
        return [cut for cut, own in held if cut and any(x.outcome.fails for x in own)]

    def measure(self, verdict: Verdict, results: Arrays) -> None:
        """Fill `wrong`, `tally`, and the verdict's figures."""
        counts, used = dict.fromkeys(PHASES, 0), (0.0, "")
        for item in items(self._pairing, self.cuts):
            if not (held := self._hold(item, results, verdict.dtype)):
                continue
            share = max(x.share for x in held.values())
            own = verdict.layers.setdefault(item.phase, {})
            pair = item.cut.pair if item.cut else item.pair
            layer = _ENDS.get(pair.mine.layer, pair.mine.layer) if pair else item.where
            own[layer] = max(own.get(layer, 0.0), float(f"{share:.2g}"))
            if (part := next((k for k, x in held.items() if x.outcome.fails), None)) is None:
                used = max(used, (share, f"{item.where}, {item.what}"))
            else:
                absent = item.phase != "backward" and f"{item.phase}:{item.mine}" not in results
                wrong = Wrong(item, held[part].check, part, counts[item.phase])
                self.wrong.append(wrong._replace(part=_ABSENT) if absent else wrong)
            counts[item.phase] += 1
            self._count(item, held)
        for cut in (x for x in self._points if f"forward:{x.theirs}" in self._replay.undefined):
            self.tally.complete("forward", [describe_tensor(cut.mine)], _UNDEFINED)
        verdict.summary = (
            f"{sum(counts.values())} {'sketches' if self._replay.condensed else 'tensors'} in a "
            f"step and an eval; uses {used[0]:.0%} of its bounds ({used[1]})"
        )

    def faults(self, fed: Collection[str]) -> list[Wrong]:
        """The independent ones. `fed` are the port's tensors behind the wrong values."""
        tied = {name for x in self._pairing.mismatches for name in x.mine}
        borrowers = {x.where.rpartition(".")[0] for x in self._pairing.mismatches if x.theirs}
        wrong = independent(self.wrong, {*fed, *tied}, self._pairing.loss_apart)
        return [x for x in wrong if not (tied and x.item.where in borrowers)][:_MOST_FINDINGS]

    def findings(self, wrong: list[Wrong], batch: Arrays, declared: list[Finding]) -> list[Finding]:
        explainer = Explainer(self._pairing, self._points, self._replay, self._weights, batch)
        # A slip in a class shows in every block. The first of each kind is explained first.
        kinds = [re.sub(r"\d+", "", x.item.where) for x in wrong]
        ranked = sorted(range(len(wrong)), key=lambda i: kinds[:i].count(kinds[i]))
        findings = []
        for index, own in enumerate(wrong):
            first = all(x.item.phase != own.item.phase for x in wrong[:index])
            finding = explainer.finding(own, first, index in ranked[:_MOST_EXPLAINED])
            findings.append(replace(finding, cause=_PART_CAUSES.get(own.part, finding.cause)))
        return _with_declared(findings, declared)

    def _hold(self, item: Item, results: Arrays, dtype: str) -> dict[str, Ruling]:
        """By the suffix of each part. A gradient that only one side has is held against zeros."""
        replay, name = self._replay, f"{item.phase}:{item.theirs}"
        found, expected = results.get(f"{item.phase}:{item.mine}"), replay.expected.get(name)
        if why := self._obstacle(item, found is not None, expected is not None):
            self.tally.complete(item.phase, [describe_tensor(item.mine)], why)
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

    def _count(self, item: Item, held: dict[str, Ruling]) -> None:
        # A wrong tensor has been told from a right one, which is as sharp as need be.
        own = [(x.resolution, x.source) for x in held.values() if not x.outcome.fails]
        resolution, why = max(own, default=(0.0, ""))
        weight = self._pairing.theirs.tensors.get(item.theirs)
        if f"{item.phase}:{item.theirs}" in self._replay.drowned:
            resolution, why = math.inf, f"a mask drowns the rest in this golden; {_AGAIN}"
        elif weight and weight.used and item.pair and self._is_starved(item.pair):
            resolution, why = math.inf, f"this golden gives its layer a gradient of zero; {_AGAIN}"
        self.tally.judged(item.phase, resolution, why, describe_tensor(item.mine))

    def _is_starved(self, pair: CallPair) -> bool:
        """Whether a golden gives its calls only gradients of zero. A live tape has none such."""
        own = (x for x in self.cuts if x.pair.mine.layer == pair.mine.layer and x.side == "output")
        given = [self._replay.tape[f"gradient:{cut.theirs}"] for cut in own]
        return self._replay.condensed and bool(given) and not any(x.any() for x in given)

    def _terms(self, item: Item) -> int:
        """The longest sum that a layer is likely to hold: over a weight's row, or a channel."""
        theirs, pair = self._pairing.theirs, item.pair or (item.cut and item.cut.pair)
        inside = pair and pair.theirs.layer != LOSS
        shapes = list((pair.theirs.points if pair and inside else theirs.points).values())
        rows = [
            math.prod(x) // min(x[1], x[-1]) if len(x) == 3 else _per_channel(x) for x in shapes
        ]
        own = theirs.layers.get(pair.theirs.layer, {}).values() if pair else ()
        return max([1, *rows, *(math.prod(theirs.tensors[name].shape[1:]) for name in own)])


def _with_declared(measured: list[Finding], others: list[Finding]) -> list[Finding]:
    """A declared difference explains what was measured at its layer, or stands by itself."""
    findings = list(measured)
    for declared in others:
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
