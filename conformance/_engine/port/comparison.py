"""Holding an open port to its trusted side: replay, its own training, then replay in float64."""

from collections.abc import Mapping
from contextlib import nullcontext, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from conformance._core.contract import Arrays
from conformance._core.coverage import Covered
from conformance._core.errors import CannotJudge, Skipped
from conformance._core.text import some
from conformance._core.verdict import Finding, Verdict, demand_sharpness
from conformance._engine.port.client import Batches, PortClient
from conformance._engine.port.layouts import choose_layouts, layout_findings
from conformance._engine.port.modes import judge_graph
from conformance._engine.port.tables import differing_tables
from conformance._engine.port.trusted import LiveModel, StoredModel, graph_name
from conformance._engine.port.updates import run_updates
from conformance._io.goldens.divergences import Divergence
from conformance._io.port.golden import PortGolden, TrustedReplay
from conformance._io.port.survey import Survey
from conformance._io.port.tape import stretches
from conformance._io.recipes import Recipe
from conformance._io.runs.run import RunInfo
from conformance._judge.port import declared
from conformance._judge.port.coverage import Tally, limited
from conformance._judge.port.cuts import Cut, facing_points
from conformance._judge.port.fusion import Arrangement
from conformance._judge.port.independent import confirmed
from conformance._judge.port.pairing import pair
from conformance._judge.port.precision import judge_training
from conformance._judge.port.replay import PortReplay
from conformance._judge.port.updates import judge_updates
from conformance._worker.port.points import LOSS, MODEL, point

_ENDS = (MODEL, LOSS)


@dataclass
class PortOutcome:
    verdicts: list[Verdict] = field(default_factory=list)
    """If one of them differs, it is the last."""
    skipped: list[str] = field(default_factory=list)
    """What the framework said that it lacks, before any work."""
    pairing: dict[str, Any] = field(default_factory=dict)
    golden: str = ""
    """What --update-golden did."""
    converted: str = ""
    """What --convert wrote."""
    info: RunInfo | None = None


class Comparison:
    def __init__(
        self,
        mine: PortClient,
        survey: Survey,
        trusted: LiveModel | StoredModel,
        recipe: Recipe,
        names: dict[str, str],
        batches: Batches,
        listed: list[Divergence],
        pictures: bool,
    ) -> None:
        self._mine, self._trusted, self._recipe, self._names = mine, trusted, recipe, names
        self._batches, self._listed, self._optimizers = batches, listed, mine.has_optimizer
        if self._optimizers != trusted.has_optimizer:
            raise CannotJudge(
                f"{trusted.label} was written {'without' if self._optimizers else 'with'} an "
                "optimizer of its own. Do the same with --optimizer, or write it again."
            )
        survey, trusted.survey = declared.with_losses(survey, trusted.survey, pictures)
        self._pairing = pairing = pair(survey, trusted.survey, names)
        declared.require_shapes(pairing, mine.factory, trusted.label, pictures)
        self._facing = facing_points(pairing)
        self._points = [cut.theirs for cut in self._facing if cut.fits]
        self._unmatched = declared.unmatched_weights(pairing)
        self._layouts = [x.options[0] for x in pairing.fusions]
        self._arrange(self._layouts)
        if isinstance(trusted, LiveModel):
            counted = None if self._outputs is None else list(pairing.outputs.values())
            trusted.arrange([], counted, pairing.loss_apart)
        self._tables, notices = differing_tables(mine, trusted, pairing, names)
        self._own: Arrays = {}
        """The tables that the port keeps."""
        self._notices = declared.pairing_notices(pairing, trusted.label, self._optimizers) + notices
        self._declared = list(declared.declared_findings(pairing, self._optimizers))
        self._replayed: dict[str, list[str]] = {}
        """By phase, what the last replay had to judge."""

    def run(self, dtype: str | None, only_replay: bool = False) -> PortOutcome:
        outcome = PortOutcome(pairing=declared.describe_pairing(self._pairing))
        verdicts, replay = outcome.verdicts, self._trusted.replay(self._points)
        self._note_uncut(replay)
        if dtype == "float64":
            self._open(dtype)
        self._choose_layouts(replay)
        verdict, replay = self._replay_with_tables(replay)
        verdicts.append(verdict)
        if verdict.differs:
            verdict.findings += self._of_graph_alone(verdict)
        elif not only_replay:
            self._require_all_weights("The paired layers agree, each by itself.")
            verdicts.append(self._precision(verdict))
        outcome.info = self._info()
        if not dtype and not verdicts[-1].differs and not only_replay:
            self._add_float64(outcome, replay)
        for verdict in verdicts:
            verdict.notices += self._notices
        demand_sharpness(verdicts)
        return outcome

    def golden(self, batches: list[Arrays], digest: str) -> PortGolden:
        assert isinstance(self._trusted, LiveModel)
        self._require_all_weights("No golden was written.")
        paired = set(self._pairing.tensors.values())
        return self._trusted.golden(
            self._points, paired, self._outputs, self._names, batches, digest
        )

    def save_converted(self, path: Path) -> None:
        assert isinstance(self._trusted, LiveModel)
        self._open("float32")
        self._mine.keep(weight=self._for_mine(self._trusted.built) | self._own)
        self._mine.save(path)

    @property
    def _outputs(self) -> list[str] | None:
        """The trusted ones that are compared, unless both models return the same in one order."""
        pairs, sides = self._pairing.outputs, (self._pairing.mine, self._pairing.theirs)
        if all(list(pairs.items()) == list(enumerate(range(len(x.outputs)))) for x in sides):
            return None
        return [point(MODEL, 0, "output", index) for index in pairs.values()]

    def _open(self, dtype: str) -> None:
        self._mine.open(dtype, self._batches, self._listed)
        self._arrange(self._layouts)

    def _arrange(self, options: list[Arrangement]) -> None:
        counted = None if self._outputs is None else list(self._pairing.outputs)
        layouts = [layout for x in options for layout in x.layouts]
        self._mine.arrange(layouts, counted, self._pairing.loss_apart)

    def _choose_layouts(self, replay: TrustedReplay) -> None:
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
        self._notices += notices

    def _add_float64(self, outcome: PortOutcome, replay: TrustedReplay) -> None:
        opened = False
        try:
            self._open("float64")
            opened = True
            verdict = self._replay(replay)[0]
            # A finding stands, whatever becomes of the worker afterwards.
            with suppress(CannotJudge) if verdict.differs else nullcontext():
                outcome.info = self._info()
        except CannotJudge as reason:
            if isinstance(reason, Skipped) and not opened:
                outcome.skipped.append(f"float64: {str(reason).splitlines()[0]}")
                return
            verdict, tally = self._verdict("replay"), Tally()
            verdict.doubt = (
                f"it did not run to its end: {str(reason).splitlines()[0]} "
                "(--dtype float64 shows all of that; --dtype float32 judges float32 alone)"
            )
            for phase, names in self._replayed.items():
                tally.missed(phase, names, "the replay did not run to its end")
            verdict.coverage = tally.coverage("replay")
        outcome.verdicts.append(verdict)

    def _note_uncut(self, replay: TrustedReplay) -> None:
        taken = set(replay.points)
        left = [x.pair.mine.layer for x in self._facing if x.fits and x.theirs not in taken]
        if left and isinstance(self._trusted, StoredModel):
            self._notices.append(
                "the golden was not cut at these layers, so they are judged with the code around "
                f"them: {some(dict.fromkeys(left))}"
            )

    def _require_all_weights(self, more: str) -> None:
        if self._unmatched:
            raise CannotJudge(
                f"{len(self._unmatched)} weights have no pair, so the models cannot be given the "
                f"same ones: {some(self._unmatched)}. {more} Add the layer that is "
                "missing, or pair them with --map YOURS=TRUSTED."
            )

    def _replay_with_tables(self, replay: TrustedReplay) -> tuple[Verdict, TrustedReplay]:
        """A table that differs is a fault, unless the port needs it so: an inverse, say."""
        verdict, used = self._replay(replay)
        tensors = self._pairing.tensors
        copied = {x.mine: x for x in self._tables if x.mine in tensors}
        if verdict.differs and copied:
            self._own = {name: x.own for name, x in copied.items()}
            self._pairing.tensors = {k: x for k, x in tensors.items() if k not in copied}
            if (again := self._replay(replay))[0].differs:
                self._own, self._pairing.tensors = {}, tensors
            else:
                (verdict, used), copied = again, {}
        shows = any(x.phase in ("forward", "eval") for x in verdict.findings)
        verdict.findings[:0] = (x.finding() for x in self._tables if shows or x.mine in copied)
        if self._tables and not verdict.differs:
            names = some([x.mine for x in self._tables])
            self._notices.append(f"your own tables differ, and give the same results here: {names}")
        return verdict, used

    def _replay(self, replay: TrustedReplay) -> tuple[Verdict, TrustedReplay]:
        """A right port may divide the work among its layers in another way.

        So where tensors differ it is tried again, uncut there. A fault then shows at the next cut.
        """
        verdict, judge = self._measure(replay)
        faults = judge.faults(self._fed(judge))
        wrong = [
            x for x in judge.cuts if x.theirs in judge.suspects and x.pair.mine.layer not in _ENDS
        ]
        sure = judge.not_finite or self._unmatched or self._pairing.mismatches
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
                self._notices.append(text)
                (verdict, judge), faults, replay, self._points = again, [], coarser, points
            else:
                faults = [x for x in faults if x.item.where in {y.where for y in self._declared}]
        batch = self._batches.all[self._batches.replayed]
        verdict.findings = judge.findings(faults, batch, self._declared)
        verdict.findings += self._of_update(verdict, judge.tally)
        judge.tally.missed("buffers", self._unpaired_state(replay), "it moves and has no pair")
        none = {"buffers": Covered(check="replay", why="no buffers are paired")}
        verdict.coverage = none | judge.tally.coverage("replay")
        self._replayed = judge.tally.names
        return verdict, replay

    def _load(self, replay: TrustedReplay) -> PortReplay:
        """Give the port the trusted weights and tensors."""
        weights, between = self._trusted.weights, not self._unmatched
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

    def _precision(self, replayed: Verdict) -> Verdict:
        """A replay speaks for a compiled graph only as far as that agrees with its eager run."""
        mine = {theirs: own for own, theirs in self._pairing.tensors.items()}
        training = self._trusted.training(set(mine), self._outputs)
        outputs = {
            point(MODEL, 0, "output", theirs): point(MODEL, 0, "output", own)
            for own, theirs in self._pairing.outputs.items()
        }
        wanted = ({"outputs": sorted(outputs)} if self._outputs else {}) | training.names
        names = {kind: [(mine | outputs).get(x, "") for x in own] for kind, own in wanted.items()}
        verdict, found = self._verdict("precision"), self._mine.train(names)
        judge_training(verdict, found, names, training, self._replayed)
        if not verdict.differs:
            graph = judge_graph(verdict, self._mine, self._pairing.mine)
            replayed.coverage = limited(replayed.coverage, graph)
        else:
            verdict.findings[:0] = self._of_graph_alone(verdict)
        return verdict

    def _of_graph_alone(self, other: Verdict) -> list[Finding]:
        """The graph is held to its own eager run, so its faults are independent of all others."""
        verdict = self._verdict("precision")
        with suppress(CannotJudge):
            judge_graph(verdict, self._mine, self._pairing.mine)
        places = {x.where.rpartition(".")[0] for x in other.findings if other.check == "replay"}
        places |= {x.where for x in other.findings if other.check == "replay"}
        return [x for x in verdict.findings[:1] if x.where.rpartition(".")[0] not in places]

    def _for_mine(self, arrays: Mapping[str, Any]) -> dict[str, Any]:
        tensors, paired = (
            self._pairing.mine.tensors,
            (self._pairing.tensors | self._pairing.copies).items(),
        )
        return {k: arrays[x].reshape(tensors[k].shape) for k, x in paired if x in arrays}

    def _verdict(self, check: str) -> Verdict:
        return Verdict(
            target=self._mine.label,
            recipe=self._recipe.name,
            check=check,
            dtype=self._mine.setup.dtype,
            against=self._trusted.label,
            divergences=list(dict.fromkeys([*self._mine.divergences, *self._trusted.divergences])),
        )

    def _info(self) -> RunInfo:
        return RunInfo(
            target=self._mine.label,
            recipe=self._recipe.name,
            recipe_digest=self._recipe.digest,
            inputs_digest="",
            model="",
            dtype=self._mine.setup.dtype,
            evidence=self._mine.evidence(),
            losses=[],
            evaluations=[],
            state_checksum="",
            **self._mine.environment,
        )
