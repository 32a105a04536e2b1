"""One target's part in a run: its worker, its log, its checkpoints and its results."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from conformance._core.arrays import Array
from conformance._core.contract import Batch
from conformance._core.coverage import Covered
from conformance._core.verdict import Finding, Verdict
from conformance._engine.recording import Recording
from conformance._engine.training.plan import Plan
from conformance._engine.training.resume_point import ResumePoint
from conformance._engine.workers.clients import TrainingClient
from conformance._engine.workers.settings import Settings
from conformance._io.runs import checkpoint, log
from conformance._io.runs.run import (
    FILES,
    ReplayReport,
    Run,
    RunInfo,
    Scores,
    Usage,
    remove_run,
    save_run,
)
from conformance._io.runs.state import RunState, Totals
from conformance._io.targets import KnownTarget
from conformance._judge.checks import new_verdict
from conformance._judge.replay import check_graph, check_replay
from conformance._spec.models.network import PARAMETERS
from conformance._worker.instruments import Traced
from conformance._worker.serve import Job


def own_files(folder: Path) -> list[Path]:
    """All that a run may write or delete in its target's folder."""
    names = (*FILES, log.FILE_NAME, checkpoint.FILE_NAME)
    return [*(folder / name for name in names), *checkpoint.leftovers(folder)]


class SavedRun:
    def __init__(
        self, plan: Plan, target: KnownTarget, dtype: str, origin: ResumePoint | None
    ) -> None:
        self.target, self.dtype, self.folder = target, dtype, plan.choices.out / target.name
        self.label = f"{target.name} / {plan.recipe.name} / {dtype}"
        self.standing = origin.standing if origin else RunState()
        self.recent = Totals()
        """Since the last line that was printed."""
        self.opening = Recording(plan.golden_steps.steps, self.standing)
        self.finite = True
        self.unsaved = False
        self._plan, self._origin = plan, origin
        self._log: log.Log | None = None
        self._worked = False
        self._stack = ExitStack()
        self._remote: TrainingClient | None = None
        self._interrupted = False

    @property
    def remote(self) -> TrainingClient:
        assert self._remote, "not started"
        return self._remote

    @property
    def remote_stage(self) -> str:
        return self._remote.stage if self._remote else ""

    def start(self, settings: Settings, scratch: Path, weights: Mapping[str, Array]) -> None:
        remote = TrainingClient(self.target, self._plan.recipe, self.dtype, settings, scratch)
        self._remote = self._stack.enter_context(closing(remote))
        if self._interrupted:
            return
        self._environment = remote.introduce()
        state: checkpoint.State = {"value": dict(weights)}
        if self._origin:
            state, sketches = checkpoint.load_tensors(self._origin.path, self._origin.header)
            self.opening.restore(sketches)
        remote.load(self.standing.step, state)
        # What suits one precision's range does not suit another's.
        if self._origin and (header := self._origin.header).scaling and header.dtype == self.dtype:
            remote.resume_scaling(msgspec.to_builtins(header.scaling))
        elements = sum(state["value"][name].size for name in PARAMETERS)
        self._parameter_bytes = elements * np.dtype(remote.setup.dtype).itemsize
        if not self.standing.step:
            self.opening.add_sketches(remote.sketch())

    def interrupt(self) -> None:
        """From another thread, so that whatever waits for the worker ends."""
        self._interrupted = True
        if self._remote:
            self._remote.link.kill()

    def close(self) -> None:
        self._stack.close()

    def train(self, batch: Batch) -> None:
        standing, plan, step = self.standing, self._plan, self.standing.step
        replayed = plan.replays(step) and self.finite and not standing.replays.findings
        sketched, trace = self.opening.wants_sketches, plan.trace_of(step)
        numbers, sketches = self.remote.train(
            batch, "step" if replayed else "", sketched, bool(trace)
        )
        if trace:
            traced = msgspec.convert(numbers["traced"], Traced)
            trace.add(self.target.name, f"step {step}", traced, step=step)
        self.opening.add_sketches(sketches)
        loss, seconds, images = numbers["value"], numbers["seconds"], len(batch.labels)
        for totals in (standing.epoch, standing.run, self.recent):
            totals.add(images, loss, seconds)
        self.finite = self.finite and math.isfinite(loss)
        self._worked = True
        measured = {"seconds": seconds, "memory_bytes": self.memory(), "replayed": replayed}
        self.write("step", epoch=plan.epoch(step), loss=loss, pictures=images, **measured)
        standing.breaches = standing.breaches or msgspec.convert(numbers["breaches"], list[Finding])
        self._judge_replay(numbers)
        standing.step += 1

    def read(self, names: Iterable[str]) -> dict[str, Array]:
        return self.remote.read(names)

    def forget_recent(self) -> None:
        self.recent = Totals()

    def replay_verdict(self) -> Verdict:
        return self.standing.replays.fill(new_verdict(self._info(), "replay", "the reference"))

    def memory(self) -> int:
        now = self.remote.link.resident_bytes()
        self.standing.peak_memory_bytes = max(self.standing.peak_memory_bytes, now)
        return now

    def end_epoch(self) -> Totals:
        totals, self.standing.epoch = self.standing.epoch, Totals()
        epoch = self._plan.epoch(self.standing.step - 1)
        figures = {"loss": totals.mean_loss, "pictures": totals.images, "seconds": totals.seconds}
        self.write("epoch", epoch=epoch, **figures)
        return totals

    def evaluate(self, batch: Batch, first: bool) -> tuple[Scores, float]:
        """One batch's scores and seconds. `first` says that it is the held-out batch."""
        standing, plan = self.standing, self._plan
        # Drawn weights have running statistics of 0 and 1, which would hide most faults.
        telling = bool(standing.step or plan.recipe.init.weights) and self.finite
        wanted = (
            first
            and plan.evaluates(standing.step)
            and bool(plan.choices.replay_every)
            and not standing.replays.findings
        )
        numbers, logits = self.remote.evaluate(batch, wanted and telling)
        scores = msgspec.convert(numbers["value"], Scores)
        self._worked = True
        self._judge_replay(numbers)
        if first and self.opening.wants_held_out:
            self.opening.add_held_out(scores, logits)
        return scores, numbers["seconds"]

    def write(self, kind: str, **fields: object) -> None:
        self._opened_log().write(kind, step=self.standing.step, **fields)
        self.unsaved = True

    def stage_checkpoint(self) -> bool:
        """Not if a tensor has overflowed, which the loss may not show yet."""
        state = checkpoint.read_state(self.remote)
        if not all(np.isfinite(x).all() for own in state.values() for x in own.values()):
            return False
        plan, standing, opened = self._plan, self.standing, self._opened_log()
        opened.sync()
        standing.log_bytes = opened.length
        header = checkpoint.CheckpointHeader(
            target=self.target.name,
            dtype=self.dtype,
            settings=checkpoint.binding_settings(plan.recipe),
            data=plan.feed.fingerprint,
            weights=plan.weights_digest,
            standing=standing,
            scaling=msgspec.convert(self.remote.scaling(), checkpoint.Scaling | None),
        )
        checkpoint.stage(self.folder, header, state, self.opening.tensors())
        return True

    def commit_checkpoint(self) -> None:
        checkpoint.commit(self.folder)
        self.unsaved = False

    def finish(self) -> Run:
        standing, records = self.standing, log.read_records(self._opened_log().path)
        self.memory()
        info = self._info(
            losses=[x.loss for own in records for x in own if x.kind == "step"],
            evaluations=standing.evaluations,
            first_step=standing.first_step,
            command=self._plan.choices.command,
            usage=Usage(standing.run.seconds, self._parameter_bytes, standing.peak_memory_bytes),
            parameter_differences=standing.differences,
            **self._conclusion(),
        )
        return Run(info, self.opening.tensors())

    def graph_verdict(self) -> Verdict:
        """After `finish`, since the weights are gone afterwards."""
        plan = self._plan
        sizes = plan.feed.size(0), len(plan.feed.held_out().labels)
        replayed = self.standing.replays.coverage.get("update", Covered()).is_sharp
        found = self.remote.check_graph(sizes, plan.recipe.seed, update=not replayed)
        return check_graph(self._info(graph=msgspec.convert(found, ReplayReport)), plan.divergences)

    def save(self, run: Run, verdicts: list[Verdict]) -> None:
        save_run(
            Run(msgspec.structs.replace(run.info, verdicts=verdicts), run.tensors), self.folder
        )

    def _opened_log(self) -> log.Log:
        """Not before there is something to write, so that a failed start destroys nothing."""
        if self._log is None:
            plan, standing = self._plan, self.standing
            remove_run(self.folder)
            if not standing.log_bytes:
                checkpoint.remove(self.folder)
            self._log = log.Log(self.folder / log.FILE_NAME, standing.log_bytes)
            self._stack.callback(self._log.close)
            self._log.write(
                "start",
                format=log.FORMAT,
                step=standing.step,
                target=self.target.name,
                recipe=plan.recipe.name,
                dtype=self.dtype,
                steps=plan.steps,
                steps_per_epoch=plan.feed.steps_per_epoch,
                parameter_bytes=self._parameter_bytes,
                versions=self._environment["versions"],
                checkpoint_of=self._origin and self._origin.header.target,
            )
        return self._log

    def _judge_replay(self, numbers: Job) -> None:
        if "replay" in numbers:
            plan, replay = self._plan, msgspec.convert(numbers["replay"], ReplayReport)
            # A golden's bounds were measured on the opening, and say nothing of later steps.
            golden = plan.golden if self.standing.step <= plan.golden_steps.steps else None
            bounds = golden.envelopes[self.dtype].bounds if golden else None
            verdict = check_replay(self._info(replay=replay), bounds, plan.divergences)
            self.standing.replays.add(replay, verdict, golden is not None)
            of = "step" if replay.steps else "eval"
            self.write("replay", of=of, conforms=verdict.conforms, used=replay.used[0])

    def _conclusion(self) -> Job:
        if not self._worked:
            # A compiler has nothing to show yet.
            self.evaluate(self._plan.feed.held_out(), first=False)
        return self.remote.conclude()

    def _info(self, **known: Any) -> RunInfo:
        plan = self._plan
        known = {"losses": [], "evaluations": [], "evidence": "", "state_checksum": ""} | known
        return RunInfo(
            target=self.target.name,
            recipe=plan.recipe.name,
            recipe_digest=plan.golden_steps.digest,
            inputs_digest=plan.inputs_digest,
            dtype=self.dtype,
            breaches=self.standing.breaches,
            **self._environment,
            **known,
        )
