"""What `conformance run` does between steps: it reports, evaluates and saves checkpoints."""

import time
from collections import defaultdict
from collections.abc import Callable
from contextlib import closing
from itertools import combinations
from operator import methodcaller
from pathlib import Path
from typing import Any

import numpy as np

from conformance._core.arrays import MeanDifference
from conformance._core.contract import AnyBatch
from conformance._core.errors import CannotJudge
from conformance._core.spans import Span
from conformance._io.inputs.feed import Batches
from conformance._io.runs.run import Scores
from conformance._training.checks.first_loss import ReferenceLoss
from conformance._training.loop import TrainingLoop
from conformance._training.run import lines
from conformance._training.run.first_loss import reference_loss
from conformance._training.run.group import RunGroup
from conformance._training.run.plan import Plan
from conformance._training.run.saved_run import SavedRun

_TENSORS_AT_ONCE = 8


class Lockstep(TrainingLoop[SavedRun]):
    def __init__(
        self,
        plan: Plan,
        group: RunGroup,
        say: Callable[[str], None],
        finish: Callable[[list[SavedRun]], None],
    ) -> None:
        super().__init__(group.runs, plan.feed, plan.steps)
        self._plan, self._group, self._say, self._finish = plan, group, say, finish
        self._saved_at = time.monotonic()
        self._reported: set[SavedRun] = set()
        self._batch: AnyBatch | None = None
        """Of the latest step."""

    def run(self) -> None:
        try:
            super().run()
        except CannotJudge as error:
            # The fault is in the data, so the work so far is sound.
            saved = self._save([x for x in self._due() if self._done > x.state.first_step])
            kept = (
                f"\nStep {self._done} is saved. Once it is replaced, go on with --resume." * saved
            )
            raise CannotJudge(f"{error}{kept}") from None
        self._finish(list(self._runs))

    def _each(self, runs: list[SavedRun], action: Callable[[SavedRun], Any]) -> object:
        return self._group.each(runs, action)

    def _next(self, batches: Batches) -> AnyBatch:
        start, batch = time.time_ns(), next(batches)
        if trace := self._plan.trace_of(self._done):
            trace.add_span("conformance", Span("wait for data", start, time.time_ns() - start))
        self._batch = batch
        return batch

    def _between_steps(self) -> None:
        """What a checkpoint already holds is not repeated."""
        plan, group, done = self._plan, self._group, self._done
        if plan.reports(done):
            self._report()
        self._judge_first_losses()
        if plan.ends_epoch(done):
            trained = (x for x in self._due() if x.state.epoch.images)
            for run, totals in group.each(trained, SavedRun.end_epoch).items():
                self._say(lines.epoch_line(plan, run, totals))
        if plan.evaluates(done):
            self._evaluate(done)
        super()._between_steps()
        for run in self._due():
            if run.state.replays.findings and run not in self._reported:
                self._reported.add(run)
                self._say(lines.finding_line(run))
        if plan.golden_steps.steps <= done < plan.steps:
            self._finish([x for x in self._due() if not x.finite])
        if plan.saves(done, time.monotonic() - self._saved_at):
            self._save(self._due())

    def _judge_first_losses(self) -> None:
        """Runs that start from the same weights share the reference's passes."""
        if self._done == self._plan.steps:
            untrained = [x for x in self._due() if x.start_weights and not x.first_loss]
            self._group.each(untrained, SavedRun.take_held_out_loss)
        references: dict[Path | None, ReferenceLoss] = {}
        for run in self._due():
            if not (run.start_weights and (found := run.first_loss)):
                continue
            weights, run.start_weights = run.start_weights, {}
            if run.source not in references:
                batch = (
                    self._batch if found.training and self._batch else self._plan.feed.held_out()
                )
                references[run.source] = reference_loss(
                    self._plan.recipe, weights, batch, found.training, self._group.progress
                )
            if run.finite:
                verdict = run.judge_first_loss(found, references[run.source])
                if verdict.differs:
                    self._say(lines.first_loss_line(run, verdict))

    def _report(self) -> None:
        runs = [x for x in self._due() if x.recent.images]
        names = self._plan.recipe.architecture.parameters
        gaps = defaultdict[tuple[SavedRun, SavedRun], MeanDifference](MeanDifference)
        for start in range(0, len(names) if runs[1:] else 0, _TENSORS_AT_ONCE):
            own = names[start : start + _TENSORS_AT_ONCE]
            found = self._group.each(runs, methodcaller("read", own))
            for a, b in combinations(found, 2):
                gaps[a, b].add(found[a], found[b], own)
        means = {pair: x.value for pair, x in gaps.items() if set(pair) <= set(self._runs)}
        for pair, mean in means.items():
            for one, other in (pair, pair[::-1]):
                one.state.differences[other.target.name] = mean
                one.write("difference", against=other.target.name, mean=mean)
        for run in (x for x in runs if x in self._runs):
            gap = means.get((runs[0], run))
            against = None if gap is None else (runs[0].target.name, gap)
            self._say(lines.step_line(self._plan, run, against))
            run.forget_recent()

    def _evaluate(self, done: int) -> None:
        runs = [x for x in self._due() if done not in (y.step for y in x.state.evaluations)]
        if not runs:
            return
        sums, images = {run: np.zeros(8) for run in runs}, 0
        with closing(self._plan.feed.validation()) as batches:
            for batch in batches:
                size, action = batch.counted, methodcaller("evaluate", batch, not images)
                if not (results := self._group.each(runs, action)):
                    return
                for run, (x, seconds) in results.items():
                    means = (x.loss, x.top1, x.top5, *x.top1_range, *x.top5_range)
                    sums[run] += [*(size * mean for mean in means), seconds]
                images += size
        for run in results:
            loss, top1, top5, *ranges = (sums[run][:-1] / images).tolist()
            scores = Scores(done, loss, top1, top5, tuple(ranges[:2]), tuple(ranges[2:]))
            seconds = float(sums[run][-1])
            run.state.evaluations.append(scores)
            figures = self._plan.figures(loss, images) | {"top1": top1, "top5": top5}
            run.write("eval", **figures, seconds=seconds, memory_bytes=run.memory())
            self._say(lines.eval_line(self._plan, run, scores, images, seconds))

    def _save(self, runs: list[SavedRun]) -> bool:
        """One after another, to bound memory. A diverged target keeps its last good checkpoint."""
        staged = []
        for run in (x for x in runs if x.unsaved):
            written = self._group.each([run], SavedRun.stage_checkpoint).get(run)
            if written:
                staged.append(run)
            elif written is not None:
                self._say(f"{run.label}: no checkpoint is written, as a tensor is not finite")
        for run in staged:
            run.commit_checkpoint()
        self._saved_at = time.monotonic()
        return bool(staged)
