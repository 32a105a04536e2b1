"""One `conformance run`, from its recipe to each target's saved run and verdicts."""

from collections.abc import Callable, Mapping
from contextlib import ExitStack, closing
from dataclasses import dataclass, field
from pathlib import Path

from msgspec.structs import replace

from conformance._core.errors import CannotJudge
from conformance._core.verdict import Verdict, Word, demand_sharpness, exit_status_of, worst_word
from conformance._engine.checker import Checker
from conformance._engine.training.group import RunGroup
from conformance._engine.training.lockstep import Lockstep
from conformance._engine.training.plan import Plan, RunOptions
from conformance._engine.training.resume_point import find_resume_point
from conformance._engine.training.saved_run import SavedRun
from conformance._io.files import claimed
from conformance._io.inputs import inputs_digest, make_weights, open_feed, weights_digest
from conformance._io.recipes import Recipe
from conformance._io.recipes.length import GOLDEN_STEPS, golden_steps, in_steps, with_period
from conformance._io.runs import checkpoint
from conformance._io.runs.run import Run, RunInfo
from conformance._io.targets import REFERENCE, KnownTarget
from conformance._judge.checks import new_verdict
from conformance._judge.envelope import accuracy_findings


@dataclass
class RunOutcome:
    label: str
    folder: Path
    error: str = ""
    info: RunInfo | None = None
    verdicts: list[Verdict] = field(default_factory=list)
    remarks: list[str] = field(default_factory=list)

    @property
    def finite(self) -> bool:
        return self.info is None or self.info.finite

    @property
    def word(self) -> Word:
        own: Word = "differs" if not self.finite else "inconclusive" if self.error else "conforms"
        return worst_word([own, *(verdict.word for verdict in self.verdicts)])

    def status(self, allow_inconclusive: bool) -> int:
        return exit_status_of(self.word, allow_inconclusive and not self.error)


class Session:
    """`say` gets the lines that report progress, and `warn` each target's error when it happens."""

    def __init__(
        self, checker: Checker, say: Callable[[str], None], warn: Callable[[str], None]
    ) -> None:
        self._checker, self._say, self._warn = checker, say, warn
        self._outcomes: dict[str, RunOutcome] = {}

    def run(
        self, recipe: Recipe, dtypes: Mapping[KnownTarget, str], choices: RunOptions, judged: bool
    ) -> dict[str, RunOutcome]:
        """With `judged`, the recipe must have a golden."""
        pool = self._checker.pool
        with ExitStack() as stack:
            feed = stack.enter_context(open_feed(recipe))
            for note in feed.notes:
                self._say(note)
            whole, first = (x(recipe, feed.steps_per_epoch) for x in (in_steps, golden_steps))
            if recipe.data.path and not judged:
                first = replace(with_period(whole), steps=min(first.steps, GOLDEN_STEPS))
            weights = make_weights(recipe)
            # Without a golden to meet, a bad image is left to show in its turn.
            of_weights = weights_digest(weights)
            digest = f"{of_weights}+{feed.fingerprint}"
            if judged or not recipe.data.path:
                digest = inputs_digest(weights, feed, first.steps)
            self._plan = plan = Plan(
                choices=choices,
                recipe=whole,
                golden_steps=first,
                feed=feed,
                inputs_digest=digest,
                weights_digest=of_weights,
                golden=self._checker.store.golden(first, digest) if judged else None,
                divergences=self._checker.store.divergences,
            )
            for dtype in dtypes.values() if judged else ():
                self._checker.store.bounds(first, dtype)
            members = []
            for target, dtype in dtypes.items():
                folder = stack.enter_context(claimed(choices.out / target.name))
                member = SavedRun(plan, target, dtype, find_resume_point(plan, folder, dtype))
                members.append(member)
                self._outcomes[target.name] = RunOutcome(member.label, folder)
                if member.standing.step:
                    self._say(f"{member.label}: resumes after {member.standing.step} steps")
            for member in members:
                checkpoint.remove_leftovers(member.folder)
            at_once = max(1, pool.settings.workers // recipe.parallel.ranks)
            self._team = team = RunGroup(members, at_once, pool.progress, self._fail)
            stack.enter_context(closing(team))
            team.each(members, lambda x: x.start(pool.settings, pool.scratch, weights))
            weights.clear()
            Lockstep(plan, team, self._say, self._finish).run()
        return self._outcomes

    def _fail(self, member: SavedRun, error: CannotJudge) -> None:
        outcome = self._outcomes[member.target.name]
        outcome.error = str(error)
        if member.standing.replays.findings and not outcome.verdicts:
            outcome.verdicts.append(member.replay_verdict())
        self._warn(f"{member.label}: {error}")

    def _finish(self, members: list[SavedRun]) -> None:
        runs = self._team.each(members, SavedRun.finish)
        wanting = [x for x, run in runs.items() if self._wants_graph(x, run)]
        graphs = self._team.each(wanting, SavedRun.graph_verdict)
        for member, run in runs.items():
            outcome = self._outcomes[member.target.name]
            outcome.info = run.info
            if member in self._team.members:
                self._team.dismiss(member)
            else:
                graphs[member] = new_verdict(run.info, "graph", "the reference")
                graphs[member].doubt = outcome.error.splitlines()[0]
            try:
                try:
                    self._judge(member, run, outcome, graphs.get(member))
                finally:
                    member.save(run, outcome.verdicts)
            except CannotJudge as error:
                self._fail(member, error)

    def _wants_graph(self, member: SavedRun, run: Run) -> bool:
        plan = self._plan
        judged = plan.steps and plan.choices.replay_every
        right_so_far = run.info.finite and not member.standing.replays.findings
        return bool(judged and right_so_far and member.target is not REFERENCE)

    def _judge(
        self, member: SavedRun, run: Run, outcome: RunOutcome, graph: Verdict | None
    ) -> None:
        plan, standing = self._plan, member.standing
        if standing.step < plan.steps:
            outcome.remarks.append(f"stopped after {standing.step} of {plan.steps} steps")
        if standing.replays.tensors:
            outcome.verdicts.append(member.replay_verdict())
        if plan.golden and (first := member.opening.part_of(run)):
            outcome.verdicts.append(self._checker.judge_golden(first, plan.golden_steps))
            if plan.golden_steps.steps < plan.steps:
                outcome.remarks.append(
                    f"the golden covers the first {plan.golden_steps.steps} steps"
                )
        elif plan.golden:
            outcome.remarks.append("not held to the golden: this run did not make all its steps")
        elif not outcome.verdicts and not graph:
            outcome.remarks.append(
                "not judged: the recipe has no golden. --replay-every N judges without one."
            )
        outcome.verdicts += [graph] if graph else []
        if standing.breaches and not any(
            standing.breaches[0] in verdict.findings for verdict in outcome.verdicts
        ):
            verdict = new_verdict(run.info, "steps", "what every step must keep")
            verdict.findings = standing.breaches
            outcome.verdicts.append(verdict)
        if findings := accuracy_findings(run.info):
            verdict = new_verdict(run.info, "accuracy", "its own logits")
            verdict.findings = findings
            outcome.verdicts.append(verdict)
        if plan.choices.replay_every and plan.steps and outcome.finite:
            demand_sharpness(outcome.verdicts)
