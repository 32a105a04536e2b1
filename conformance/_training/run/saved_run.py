"""One target's run with a folder: its log, its checkpoints and its results."""

import math
from collections.abc import Sequence
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from conformance._core.contract import AnyBatch, Array, Arrays
from conformance._core.coverage import Covered
from conformance._core.spans import Traced
from conformance._core.verdict import Verdict
from conformance._io.ownership import OutputFolder
from conformance._io.runs import checkpoint, log
from conformance._io.runs.run import FILES, Run, RunInfo, Scores, Usage, remove_run, save_run
from conformance._io.runs.state import RunState, Totals
from conformance._io.targets import KnownTarget
from conformance._runtime.settings import Settings
from conformance._runtime.worker.service import Job
from conformance._spec.models import model_of
from conformance._training.checks.first_loss import FirstLoss, ReferenceLoss, check_first_loss
from conformance._training.checks.golden import new_verdict
from conformance._training.checks.replay import check_graph, check_replay
from conformance._training.clients import TrainingClient
from conformance._training.loop import TargetRun
from conformance._training.run.plan import Plan
from conformance._training.run.resume_point import ResumePoint, result_files


def own_files(folder: Path) -> list[Path]:
    """All that a run may write or delete in its target's folder."""
    names = (*FILES, log.FILE_NAME, checkpoint.FILE_NAME)
    return [*(folder / name for name in names), *checkpoint.leftovers(folder)]


class SavedRun(TargetRun):
    def __init__(
        self, plan: Plan, target: KnownTarget, dtype: str, start: ResumePoint | None
    ) -> None:
        super().__init__(plan.golden_steps.steps, start.state if start else RunState())
        self.target, self.dtype, self.folder = target, dtype, plan.options.out / target.name
        self.label = f"{target.name} / {plan.recipe.name} / {dtype}"
        self.recent = Totals()
        """Since the last line that was printed."""
        self.finite = True
        self.unsaved = False
        self.source = start.path if start else None
        """The checkpoint that it starts from."""
        self.start_weights: Arrays = {}
        """Kept until its first loss is judged, if that is to be."""
        self.first_loss: FirstLoss | None = None
        self._plan, self._start = plan, start
        self._out = OutputFolder("--out", plan.options.out)
        self._log: log.Log | None = None
        self._worked = self._interrupted = False
        self._stack = ExitStack()

    @property
    def stage(self) -> str:
        return self.client.stage if hasattr(self, "client") else ""

    def start(self, settings: Settings, scratch: Path, weights: Arrays) -> None:
        client = TrainingClient(self.target, self._plan.recipe, self.dtype, settings, scratch)
        self.client = self._stack.enter_context(closing(client))
        if self._interrupted:
            return
        self._environment = client.introduce()
        tensors: checkpoint.State = {"value": weights}
        if self._start:
            tensors, sketches = checkpoint.load_tensors(self._start.path, self._start.header)
            self.recording.restore(sketches)
        self.begin(client, tensors)
        if self._plan.judges_first_loss(self.state.step):
            self.start_weights = dict(tensors["value"])
        # What suits one precision's range does not suit another's.
        if self._start and (header := self._start.header).scaling and header.dtype == self.dtype:
            client.call("loading", "resume_scaling", state=msgspec.to_builtins(header.scaling))
        sizes = (tensors["value"][x].size for x in model_of(client.setup).parameters)
        self._parameter_bytes = sum(sizes) * np.dtype(client.setup.dtype).itemsize

    def interrupt(self) -> None:
        """From another thread, so that whatever waits for the worker ends."""
        self._interrupted = True
        if hasattr(self, "client"):
            self.client.kill()

    def close(self) -> None:
        self._stack.close()

    def train(self, batch: AnyBatch) -> None:
        state, plan, step = self.state, self._plan, self.state.step
        replayed = plan.replays(step) and self.finite and not state.replays.findings
        trace = plan.trace_of(step)
        numbers = self._step(batch, replayed, bool(trace))
        if trace:
            traced = msgspec.convert(numbers["traced"], Traced)
            trace.add(self.target.name, f"step {step}", traced, step=step)
        loss, seconds, images = numbers["value"], numbers["seconds"], batch.counted
        for totals in (state.epoch, state.run, self.recent):
            totals.add(images, loss, seconds)
        self.finite = self.finite and math.isfinite(loss)
        self.first_loss = self.first_loss or FirstLoss(step, True, loss)
        self._worked = True
        measured = {"seconds": seconds, "memory_bytes": self.memory(), "replayed": replayed}
        self.write("step", epoch=plan.epoch(step), **plan.figures(loss, images), **measured)
        if replayed:
            self._judge_replay()
        state.step += 1

    def read(self, names: Sequence[str]) -> dict[str, Array]:
        return self.client.read(names)

    def forget_recent(self) -> None:
        self.recent = Totals()

    def replay_verdict(self) -> Verdict:
        return self.state.replays.fill(new_verdict(self._info(), "replay", "the reference"))

    def take_held_out_loss(self) -> None:
        """It is the first loss of a run that has no step to make."""
        scores = self.client.evaluate(self._plan.feed.held_out())[0]
        self.first_loss = FirstLoss(self.state.step, False, scores.loss)

    def judge_first_loss(self, found: FirstLoss, reference: ReferenceLoss) -> Verdict:
        verdict = check_first_loss(self._info(), found, reference, self._plan.divergences)
        if not (self.state.first_loss and self.state.first_loss.differs):
            self.state.first_loss = verdict
        return verdict

    def memory(self) -> int:
        now = self.client.resident_bytes()
        self.state.peak_memory_bytes = max(self.state.peak_memory_bytes, now)
        return now

    def end_epoch(self) -> Totals:
        totals, self.state.epoch = self.state.epoch, Totals()
        epoch = self._plan.epoch(self.state.step - 1)
        figures = self._plan.figures(totals.mean_loss, totals.images)
        self.write("epoch", epoch=epoch, **figures, seconds=totals.seconds)
        return totals

    def evaluate(self, batch: AnyBatch, first: bool) -> tuple[Scores, float]:
        """One batch's scores and seconds. `first` says that it is the held-out batch."""
        state, plan = self.state, self._plan
        # Drawn weights have running statistics of 0 and 1, which would hide most faults.
        telling = bool(state.step or plan.recipe.init.weights) and self.finite
        wanted = (
            first
            and plan.evaluates(state.step)
            and bool(plan.options.replay_every)
            and not state.replays.findings
        )
        if wanted and telling:
            self.client.evaluate(batch, replay=True)
            self._judge_replay()
        scores, logits, seconds = self.client.evaluate(batch)
        self._worked = True
        if first and self.recording.wants_held_out:
            self.recording.add_held_out(scores, logits)
        return scores, seconds

    def evaluate_held_out(self, batch: AnyBatch) -> None:
        self.evaluate(batch, first=True)

    def write(self, kind: str, **fields: object) -> None:
        self._opened_log().write(kind, step=self.state.step, **fields)
        self.unsaved = True

    def stage_checkpoint(self) -> bool:
        """Not if a tensor has overflowed, which the loss may not show yet."""
        tensors = self.client.read_state()
        if not all(np.isfinite(x).all() for own in tensors.values() for x in own.values()):
            return False
        plan, state, opened = self._plan, self.state, self._opened_log()
        opened.sync()
        state.log_bytes = opened.length
        scaling = self.client.call("reading its loss scale", "scaling")
        header = checkpoint.CheckpointHeader(
            target=self.target.name,
            dtype=self.dtype,
            settings=checkpoint.binding_settings(plan.recipe),
            data=plan.feed.fingerprint,
            weights=plan.weights_digest,
            state=state,
            scaling=msgspec.convert(scaling or None, checkpoint.Scaling | None),
        )
        checkpoint.stage(self.folder, header, tensors, self.recording.tensors())
        return True

    def commit_checkpoint(self) -> None:
        checkpoint.commit(self.folder)
        self.unsaved = False

    def finish(self) -> Run:
        state, records = self.state, log.read_records(self._opened_log().path)
        self.memory()
        info = self._info(
            losses=[x.loss for own in records for x in own if x.kind == "step"],
            evaluations=state.evaluations,
            first_step=state.first_step,
            command=self._plan.options.command,
            usage=Usage(state.run.seconds, self._parameter_bytes, state.peak_memory_bytes),
            parameter_differences=state.differences,
            **self._conclusion(),
        )
        return Run(info, self.recording.tensors())

    def graph_verdict(self) -> Verdict:
        """After `finish`, since the weights are gone afterwards."""
        plan = self._plan
        sizes = plan.feed.size(0), len(plan.feed.held_out().labels)
        replayed = self.state.replays.coverage.get("update", Covered()).is_sharp
        found = self.client.check_graph(sizes, plan.recipe.seed, update=not replayed)
        return check_graph(self._info(graph=found), plan.divergences)

    def save(self, run: Run, verdicts: list[Verdict]) -> None:
        save_run(
            Run(msgspec.structs.replace(run.info, verdicts=verdicts), run.tensors), self.folder
        )
        self._out.record(result_files(self.target.name))

    def _opened_log(self) -> log.Log:
        """Not before there is something to write, so that a failed start destroys nothing."""
        if self._log is None:
            plan, state = self._plan, self.state
            self._out.forget(result_files(self.target.name))
            remove_run(self.folder)
            if not state.log_bytes:
                checkpoint.remove(self.folder)
            self._log = log.Log(self.folder / log.FILE_NAME, state.log_bytes)
            self._stack.callback(self._log.close)
            self._log.write(
                "start",
                format=log.FORMAT,
                step=state.step,
                target=self.target.name,
                recipe=plan.recipe.name,
                dtype=self.dtype,
                steps=plan.steps,
                steps_per_epoch=plan.feed.steps_per_epoch,
                parameter_bytes=self._parameter_bytes,
                versions=self._environment["versions"],
                checkpoint_of=self._start and self._start.header.target,
            )
        return self._log

    def _judge_replay(self) -> None:
        plan, replay = self._plan, self.client.take_replay()
        # A golden's envelope was measured on its own steps, and says nothing of later ones.
        golden = plan.golden if self.state.step <= plan.golden_steps.steps else None
        bounds = golden.envelopes[self.dtype].bounds if golden else None
        verdict = check_replay(self._info(replay=replay), bounds, plan.divergences)
        self.state.replays.add(replay, verdict, golden is not None)
        of = "step" if replay.steps else "eval"
        self.write("replay", of=of, conforms=verdict.conforms, used=replay.used[0])

    def _conclusion(self) -> Job:
        if not self._worked:
            # A compiler has nothing to show yet.
            self.evaluate(self._plan.feed.held_out(), first=False)
        return dict(self.client.call("proving its mode", "conclude"))

    def _info(self, **known: Any) -> RunInfo:
        plan = self._plan
        known = {"losses": [], "evaluations": [], "evidence": "", "state_checksum": ""} | known
        return RunInfo(
            target=self.target.name,
            recipe=plan.recipe.name,
            recipe_digest=plan.golden_steps.digest,
            inputs_digest=plan.inputs_digest,
            dtype=self.dtype,
            model=plan.recipe.model.name,
            config=plan.recipe.config,
            breaches=self.state.breaches,
            **self._environment,
            **known,
        )
