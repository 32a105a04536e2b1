"""Checking a port from end to end: replay in float32, its own training, then replay in float64."""

from collections.abc import Mapping
from contextlib import ExitStack, closing, nullcontext, suppress
from dataclasses import dataclass, field
from typing import Any

from conformance._core.contract import Arrays, Batch
from conformance._core.coverage import Covered
from conformance._core.errors import CannotJudge, Skipped
from conformance._core.text import some
from conformance._core.verdict import Verdict, demand_sharpness
from conformance._engine.goldens import check_writable, golden_root
from conformance._engine.pool import Pool
from conformance._engine.port.client import PortClient
from conformance._engine.port.modes import judge_graph
from conformance._engine.port.request import PortRequest
from conformance._engine.port.tables import differing_tables
from conformance._engine.port.trusted import LiveModel, StoredModel, graph_name
from conformance._io.goldens.divergences import Divergence, load_divergences
from conformance._io.inputs import inputs_digest, open_feed
from conformance._io.port.golden import (
    TrustedReplay,
    golden_folder,
    load_port_golden,
    save_port_golden,
)
from conformance._io.port.tape import stretches
from conformance._io.recipes import Recipe
from conformance._io.runs.run import RunInfo
from conformance._io.targets import find_target
from conformance._judge.port import declared
from conformance._judge.port.coverage import Tally, limited
from conformance._judge.port.cuts import facing_points
from conformance._judge.port.pairing import Pairing, pair
from conformance._judge.port.precision import judge_training
from conformance._judge.port.replay import PortReplay
from conformance._worker.port.points import MODEL


@dataclass
class PortOutcome:
    verdicts: list[Verdict] = field(default_factory=list)
    """If one of them differs, it is the last."""
    skipped: list[str] = field(default_factory=list)
    """What the framework said that it lacks, before any work."""
    pairing: dict[str, Any] = field(default_factory=dict)
    golden: str = ""
    """What --update-golden did."""
    info: RunInfo | None = None


def check_model(request: PortRequest, recipe: Recipe, pool: Pool) -> PortOutcome:
    request.validate(recipe)
    if pool.settings.channels_last:
        raise CannotJudge(
            "--channels-last is for built-in models. Choose your model's in its factory."
        )
    root = golden_root(request.golden_dir)
    if request.update_golden:
        check_writable(root)
    listed, folder = load_divergences(root), golden_folder(root, recipe.name, request.model)
    with open_feed(recipe) as feed:
        batches = [Batch(*x) for x in (feed.held_out(), *feed.training(0, recipe.steps))]
        digest = f"{recipe.digest}-{inputs_digest({}, feed, recipe.steps)}"
    names = dict(request.names)
    with ExitStack() as stack:
        mine = PortClient(find_target(request.target), request.model, recipe, pool, request.python)
        stack.callback(mine.close)
        if request.against:
            other = find_target(request.against), request.against_model, recipe, pool
            side = stack.enter_context(closing(PortClient(*other, request.against_python)))
            survey = mine.open("float32", batches, listed)
            trusted: LiveModel | StoredModel = LiveModel(side, batches, listed)
        else:
            golden = load_port_golden(folder, digest)
            survey, trusted = mine.open("float32", batches, listed), StoredModel(golden)
            names = golden.header.map | names
        pairing = pair(survey, trusted.survey, names)
        declared.require_shapes(pairing, request.model, trusted.label)
        check = _Check(mine, trusted, pairing, recipe, names)
        outcome = check.run(request.dtype, batches, listed)
        if request.update_golden:
            assert isinstance(trusted, LiveModel)
            check.require_all_weights("No golden was written.")
            made = trusted.golden(check.points, set(pairing.tensors.values()), names, digest)
            outcome.golden = save_port_golden(folder, made)
    return outcome


class _Check:
    def __init__(
        self,
        mine: PortClient,
        trusted: LiveModel | StoredModel,
        pairing: Pairing,
        recipe: Recipe,
        names: Mapping[str, str],
    ) -> None:
        self._mine, self._trusted, self._pairing, self._recipe = mine, trusted, pairing, recipe
        self._facing = facing_points(pairing)
        self._unmatched = declared.unmatched_weights(pairing)
        self._tables, notices = differing_tables(mine, trusted, pairing, names)
        self._own: Arrays = {}
        """The tables that the port keeps."""
        self._notices = declared.pairing_notices(pairing, trusted.label) + notices
        self.points = [cut.theirs for cut in self._facing if cut.fits]
        self._replayed: dict[str, list[str]] = {}
        """By phase, what the last replay had to judge."""

    def run(self, dtype: str | None, batches: list[Batch], listed: list[Divergence]) -> PortOutcome:
        outcome = PortOutcome(pairing=declared.describe_pairing(self._pairing))
        verdicts, replay = outcome.verdicts, self._trusted.replay(self.points)
        self._note_uncut(replay)
        if dtype == "float64":
            self._mine.open(dtype, batches, listed)
        verdict, replay = self._replay_with_tables(replay)
        verdicts.append(verdict)
        if not verdict.differs:
            self.require_all_weights("The paired layers agree, each by itself.")
            verdicts.append(self._precision(verdict))
        outcome.info = self._info()
        if not dtype and not verdicts[-1].differs:
            self._add_float64(outcome, replay, batches, listed)
        for verdict in verdicts:
            verdict.notices += self._notices
        demand_sharpness(verdicts)
        return outcome

    def _add_float64(
        self,
        outcome: PortOutcome,
        replay: TrustedReplay,
        batches: list[Batch],
        listed: list[Divergence],
    ) -> None:
        opened = False
        try:
            self._mine.open("float64", batches, listed)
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

    def require_all_weights(self, more: str) -> None:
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
        self._mine.keep(weight=self._for_mine(self._trusted.weights) | self._own)
        verdict, judge = self._judge(replay)
        self._replayed = judge.tally.names
        wrong = [x for x in judge.cuts if x.theirs in judge.suspects and x.pair.mine.layer != MODEL]
        sure = judge.not_finite or self._unmatched or any(declared.declared_findings(self._pairing))
        if not wrong or sure or not isinstance(self._trusted, LiveModel):
            return verdict, replay
        points = [cut.theirs for cut in judge.cuts if cut not in wrong]
        again, judge = self._judge(coarser := self._trusted.replay(points))
        if again.differs:
            return verdict, replay
        names = some(dict.fromkeys(cut.pair.mine.layer for cut in wrong))
        self._notices.append(f"these layers agree only together with what is around them: {names}")
        self.points, self._replayed = points, judge.tally.names
        return again, coarser

    def _judge(self, replay: TrustedReplay) -> tuple[Verdict, PortReplay]:
        weights, between = self._trusted.weights, not self._unmatched
        judge = PortReplay(self._pairing, self._facing, replay, weights, between)
        tape = {
            kind: {cut.mine: cut.to_mine(replay.tape[f"{kind}:{cut.theirs}"]) for cut in judge.cuts}
            for kind in ("value", "gradient")
        }
        self._mine.keep(moved=self._for_mine(replay.moved), **tape)
        theirs = stretches(replay.tape, self._pairing.theirs)
        own = {cut.mine: theirs[cut.theirs] for cut in judge.cuts if cut.theirs in theirs}
        results = self._mine.cut(graph_name(replay.points), own)
        verdict = judge.fill(self._verdict("replay"), results)
        judge.tally.missed("buffers", self._unpaired_state(replay), "it moves and has no pair")
        none = {"buffers": Covered(check="replay", why="no buffers are paired")}
        verdict.coverage = none | judge.tally.coverage("replay")
        return verdict, judge

    def _unpaired_state(self, replay: TrustedReplay) -> list[str]:
        """The trusted buffers that a step changes, and that nothing of the port's is held to."""
        left, first = self._pairing.unpaired(self._pairing.theirs)[1], self._trusted.weights
        moved = (x for x in left if x in replay.moved and (replay.moved[x] != first[x]).any())
        return [f"the trusted {name}" for name in moved]

    def _precision(self, replayed: Verdict) -> Verdict:
        """A replay speaks for a compiled graph only as far as that agrees with its eager run."""
        mine = {theirs: own for own, theirs in self._pairing.tensors.items()}
        training = self._trusted.training(set(mine))
        names = {kind: [mine[name] for name in own] for kind, own in training.names.items()}
        verdict, found = self._verdict("precision"), self._mine.train(names)
        judge_training(verdict, found, names, training, self._replayed)
        if self._mine.setup.mode != "dynamic" and not verdict.differs:
            graph = judge_graph(verdict, self._mine, self._pairing.mine)
            replayed.coverage = limited(replayed.coverage, graph)
        return verdict

    def _for_mine(self, arrays: Mapping[str, Any]) -> dict[str, Any]:
        tensors, paired = self._pairing.mine.tensors, self._pairing.tensors.items()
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
