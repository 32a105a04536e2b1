"""A worker that keeps a trainer, and trains as it is told. Needs only NumPy and the framework."""

from __future__ import annotations

import importlib
import time
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from conformance._contract import Batch, Part, Unavailable
from conformance._reference.network import PARAMETERS
from conformance._replay.replayer import Replayer
from conformance._runs import record
from conformance._workers.channel import Channel
from conformance._workers.serve import (
    Job,
    _describe,
    _outcome,
    is_installed,
    load_weights,
    read_setup,
)

if TYPE_CHECKING:
    from conformance._contract import Array

    Arrays = dict[str, Array]


def follow(job: Job, folder: Path) -> None:
    channel, follower = Channel.inherited(job["channel"]), _Follower(job, folder)
    channel.send(_outcome(follower.introduce), {})
    while True:
        message, arrays = channel.receive()
        follower.stage(message.pop("stage"))
        action, results = getattr(follower, message.pop("action")), dict[str, Any]()
        with np.errstate(all="ignore"):
            channel.send(_outcome(partial(action, arrays, results, **message)), results)
        del arrays, results


class _Follower:
    """Each action takes the arrays that came, and a table for those that go back."""

    def __init__(self, job: Job, folder: Path) -> None:
        self._job, self._folder, self._setup = job, folder, read_setup(job)
        self._count = 0

    def stage(self, text: str) -> None:
        (self._folder / "progress.txt").write_text(text, encoding="utf-8")

    def introduce(self) -> Job:
        job, setup = self._job, self._setup
        self.stage(f"importing {job['requires']}")
        if not is_installed(job["requires"]):
            return {"missing": job["requires"]}
        adapter = importlib.import_module(job["module"])
        environment = _describe(adapter, setup.mode, setup.device)
        self.stage("building")
        self._trainer = adapter.build(setup)
        return environment

    def load(self, given: Arrays, _: Arrays, count: int) -> Job:
        """The arrays are named ``<part>/<name>``."""
        parts: dict[str, Arrays] = {}
        for key, array in given.items():
            part, _slash, name = key.partition("/")
            parts.setdefault(part, {})[name] = array
        load_weights(self._trainer, parts.pop("value"), self._setup.dtype)
        if count:
            if not hasattr(self._trainer, "resume"):
                raise Unavailable("its adapter's trainer has no `resume`.")
            self._trainer.resume(count, parts)
        self._count = count
        return {"result": {}}

    def train(self, given: Arrays, results: Arrays, replay: str, sketch: bool) -> Job:
        """`replay` is "step", "update" or nothing."""
        replayer = self._replayer()
        train = {"step": replayer.replay_step, "update": replayer.replay_update}
        numbers = self._timed(train.get(replay, self._trainer.train_step), given)
        self._count += 1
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

    def _timed(self, action: Any, given: Arrays) -> Job:
        batch = Batch(given["images"].astype(self._setup.dtype, copy=False), given["labels"])
        start = time.perf_counter()
        return {"value": action(batch), "seconds": time.perf_counter() - start}

    def _replayer(self) -> Replayer:
        return Replayer(
            self._trainer, self._setup, self._job["static"], (), self.stage, self._count
        )
