"""Putting a wrong tensor of a port's replay into words: its place and its cause."""

from collections.abc import Iterator
from contextlib import suppress

import numpy as np

from conformance._core.contract import Array, Arrays
from conformance._core.verdict import Finding
from conformance._port.checks.between import cause_between
from conformance._port.checks.causes import PAIRS, lookup_cause, operator_cause, unlike_settings
from conformance._port.checks.cuts import THE_LOSS_IN_WORDS, Cut, Item
from conformance._port.checks.independent import Wrong
from conformance._port.checks.losses import loss_cause
from conformance._port.checks.pairing import Pairing, kind
from conformance._port.files.golden import TrustedReplay
from conformance._port.files.survey import LayerCall
from conformance._port.files.tape import stretches
from conformance._port.worker.points import MODEL, point
from conformance._spec.call import TensorCheck
from conformance._spec.causes.explain import NO_CAUSE, find_cause
from conformance._spec.causes.fit import Kind
from conformance._spec.operators.batch_norm import BIASED_VARIANCE_CAUSE

_LOOKED_BACK = 16


class Explainer:
    def __init__(
        self,
        pairing: Pairing,
        points: list[Cut],
        replay: TrustedReplay,
        weights: Arrays,
        batch: Arrays,
    ) -> None:
        self._pairing, self._points, self._replay = pairing, points, replay
        self._weights, self._batch = weights, batch

    def finding(self, wrong: Wrong, first: bool, with_cause: bool) -> Finding:
        """`first` is in its phase."""
        item, check = wrong.item, wrong.check
        where, pair, cause = item.where, item.pair, ""
        context = item.what + f"; {wrong.before} before it agree" * (first and wrong.before > 0)
        unknown = True
        if with_cause and (cause := self._computed_cause(item, check)):
            unknown = False
        elif with_cause:
            fitted = find_cause([check])[1]
            unknown = fitted.kind is Kind.UNKNOWN
            # Where the wrong elements of a sketch lie says nothing.
            cause = NO_CAUSE if unknown and self._replay.condensed else fitted.text
        if item.cut and item.phase == "forward" and (misfit := self._misfit_before(item.cut)):
            pair, (mine, theirs), unknown = misfit.pair, misfit.shapes, True
            where = pair.mine.layer if misfit.side == "output" else f"before {pair.mine.layer}"
            context, cause = f"its {misfit.side} is {mine}; its pair's is {theirs}", NO_CAUSE
        near = pair or (item.cut and where != THE_LOSS_IN_WORDS and item.cut.pair)
        unlike = unlike_settings(self._pairing, near, around=not pair) if near else ""
        if near and unknown:
            cause = unlike or cause
            if item.mine in self._pairing.mine.biased:
                cause = BIASED_VARIANCE_CAUSE
        elif unlike and with_cause:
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
        return Finding(
            step=int(item.phase == "eval"),
            phase=item.phase,
            where=where or "the model",
            error=error,
            allowed=allowed,
            cause=cause,
            context=context,
        )

    def _computed_cause(self, item: Item, check: TensorCheck) -> str:
        """A golden has no tensors to compute with."""
        if not item.cut or item.phase == "backward" or self._replay.condensed:
            return ""
        if item.pair:
            return self._of_layer(item, item.pair.theirs, check)
        if item.phase == "eval":
            return ""
        theirs, call = self._pairing.theirs, item.cut.pair.theirs
        end = theirs.calls.index(call) if call in theirs.calls else len(theirs.calls)
        before = theirs.calls[max(end - _LOOKED_BACK, 0) : end]
        sources = list(self._sources(before))
        if item.where == THE_LOSS_IN_WORDS:
            return loss_cause(check, [*self._outputs(), *sources[-1:]], self._batch)
        terms = dict(self._terms(before))
        return cause_between(check, sources, terms, self._batch, set(self._bases()))

    def _of_layer(self, item: Item, call: LayerCall, check: TensorCheck) -> str:
        theirs, tape = self._pairing.theirs, self._replay.tape
        name, own = point(call.layer, call.number, "input", 0), theirs.layers[call.layer]
        if not call.inputs and "weight" in own:
            return lookup_cause(check, self._weights[own["weight"]])
        if len(call.inputs) != 1 or (key := f"value:{name}") not in tape:
            return ""
        factor = stretches({key: tape[key]}, theirs).get(name, 1) if item.phase == "eval" else 1
        weights = (self._weights[x] for x in own.values())
        return operator_cause(check, [factor * tape[key], *weights], theirs.modules[call.layer])

    def _given(self, call: LayerCall) -> Array | None:
        found = self._replay.tape.get(f"value:{point(call.layer, call.number, 'output', 0)}")
        return None if found is None else found.astype(np.float64)

    def _sources(self, calls: list[LayerCall]) -> Iterator[Array]:
        """What the layers with a matrix gave. An uncut one is taken for a projection."""
        last = None
        for call in calls:
            own = {k: self._weights[x] for k, x in self._pairing.theirs.layers[call.layer].items()}
            given, weight = self._given(call), own.get("weight", np.zeros(0))
            if given is None and last is not None and weight.ndim == 2 and call.inputs:
                matrix = weight.T if weight.shape[1] == last.shape[-1] else weight
                if list(last.shape) == call.inputs[0] and len(matrix) == last.shape[-1]:
                    yield last @ matrix + own.get("bias", 0)
            elif given is not None and weight.ndim > 1:
                yield given
            last = last if given is None else given

    def _terms(self, calls: list[LayerCall]) -> Iterator[tuple[str, Array]]:
        """The nearest first. What reached a layer is also what a shortcut carries past it."""
        for cut in (x for x in reversed(self._points) if x.pair.theirs in calls):
            reached = self._replay.expected.get(f"forward:{cut.theirs}")
            if reached and cut.side == "input":
                yield f"the input of {cut.pair.mine.layer}", reached.value
            elif reached:
                yield (
                    f"the output of {cut.pair.mine.layer}",
                    self._replay.tape[f"value:{cut.theirs}"],
                )

    def _outputs(self) -> Iterator[Array]:
        for name in (x for x in self._replay.points if x.startswith(MODEL)):
            reached = self._replay.expected[f"forward:{name}"].value
            yield self._replay.tape[f"value:{name}"] if self._pairing.loss_apart else reached

    def _bases(self) -> Iterator[float]:
        """Of the trusted tables that could be rotary frequencies."""
        for name, x in self._weights.items():
            buffer = self._pairing.theirs.tensors[name].treatment == "buffer"
            if buffer and x.ndim == 1 and x.size > 1 and x[0] == 1 and 0 < x[1] < 1:
                with suppress(OverflowError):
                    yield float(f"{float(x[1]) ** -x.size:.4g}")

    def _misfit_before(self, cut: Cut) -> Cut | None:
        """Where the shapes part, if they meet again only here."""
        found = None
        for other in reversed(self._points[: self._points.index(cut)]):
            if other.fits:
                break
            found = found if other.is_rearranged else other
        return found
