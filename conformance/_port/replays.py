"""Replaying an open port on its trusted side's tensors, and its optimizer on the probe's."""

from collections.abc import Callable, Mapping
from typing import Any

from conformance._core.contract import Arrays
from conformance._core.coverage import Covered
from conformance._core.text import some
from conformance._core.verdict import Finding, Verdict
from conformance._judge.tally import Tally
from conformance._port.checks import declared
from conformance._port.checks.cuts import Cut, facing_points
from conformance._port.checks.fusion import Arrangement
from conformance._port.checks.independent import confirmed
from conformance._port.checks.pairing import Pairing
from conformance._port.checks.replay import PortReplay
from conformance._port.checks.updates import judge_updates
from conformance._port.client import Batches, PortClient
from conformance._port.files.golden import TrustedReplay
from conformance._port.files.tape import stretches
from conformance._port.layouts import choose_layouts, layout_findings
from conformance._port.tables import differing_tables
from conformance._port.trusted import LiveModel, StoredModel, graph_name
from conformance._port.updates import run_updates
from conformance._port.worker.points import LOSS, MODEL, point

_ENDS = (MODEL, LOSS)


class Replays:
    def __init__(
        self,
        mine: PortClient,
        trusted: LiveModel | StoredModel,
        pairing: Pairing,
        names: Mapping[str, str],
        batches: Batches,
        new_verdict: Callable[[str], Verdict],
    ) -> None:
        self._mine, self._trusted, self._pairing, self._names = mine, trusted, pairing, names
        self._batches, self._verdict, self._optimizers = batches, new_verdict, mine.has_optimizer
        self._facing = facing_points(pairing)
        self.points = [cut.theirs for cut in self._facing if cut.fits]
        self.unmatched = declared.unmatched_weights(pairing)
        self._layouts = [x.options[0] for x in pairing.fusions]
        self._arrange(self._layouts)
        if isinstance(trusted, LiveModel):
            counted = None if self.outputs is None else list(pairing.outputs.values())
            trusted.arrange([], counted, pairing.loss_apart)
        self._tables, notices = differing_tables(mine, trusted, pairing, names)
        self._own: Arrays = {}
        """The tables that the port keeps."""
        self.notices = declared.pairing_notices(pairing, trusted.label, self._optimizers) + notices
        self._declared = list(declared.declared_findings(pairing, self._optimizers))
        self.replayed: dict[str, list[str]] = {}
        """By phase, what the last replay had to judge."""

    def rearrange(self) -> None:
        """After the port has been built anew."""
        self._arrange(self._layouts)

    def give(self, weights: Arrays) -> None:
        self._mine.keep(weight=self._for_mine(weights) | self._own)

    @property
    def outputs(self) -> list[str] | None:
        """The trusted ones that are compared, unless both models return the same in one order."""
        pairs, sides = self._pairing.outputs, (self._pairing.mine, self._pairing.theirs)
        if all(list(pairs.items()) == list(enumerate(range(len(x.outputs)))) for x in sides):
            return None
        return [point(MODEL, 0, "output", index) for index in pairs.values()]

    def _arrange(self, options: list[Arrangement]) -> None:
        counted = None if self.outputs is None else list(self._pairing.outputs)
        layouts = [layout for x in options for layout in x.layouts]
        self._mine.arrange(layouts, counted, self._pairing.loss_apart)

    def choose_layouts(self, replay: TrustedReplay) -> None:
        if not self._pairing.fusions:
            return
        judge = self._load(replay)

        def wrong_with(options: list[Arrangement]) -> list[Cut]:
            self._arrange(options)
            return judge.wrong_values(self._mine.forward(), self._mine.setup.dtype)

        self._layouts = choose_layouts(self._pairing, judge.cuts, wrong_with)
        self._arrange(self._layouts)
        findings, notices = layout_findings(self._pairing, self._layouts, self._names)
        self._declared += findings
        self.notices += notices

    def note_uncut(self, replay: TrustedReplay) -> None:
        taken = set(replay.points)
        cuts = (x for x in self._facing if x.fits and not self._is_dropout(x))
        left = [x.pair.mine.layer for x in cuts if x.theirs not in taken]
        if left and isinstance(self._trusted, StoredModel):
            self.notices.append(
                "the golden was not cut at these layers, so they are judged with the code around "
                f"them: {some(dict.fromkeys(left))}"
            )

    @property
    def lasting_points(self) -> list[str]:
        """For a golden, which must serve a port that comes to spell its dropout another way."""
        around_dropout = {x.theirs for x in self._facing if self._is_dropout(x)}
        return [name for name in self.points if name not in around_dropout]

    def _is_dropout(self, cut: Cut) -> bool:
        """Whether its layer has no weights, and is random in either model."""
        pairing = self._pairing
        return pairing.is_random(cut.pair) and not pairing.theirs.layers[cut.pair.theirs.layer]

    def cuts(self, replay: TrustedReplay) -> list[Cut]:
        """Those of that replay. The port is given the trusted weights again."""
        return self._load(replay).cuts

    def replay_with_tables(self, replay: TrustedReplay) -> tuple[Verdict, TrustedReplay]:
        """A table that differs is a fault, unless the port needs it so: an inverse, say."""
        verdict, used = self.replay(replay)
        tensors = self._pairing.tensors
        copied = {x.mine: x for x in self._tables if x.mine in tensors}
        if verdict.differs and copied:
            self._own = {name: x.own for name, x in copied.items()}
            self._pairing.tensors = {k: x for k, x in tensors.items() if k not in copied}
            if (again := self.replay(replay))[0].differs:
                self._own, self._pairing.tensors = {}, tensors
            else:
                (verdict, used), copied = again, {}
        shows = any(x.phase in ("forward", "eval") for x in verdict.findings)
        verdict.findings[:0] = (x.finding() for x in self._tables if shows or x.mine in copied)
        if self._tables and not verdict.differs:
            names = some([x.mine for x in self._tables])
            self.notices.append(f"your own tables differ, and give the same results here: {names}")
        return verdict, used

    def replay(self, replay: TrustedReplay) -> tuple[Verdict, TrustedReplay]:
        """A right port may divide the work among its layers in another way.

        So where tensors differ it is tried again, uncut there. A fault then shows at the next cut.
        """
        verdict, judge = self._measure(replay)
        faults = judge.faults(self._fed(judge))
        wrong = [
            x for x in judge.cuts if x.theirs in judge.suspects and x.pair.mine.layer not in _ENDS
        ]
        sure = judge.not_finite or self.unmatched or self._pairing.mismatches
        if wrong and not sure and isinstance(self._trusted, LiveModel):
            points = [cut.theirs for cut in judge.cuts if cut not in wrong]
            again = self._measure(coarser := self._trusted.replay(points))
            if again[1].wrong:
                fed = self._fed(again[1])
                still = [
                    x
                    for x in again[1].wrong
                    if x.item.phase != "backward" or x.item.mine not in fed
                ]
                self._load(replay)
                faults = confirmed(faults, still, {x.mine for x in wrong}, self._mine.feeding)
            elif not self._declared:
                names = some(dict.fromkeys(cut.pair.mine.layer for cut in wrong))
                text = f"these layers agree only together with what is around them: {names}"
                self.notices.append(text)
                (verdict, judge), faults, replay, self.points = again, [], coarser, points
            else:
                faults = [x for x in faults if x.item.where in {y.where for y in self._declared}]
        batch = self._batches.all[self._batches.replayed]
        verdict.findings = judge.findings(faults, batch, self._declared)
        verdict.findings += self._of_update(verdict, judge.tally)
        judge.tally.complete("buffers", self._unpaired_state(replay), "it moves and has no pair")
        none = {"buffers": Covered(check="replay", why="no buffers are paired")}
        verdict.coverage = none | judge.tally.coverage("replay")
        self.replayed = judge.tally.names
        return verdict, replay

    def _load(self, replay: TrustedReplay) -> PortReplay:
        """Give the port the trusted weights and tensors."""
        weights, between = self._trusted.weights, not self.unmatched
        judge = PortReplay(self._pairing, self._facing, replay, weights, between)
        tape = {
            kind: {cut.mine: cut.to_mine(replay.tape[f"{kind}:{cut.theirs}"]) for cut in judge.cuts}
            for kind in ("value", "gradient")
        }
        own = self._for_mine(weights) | self._own
        self._mine.keep(weight=own, moved=self._for_mine(replay.moved), **tape)
        return judge

    def _measure(self, replay: TrustedReplay) -> tuple[Verdict, PortReplay]:
        judge, theirs = self._load(replay), stretches(replay.tape, self._pairing.theirs)
        own = {cut.mine: theirs[cut.theirs] for cut in judge.cuts if cut.theirs in theirs}
        verdict = self._verdict("replay")
        judge.measure(verdict, self._mine.cut(graph_name(replay.points), own))
        return verdict, judge

    def _fed(self, judge: PortReplay) -> set[str]:
        """What feeds the wrong values. Either model may lack a path that the other has."""
        cuts = judge.wrong_forward
        fed = set(self._mine.feeding([x.mine for x in cuts])) if cuts else set()
        if cuts and isinstance(self._trusted, LiveModel) and self._trusted.points == judge.points:
            theirs = self._trusted.feeding([x.theirs for x in cuts])
            fed |= {x.item.mine for x in judge.wrong if x.item.theirs in theirs}
        return fed

    def _of_update(self, verdict: Verdict, tally: Tally) -> list[Finding]:
        if not self._optimizers:
            declared.count_treatments(self._pairing, tally)
            return []
        mine = {theirs: own for own, theirs in self._pairing.tensors.items()}
        trusted = self._trusted.updates(set(mine))
        found = run_updates(self._mine, self._pairing.mine, trusted, mine)
        return judge_updates(verdict, tally, found, trusted, len(self._batches.all) - 1)

    def _unpaired_state(self, replay: TrustedReplay) -> list[str]:
        """The trusted buffers that a step changes, and that nothing of the port's is held to."""
        left, first = self._pairing.unpaired(self._pairing.theirs)[1], self._trusted.weights
        moved = (x for x in left if x in replay.moved and (replay.moved[x] != first[x]).any())
        return [f"the trusted {name}" for name in moved]

    def _for_mine(self, arrays: Mapping[str, Any]) -> dict[str, Any]:
        tensors, paired = (
            self._pairing.mine.tensors,
            (self._pairing.tensors | self._pairing.copies).items(),
        )
        return {k: arrays[x].reshape(tensors[k].shape) for k, x in paired if x in arrays}
