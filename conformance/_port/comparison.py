"""Holding an open port to its trusted side: replay, its own training, then replay in float64."""

from contextlib import nullcontext, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from conformance._core.contract import Arrays
from conformance._core.errors import CannotJudge, Skipped
from conformance._core.text import some
from conformance._core.verdict import Finding, Verdict, demand_sharpness, in_order
from conformance._io.goldens.divergences import Divergence
from conformance._io.recipes import Recipe
from conformance._io.runs.run import RunInfo
from conformance._judge.tally import Tally
from conformance._port.checks import declared
from conformance._port.checks.coverage import limited
from conformance._port.checks.matching import pair
from conformance._port.checks.precision import judge_training
from conformance._port.client import Batches, PortClient
from conformance._port.drops import DropCheck
from conformance._port.files.drops import Drops
from conformance._port.files.golden import PortGolden, TrustedReplay
from conformance._port.files.survey import Survey
from conformance._port.modes import judge_graph
from conformance._port.replays import Replays
from conformance._port.trusted import LiveModel, StoredModel
from conformance._port.worker.points import MODEL, point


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


class PortComparison:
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
        self._batches, self._listed = batches, listed
        if mine.has_optimizer != trusted.has_optimizer:
            raise CannotJudge(
                f"{trusted.label} was written {'without' if mine.has_optimizer else 'with'} an "
                "optimizer of its own. Do the same with --optimizer, or write it again."
            )
        survey, trusted.survey = declared.with_losses(survey, trusted.survey, pictures)
        self._pairing = pairing = pair(survey, trusted.survey, names)
        declared.require_shapes(pairing, mine.factory, trusted.label, pictures)
        self._replays = Replays(mine, trusted, pairing, names, batches, self._verdict)
        self._drops: Drops | None = None
        """The trusted model's, once they are measured."""

    def run(self, dtype: str | None, only_replay: bool = False) -> PortOutcome:
        outcome = PortOutcome(pairing=declared.describe_pairing(self._pairing))
        verdicts, replay = outcome.verdicts, self._trusted.replay(self._replays.points)
        self._replays.note_uncut(replay)
        if dtype == "float64":
            self._open(dtype)
        self._replays.choose_layouts(replay)
        verdict, replay = self._replays.replay_with_tables(replay)
        verdicts.append(verdict)
        if not self._replays.unmatched:
            self._add_drops(verdict, replay)
        if verdict.differs:
            verdict.findings += self._of_graph_alone(verdict)
        elif not only_replay:
            self._require_all_weights("The paired layers agree, each by itself.")
            verdicts.append(self._precision(verdict))
        outcome.info = self._info()
        if not dtype and not verdicts[-1].differs and not only_replay:
            self._add_float64(outcome, replay)
        for verdict in verdicts:
            verdict.notices += self._replays.notices
        demand_sharpness(verdicts)
        return outcome

    def golden(self, batches: list[Arrays], digest: str) -> PortGolden:
        assert isinstance(self._trusted, LiveModel)
        self._require_all_weights("No golden was written.")
        paired = set(self._pairing.tensors.values())
        points, outputs = self._replays.lasting_points, self._replays.outputs
        return self._trusted.golden(
            points, paired, outputs, self._names, batches, digest, self._drops
        )

    def save_converted(self, path: Path) -> None:
        assert isinstance(self._trusted, LiveModel)
        self._open("float32")
        self._replays.give(self._trusted.built)
        self._mine.save(path)

    def _open(self, dtype: str) -> None:
        self._mine.open(dtype, self._batches, self._listed)
        self._replays.rearrange()

    def _add_drops(self, verdict: Verdict, replay: TrustedReplay) -> None:
        """A replay runs without dropout, so its verdict holds only if that agrees too."""
        if not (self._pairing.mine.random or self._pairing.theirs.random):
            return
        check = DropCheck(self._mine, self._trusted, self._pairing, self._replays.cuts(replay))
        found, self._drops = check.run(), check.measured
        verdict.notices += check.notices
        if found.findings:
            verdict.findings = in_order([*verdict.findings, *dict.fromkeys(found.findings)])
        if found.doubts and not verdict.differs:
            verdict.doubt = (
                f"dropout was not compared: {some(dict.fromkeys(found.doubts), 3, '; ')}"
            )

    def _add_float64(self, outcome: PortOutcome, replay: TrustedReplay) -> None:
        opened = False
        try:
            self._open("float64")
            opened = True
            verdict = self._replays.replay(replay)[0]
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
            for phase, names in self._replays.replayed.items():
                tally.complete(phase, names, "the replay did not run to its end")
            verdict.coverage = tally.coverage("replay")
        outcome.verdicts.append(verdict)

    def _require_all_weights(self, more: str) -> None:
        if left := self._replays.unmatched:
            raise CannotJudge(
                f"{len(left)} weights have no pair, so the models cannot be given the same ones: "
                f"{some(left)}. {more} Add the layer that is missing, or pair them with "
                "--map YOURS=TRUSTED."
            )

    def _precision(self, replayed: Verdict) -> Verdict:
        """A replay speaks for a compiled graph only as far as that agrees with its eager run."""
        mine = {theirs: own for own, theirs in self._pairing.tensors.items()}
        training = self._trusted.training(set(mine), self._replays.outputs)
        outputs = {
            point(MODEL, 0, "output", theirs): point(MODEL, 0, "output", own)
            for own, theirs in self._pairing.outputs.items()
        }
        wanted = ({"outputs": sorted(outputs)} if self._replays.outputs else {}) | training.names
        mine |= outputs
        names = {kind: [mine.get(x, "") for x in own] for kind, own in wanted.items()}
        verdict, found = self._verdict("precision"), self._mine.train(names)
        judge_training(verdict, found, names, training, self._replays.replayed)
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
