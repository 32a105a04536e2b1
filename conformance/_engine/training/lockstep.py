"""The training loop: every target gets each batch before any gets the next."""

import time
from collections.abc import Callable
from contextlib import closing
from itertools import combinations
from operator import methodcaller

import numpy as np

from conformance._core.contract import Batch
from conformance._core.errors import CannotJudge
from conformance._engine.training import lines
from conformance._engine.training.group import RunGroup
from conformance._engine.training.plan import Plan
from conformance._engine.training.saved_run import SavedRun
from conformance._io.inputs.feed import Batches
from conformance._io.runs.run import Scores
from conformance._spec.models.network import PARAMETERS
from conformance._worker.instruments import Span

_TENSORS_AT_ONCE = 8


class Lockstep:
    """A participant that resumes at a later step than the others waits until they are there."""

    def __init__(
        self,
        plan: Plan,
        team: RunGroup,
        say: Callable[[str], None],
        finish: Callable[[list[SavedRun]], None],
    ) -> None:
        self._plan, self._team, self._say, self._finish = plan, team, say, finish
        self._saved_at = time.monotonic()
        self._reported: set[SavedRun] = set()

    def run(self) -> None:
        plan, team = self._plan, self._team
        start = min((x.standing.step for x in team.members), default=0)
        with closing(plan.feed.training(start, plan.steps)) as batches:
            try:
                for done in range(start, plan.steps + 1):
                    self._settle(done)
                    if done == plan.steps or not team.members:
                        break
                    team.each(self._at(done), methodcaller("train", self._next(batches, done)))
            except CannotJudge as error:
                # The fault is in the data, so the work so far is sound.
                saved = self._save([x for x in self._at(done) if done > x.standing.first_step])
                kept = f"\nStep {done} is saved. Once it is replaced, go on with --resume." * saved
                raise CannotJudge(f"{error}{kept}") from None
        self._finish(list(team.members))

    def _next(self, batches: Batches, step: int) -> Batch:
        start, batch = time.time_ns(), next(batches)
        if trace := self._plan.trace_of(step):
            trace.add_span("conformance", Span("wait for data", start, time.time_ns() - start))
        return batch

    def _at(self, done: int) -> list[SavedRun]:
        return [x for x in self._team.members if x.standing.step == done]

    def _settle(self, done: int) -> None:
        """All that is due after `done` steps. What a checkpoint already holds is not repeated."""
        plan, team = self._plan, self._team
        if plan.reports(done):
            self._report(done)
        if plan.ends_epoch(done):
            trained = (x for x in self._at(done) if x.standing.epoch.images)
            for member, totals in team.each(trained, SavedRun.end_epoch).items():
                self._say(lines.epoch_line(plan, member, totals))
        if plan.evaluates(done):
            self._evaluate(done)
        if lacking := [x for x in self._at(done) if x.opening.wants_held_out]:
            team.each(lacking, methodcaller("evaluate", plan.feed.held_out(), first=True))
        for member in self._at(done):
            if member.standing.replays.findings and member not in self._reported:
                self._reported.add(member)
                self._say(lines.finding_line(member))
        if plan.golden_steps.steps <= done < plan.steps:
            self._finish([x for x in self._at(done) if not x.finite])
        if plan.saves(done, time.monotonic() - self._saved_at):
            self._save(self._at(done))

    def _report(self, done: int) -> None:
        members = [x for x in self._at(done) if x.recent.images]
        sums, elements = dict.fromkeys(combinations(members, 2), 0.0), 0
        for start in range(0, len(PARAMETERS) if sums else 0, _TENSORS_AT_ONCE):
            names = PARAMETERS[start : start + _TENSORS_AT_ONCE]
            found = self._team.each(members, methodcaller("read", names))
            elements += sum(x.size for x in next(iter(found.values()), {}).values())
            sums = {pair: total for pair, total in sums.items() if set(pair) <= set(found)}
            for a, b in sums:
                with np.errstate(all="ignore"):
                    gaps = (np.abs(found[a][name] - found[b][name]) for name in names)
                    sums[a, b] += sum(float(gap.sum(dtype=np.float64)) for gap in gaps)
        for pair, total in sums.items():
            for one, other in (pair, pair[::-1]):
                one.standing.differences[other.target.name] = total / elements
                one.write("difference", against=other.target.name, mean=total / elements)
        for member in (x for x in members if x in self._team.members):
            gap = sums.get((members[0], member))
            against = None if gap is None else (members[0].target.name, gap / elements)
            self._say(lines.step_line(self._plan, member, against))
            member.forget_recent()

    def _evaluate(self, done: int) -> None:
        members = [
            x for x in self._at(done) if done not in (y.step for y in x.standing.evaluations)
        ]
        if not members:
            return
        sums, images = {member: np.zeros(8) for member in members}, 0
        with closing(self._plan.feed.validation()) as batches:
            for batch in batches:
                size, action = len(batch.labels), methodcaller("evaluate", batch, not images)
                if not (results := self._team.each(members, action)):
                    return
                for member, (x, seconds) in results.items():
                    means = (x.loss, x.top1, x.top5, *x.top1_range, *x.top5_range)
                    sums[member] += [*(size * mean for mean in means), seconds]
                images += size
        for member in results:
            loss, top1, top5, *ranges = (sums[member][:-1] / images).tolist()
            scores = Scores(done, loss, top1, top5, tuple(ranges[:2]), tuple(ranges[2:]))
            seconds = float(sums[member][-1])
            member.standing.evaluations.append(scores)
            figures = {"loss": loss, "top1": top1, "top5": top5, "pictures": images}
            member.write("eval", **figures, seconds=seconds, memory_bytes=member.memory())
            self._say(lines.eval_line(self._plan, member, scores, images, seconds))

    def _save(self, members: list[SavedRun]) -> bool:
        """One after another, to bound memory. A diverged target keeps its last good checkpoint."""
        staged = []
        for member in (x for x in members if x.unsaved):
            written = self._team.each([member], SavedRun.stage_checkpoint).get(member)
            if written:
                staged.append(member)
            elif written is not None:
                self._say(f"{member.label}: no checkpoint is written, as a tensor is not finite")
        for member in staged:
            member.commit_checkpoint()
        self._saved_at = time.monotonic()
        return bool(staged)
