"""One `conformance run`, from its recipe to each target's saved run and verdicts."""

from collections.abc import Callable, Mapping
from contextlib import ExitStack, closing
from dataclasses import dataclass, field
from pathlib import Path

from msgspec.structs import replace

from conformance._core.errors import CannotJudge
from conformance._core.verdict import Verdict, Word, demand_sharpness, exit_status_of, worst_word
from conformance._io.files import claimed
from conformance._io.inputs import inputs_digest, make_weights, open_feed, weights_digest
from conformance._io.recipes import Recipe
from conformance._io.recipes.length import GOLDEN_STEPS, golden_steps, in_steps, with_period
from conformance._io.runs import checkpoint
from conformance._io.runs.run import Run, RunInfo
from conformance._io.targets import REFERENCE, KnownTarget
from conformance._training.checker import Checker
from conformance._training.checks.envelope import accuracy_findings
from conformance._training.checks.golden import new_verdict
from conformance._training.run.group import RunGroup
from conformance._training.run.lockstep import Lockstep
from conformance._training.run.plan import Plan, RunOptions
from conformance._training.run.resume_point import find_resume_point
from conformance._training.run.saved_run import SavedRun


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
        """Without a verdict, inconclusive."""
        if not self.finite:
            return "differs"
        words = [verdict.word for verdict in self.verdicts]
        return worst_word([*words, "inconclusive"] if self.error else words)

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
        self, recipe: Recipe, dtypes: Mapping[KnownTarget, str], options: RunOptions, judged: bool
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
                options=options,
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
            runs = []
            for target, dtype in dtypes.items():
                folder = stack.enter_context(claimed(options.out / target.name))
                saved = SavedRun(plan, target, dtype, find_resume_point(plan, folder, dtype))
                runs.append(saved)
                self._outcomes[target.name] = RunOutcome(saved.label, folder)
                if saved.state.step:
                    self._say(f"{saved.label}: resumes after {saved.state.step} steps")
            for saved in runs:
                checkpoint.remove_leftovers(saved.folder)
            at_once = max(1, pool.settings.workers // recipe.parallel.ranks)
            self._group = group = RunGroup(runs, at_once, pool.progress, self._fail)
            stack.enter_context(closing(group))
            group.each(runs, lambda x: x.start(pool.settings, pool.scratch, weights))
            weights.clear()
            Lockstep(plan, group, self._say, self._finish).run()
        return self._outcomes

    def _fail(self, saved: SavedRun, error: CannotJudge) -> None:
        outcome = self._outcomes[saved.target.name]
        outcome.error = str(error)
        if saved.state.replays.findings and not outcome.verdicts:
            outcome.verdicts.append(saved.replay_verdict())
        if (first := saved.state.first_loss) and first.differs and not outcome.verdicts:
            outcome.verdicts.append(first)
        self._warn(f"{saved.label}: {error}")

    def _finish(self, runs: list[SavedRun]) -> None:
        finished = self._group.each(runs, SavedRun.finish)
        wanting = [x for x, run in finished.items() if self._wants_graph(x, run)]
        graphs = self._group.each(wanting, SavedRun.graph_verdict)
        for saved, run in finished.items():
            outcome = self._outcomes[saved.target.name]
            outcome.info = run.info
            if saved in self._group.runs:
                self._group.dismiss(saved)
            else:
                graphs[saved] = new_verdict(run.info, "graph", "the reference")
                graphs[saved].doubt = outcome.error.splitlines()[0]
            try:
                try:
                    self._judge(saved, run, outcome, graphs.get(saved))
                finally:
                    saved.save(run, outcome.verdicts)
            except CannotJudge as error:
                self._fail(saved, error)

    def _wants_graph(self, saved: SavedRun, run: Run) -> bool:
        plan = self._plan
        judged = plan.steps and plan.options.replay_every
        right_so_far = run.info.finite and not saved.state.replays.findings
        return bool(judged and right_so_far and saved.target is not REFERENCE)

    def _judge(self, saved: SavedRun, run: Run, outcome: RunOutcome, graph: Verdict | None) -> None:
        plan, state = self._plan, saved.state
        if state.step < plan.steps:
            outcome.remarks.append(f"stopped after {state.step} of {plan.steps} steps")
        if state.replays.tensors:
            outcome.verdicts.append(saved.replay_verdict())
        if plan.golden and (first := saved.recording.part_of(run)):
            outcome.verdicts.append(self._checker.judge_golden(first, plan.golden_steps))
            if plan.golden_steps.steps < plan.steps:
                outcome.remarks.append(
                    f"the golden covers the first {plan.golden_steps.steps} steps"
                )
        elif plan.golden:
            outcome.remarks.append("not held to the golden: this run did not make all its steps")
        outcome.verdicts += [graph] if graph else []
        if state.first_loss and not outcome.verdicts:
            outcome.remarks.append(
                "only the first loss was judged, as no golden applies. "
                "--replay-every N judges layers, gradients and updates without one."
            )
        if state.first_loss and (state.first_loss.differs or not outcome.verdicts):
            outcome.verdicts.append(state.first_loss)
        if state.breaches and not any(
            state.breaches[0] in verdict.findings for verdict in outcome.verdicts
        ):
            verdict = new_verdict(run.info, "steps", "what every step must keep")
            verdict.findings = state.breaches
            outcome.verdicts.append(verdict)
        if findings := accuracy_findings(run.info):
            verdict = new_verdict(run.info, "accuracy", "its own logits")
            verdict.findings = findings
            outcome.verdicts.append(verdict)
        if plan.options.replay_every and plan.steps and outcome.finite:
            demand_sharpness(outcome.verdicts)
