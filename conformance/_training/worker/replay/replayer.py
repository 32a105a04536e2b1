"""Makes a step or an eval with taps, and has every tensor of it judged."""

from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import Any

import numpy as np

from conformance._core.arrays import best_factor
from conformance._core.contract import (
    AnyBatch,
    Array,
    Evaluation,
    Part,
    Setup,
    Taps,
    Trainer,
    Unavailable,
)
from conformance._core.phases import begin_phase
from conformance._judge.judge import Judge
from conformance._spec.call import TensorCheck
from conformance._spec.causes.explain import find_cause
from conformance._spec.models import model_of
from conformance._spec.models.network import Network
from conformance._spec.precision import precision_of
from conformance._training.worker.monitored import MonitoredTrainer
from conformance._training.worker.replay.axis_causes import explain_on_axes
from conformance._training.worker.replay.layers import NetworkReplay
from conformance._training.worker.replay.update import UpdateReplay


class Replayer:
    """Training goes on as if it were not there. `step` counts the updates made so far."""

    def __init__(
        self, trainer: Trainer, setup: Setup, static: bool, progress: Callable[[str], None]
    ) -> None:
        self._trainer, self._setup, self._static, self._progress = trainer, setup, static, progress
        self._model = model_of(setup)
        self._replayed: list[int] = []
        self._derived: set[str] = set()
        self._winograd: set[str] = set()
        self._untapped: list[dict[str, Any]] = []
        self._omitted = ""
        self.judge = Judge(precision_of(setup).name, self._model.layer_of)

    def replay_eval(self, batch: AnyBatch, step: int) -> Evaluation:
        self._progress("replaying an eval")
        self.judge.explain = find_cause
        state, taps = self._copy(self._model.tensors), Taps()
        try:
            result = tapped = self._trainer.evaluate(batch, taps)
        except Unavailable as reason:
            self._omitted = f"it has no taps: {reason}"
            return self._trainer.evaluate(batch)
        if self._static:
            result = self._trainer.evaluate(batch)
            self._compare(step, "eval_logits", {"logits": tapped.logits}, lambda _: result.logits)
            self._compare(step, "eval_loss", {"loss": tapped.loss}, lambda _: result.loss)
        taps.outputs[self._model.output] = tapped.logits
        network = Network.of(self._setup, training=False)
        precision = precision_of(self._setup)
        replay = NetworkReplay(network, precision, state, batch, taps, self._setup.device)
        if self.judge.enter(step, replay.forward("eval")):
            self.judge.enter(step, [replay.loss("eval", tapped.loss)])
        read, what = self._trainer.read, "value, which eval must not change"
        unchanged = (
            TensorCheck("eval", x, what, read(x), state[x], precision.tiny)
            for x in self._model.buffers
        )
        self.judge.enter(step, unchanged)
        self._derived |= replay.derived
        self._winograd |= replay.winograd
        return result

    def report(self) -> dict[str, Any]:
        return self.judge.report() | {
            "steps": self._replayed,
            "derived": sorted(self._derived),
            "winograd": sorted(self._winograd),
            "untapped": self._untapped,
            "rehearsed": self._static,
            "omitted": self._omitted,
        }

    def replay_update(self, batch: AnyBatch, step: int) -> float:
        """The optimizer's part of a step alone, which needs no taps."""
        weights = self._copy(self._model.parameters)
        update = UpdateReplay(self._trainer, self._setup, step)
        loss = self._trainer.train_step(batch)
        self.judge.enter(step, update.checks(weights))
        return loss

    def replay_step(self, batch: AnyBatch, step: int) -> float:
        trainer, setup = self._trainer, self._setup
        self._replayed.append(step)
        state = self._copy(self._model.tensors)
        update = UpdateReplay(trainer, setup, step)
        previous = self._copy(self._model.parameters if step else (), "gradient")
        gradient = partial(trainer.read, part="gradient")
        taps = Taps()
        self._progress(f"tapping step {step + 1}")
        try:
            loss = trainer.train_step(batch, taps)
        except Unavailable as reason:
            self._omitted = f"it has no taps: {reason}"
            trainer.load({name: state[name] for name in self._model.buffers}, {})
            return self.replay_update(batch, step)
        begin_phase("replay")
        self._progress(f"replaying step {step + 1}")
        scale = trainer.last_scale if isinstance(trainer, MonitoredTrainer) else 1.0
        self.judge.explain = partial(explain_on_axes, setup, scale)
        network = Network.of(setup, training=True)
        replay = NetworkReplay(
            network, precision_of(setup, scale), state, batch, taps, setup.device
        )
        usable = (
            self.judge.enter(step, replay.forward("forward"))
            and self.judge.enter(step, [replay.loss("forward", loss)])
            and self.judge.enter(step, replay.buffers(trainer.read))
            and self.judge.enter(step, replay.backward(gradient, previous))
        )
        self._derived |= replay.derived
        self._winograd |= replay.winograd
        del replay, taps, previous
        if self._static:
            rehearsed = (
                loss,
                self._copy(self._model.buffers),
                self._copy(self._model.parameters, "gradient"),
            )
            trainer.load({name: state[name] for name in self._model.buffers}, {})
            self._progress(f"step {step + 1}, untapped")
            begin_phase("run")
            loss = trainer.train_step(batch)
            begin_phase("replay")
            self._compare(step, "buffers", rehearsed[1], trainer.read)
            self._compare(step, "loss", {"loss": rehearsed[0]}, lambda _: loss)
            self._compare(step, "gradients", rehearsed[2], gradient)
        if usable:
            self.judge.enter(step, update.checks(state))
        return loss

    def _copy(self, names: Iterable[str], part: Part = "value") -> dict[str, Array]:
        return {name: np.array(self._trainer.read(name, part), order="C") for name in names}

    def _compare(
        self, step: int, quantity: str, tapped: Mapping[str, Any], read: Callable[[str], Any]
    ) -> None:
        """Note each tensor that the untapped graph computes differently from the tapped one."""
        gaps = {}
        for name, theirs in tapped.items():
            if not np.array_equal(mine := read(name), theirs):
                a, b = (np.asarray(x, np.float64).ravel() for x in (mine, theirs))
                # A loss near zero is still only as exact as the logits behind it.
                length = max(float(np.linalg.norm(b)), float(name == "loss")) or np.linalg.norm(a)
                scale = best_factor(a, b)
                error, rest = (np.linalg.norm(a - x * b) / length for x in (1, scale))
                gaps[name] = {"error": error, "scale": scale, "residual": rest}
        self._untapped.append({"step": step, "quantity": quantity, "gaps": gaps})
