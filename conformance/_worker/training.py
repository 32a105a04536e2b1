"""A worker that keeps a trainer, and trains as it is told. Needs only NumPy and the framework."""

from __future__ import annotations

from typing import Any

import numpy as np

from conformance._core.arrays import Arrays
from conformance._core.contract import Batch, Part
from conformance._spec.models.network import PARAMETERS
from conformance._worker import record
from conformance._worker.graph.step import check_graph
from conformance._worker.replay.replayer import Replayer
from conformance._worker.serve import Job, load_weights, open_trainer
from conformance._worker.service import Service
from conformance._worker.trainers.monitored import MonitoredTrainer, resume
from conformance._worker.trainers.parallel import unflatten


class TrainingService(Service):
    def introduce(self) -> Job:
        if "result" in (environment := super().introduce()):
            self.stage("building")
            self._trainer = open_trainer(self._adapter, self._job)
        return environment

    def load(self, given: Arrays, _: Arrays, count: int) -> Job:
        """The arrays are named ``<part>/<name>``."""
        parts = unflatten(given)
        load_weights(self._trainer, parts.pop("value"), self._setup.dtype)
        if count:
            resume(self._trainer, count, parts)
        self._count = count
        return {"result": {}}

    def scaling(self, *_: Arrays) -> Job:
        return {
            "result": self._trainer.scaling() if isinstance(self._trainer, MonitoredTrainer) else {}
        }

    def resume_scaling(self, *_: Arrays, state: Job) -> Job:
        if isinstance(self._trainer, MonitoredTrainer):
            self._trainer.resume_scaling(**state)
        return {"result": {}}

    def train(self, given: Arrays, results: Arrays, replay: str, sketch: bool, trace: bool) -> Job:
        """`replay` is "step", "update" or nothing."""
        replayer = self._replayer()
        train = {"step": replayer.replay_step, "update": replayer.replay_update}
        numbers = self._timed(train.get(replay, self._trainer.train_step), given, trace)
        self._count += 1
        numbers["breaches"] = record.breaches(self._trainer)
        if sketch:
            results |= record.step_sketches(self._trainer)
        return {"result": numbers | ({"replay": replayer.report()[0]} if replay else {})}

    def evaluate(self, given: Arrays, results: Arrays, replay: bool) -> Job:
        replayer = self._replayer()
        if replay:
            self._timed(replayer.replay_eval, given)
        numbers = self._timed(self._trainer.evaluate, given)
        results["logits"] = np.asarray(numbers["value"].logits)
        numbers["value"] = record.scores(numbers["value"], given["labels"], self._count)
        return {"result": numbers | ({"replay": replayer.report()[0]} if replay else {})}

    def read(self, _: Arrays, results: Arrays, names: list[str], part: Part) -> Job:
        results |= {name: self._trainer.read(name, part) for name in names}
        return {"result": {}}

    def sketch(self, _: Arrays, results: Arrays) -> Job:
        results["parameters"] = record.sketches(self._trainer, PARAMETERS)
        return {"result": {}}

    def conclude(self, *_: Arrays) -> Job:
        return {"result": record.conclusion(self._trainer)}

    def check_graph(self, *_: Arrays, **given: Any) -> Job:
        found = check_graph(self._trainer, self._setup, progress=self.stage, **given)
        return {"result": found}

    def _timed(self, action: Any, given: Arrays, trace: bool = False) -> Job:
        def prepare() -> Batch:
            return Batch(given["images"].astype(self._setup.dtype, copy=False), given["labels"])

        measure = self._instruments.traced if trace else self._instruments.timed
        return dict(zip(("value", "seconds", "traced"), measure(action, prepare), strict=False))

    def _replayer(self) -> Replayer:
        return Replayer(
            self._trainer, self._setup, self._job["static"], (), self.stage, self._count
        )
