"""A worker that keeps a trainer, and makes the steps and evals that it is asked for."""

from collections.abc import Sequence
from functools import cached_property, partial
from typing import Any

import numpy as np

from conformance._core.arrays import checksum, in_dtype
from conformance._core.axes import AUTOCAST
from conformance._core.contract import Array, Arrays, Part, Refused, Trainer
from conformance._runtime.worker.channel import Channel
from conformance._runtime.worker.parallel import ParallelTrainer
from conformance._runtime.worker.service import Job, Service
from conformance._runtime.worker.strict import StrictTrainer
from conformance._spec.models import model_of
from conformance._spec.models.model import Model
from conformance._spec.operators import equations_of
from conformance._spec.operators.accuracy import accuracy_range
from conformance._spec.sketch import WIDTH, sketch
from conformance._training.worker.graph.step import check_graph
from conformance._training.worker.inputs import stored_weights
from conformance._training.worker.instruments import Instruments
from conformance._training.worker.monitored import MonitoredTrainer, breaches
from conformance._training.worker.replay.isolate import isolate
from conformance._training.worker.replay.replayer import Replayer


class ModelService(Service):
    """A worker with a built-in model. With several ranks, this one leads them."""

    def _open_trainer(self) -> Any:
        job, setup = self._job, self._setup
        others = [Channel.inherited(x) for x in job.get("others", ())]
        for channel in others:
            channel.send({key: job[key] for key in ("setup", "static")})
        trainer = StrictTrainer(self._adapter.build(setup, **job.get("options", {})), job["static"])
        if setup.precision in AUTOCAST and not hasattr(trainer, "loss_scale"):
            raise Refused(
                f"the adapter declares {setup.precision}, so its trainer needs `loss_scale`."
            )
        return ParallelTrainer(trainer, setup, others) if others else trainer

    def _load_weights(self, trainer: Trainer, weights: Arrays) -> None:
        trainer.load(weights, {})
        if (found := trainer.read(self._model.parameters[0]).dtype) != self._setup.dtype:
            raise Refused(f"the model was built in {found}, not in {self._setup.dtype}.")

    @cached_property
    def _model(self) -> Model:
        return model_of(self._setup)

    @cached_property
    def _instruments(self) -> Instruments:
        return Instruments(self._adapter, self._setup.device)


class TrainingService(ModelService):
    def introduce(self) -> Job:
        environment, setup = super().introduce(), self._setup
        self.stage("building")
        self._trainer: Any = MonitoredTrainer(self._open_trainer(), setup, self._job["static"])
        self._replayer = self._new_replayer()
        return environment

    def load(self, count: int, state: dict[Part, Arrays] | str) -> None:
        """`state` has the arrays by part, or is the folder of a recipe's inputs."""
        parts = {"value": stored_weights(state)} if isinstance(state, str) else state
        self._load_weights(self._trainer, parts.pop("value"))
        if count:
            self._trainer.resume(count, parts)
        self._count = count

    def scaling(self) -> Job:
        return dict(self._trainer.scaling())

    def resume_scaling(self, state: Job) -> None:
        self._trainer.resume_scaling(**state)

    def train(self, batch: Sequence[Array], replay: str, sketch: bool, trace: bool) -> Job:
        """`replay` is "step", "update" or nothing. After a finding, nothing more is replayed."""
        train = self._trainer.train_step
        if replay and not self._replayer.judge.findings:
            train = partial(getattr(self._replayer, f"replay_{replay}"), step=self._count)
        numbers = self._timed(train, batch, trace)
        self._count += 1
        sketches = self.sketch(after_step=True) if sketch else {}
        return numbers | {"breaches": breaches(self._trainer), "sketches": sketches}

    def evaluate(self, batch: Sequence[Array], replay: bool) -> Job:
        evaluate = self._trainer.evaluate
        if replay and not self._replayer.judge.findings:
            evaluate = partial(self._replayer.replay_eval, step=self._count)
        numbers, labels = self._timed(evaluate, batch), self._model.batch(*batch).labels
        scores = numbers.pop("value")._asdict() | {"step": self._count}
        logits = np.asarray(scores.pop("logits"))
        loss: Any = equations_of(self._model.loss)()
        rows, labels = loss.rows(logits, labels)
        scores |= {f"top{k}_range": accuracy_range(rows, labels, k) for k in (1, 5)}
        return numbers | {"scores": scores, "logits": logits}

    def take_replay(self, cases: bool) -> Job:
        """What was replayed since the last time, perhaps with the tensors for reproducers."""
        replayer, self._replayer = self._replayer, self._new_replayer()
        wrong = [check for check, _ in replayer.judge.explained]
        return replayer.report() | {"cases": isolate(wrong) if cases else {}}

    def read(self, names: list[str], part: Part) -> Arrays:
        return {name: self._trainer.read(name, part) for name in names}

    def sketch(self, after_step: bool = False) -> Arrays:
        def of(names: Sequence[str], part: Part = "value") -> Array:
            arrays = (model.without_inert(x, self._trainer.read(x, part)) for x in names)
            return np.reshape([sketch(x) for x in arrays], (-1, WIDTH))

        model = self._model
        rows = {"parameters": of(model.parameters)}
        if after_step:
            rows |= {"gradients": of(model.parameters, "gradient"), "buffers": of(model.buffers)}
        return rows

    def conclude(self) -> Job:
        state = checksum(map(self._trainer.read, self._model.tensors))
        return {"state_checksum": f"{state:08x}", "evidence": self._trainer.evidence()}

    def check_graph(self, **given: Any) -> Job:
        return check_graph(self._trainer, self._setup, progress=self.stage, **given)

    def _timed(self, action: Any, batch: Sequence[Array], trace: bool = False) -> Job:
        measure = self._instruments.traced if trace else self._instruments.timed
        found = measure(action, partial(in_dtype, self._model.batch(*batch), self._setup.dtype))
        return dict(zip(("value", "seconds", "traced"), found, strict=False))

    def _new_replayer(self) -> Replayer:
        return Replayer(self._trainer, self._setup, self._job["static"], self.stage)
