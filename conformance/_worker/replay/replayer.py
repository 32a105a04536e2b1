"""Wraps a trainer, and replays chosen steps and the last eval as they pass through it."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import Any

import numpy as np

from conformance._core.arrays import Array
from conformance._core.contract import Batch, Evaluation, Part, Setup, Taps, Trainer, Unavailable
from conformance._core.layers import LOGITS
from conformance._core.phases import begin_phase
from conformance._spec.call import TensorCheck
from conformance._spec.causes.explain import explain
from conformance._spec.models.network import BUFFERS, PARAMETERS, resnet50
from conformance._worker.judge import Judge
from conformance._worker.replay.axis_causes import explain_on_axes
from conformance._worker.replay.bounds import Bounds
from conformance._worker.replay.isolate import isolate
from conformance._worker.replay.layers import NetworkReplay
from conformance._worker.replay.mixed_bounds import bounds_for
from conformance._worker.replay.update import UpdateReplay
from conformance._worker.trainers.monitored import MonitoredTrainer


class Replayer:
    """Stops replaying at the first wrong step. Training goes on as if it were not there."""

    def __init__(
        self,
        trainer: Trainer,
        setup: Setup,
        static: bool,
        steps: Iterable[int],
        progress: Callable[[str], None],
        count: int = 0,
    ) -> None:
        self._trainer, self._setup, self._static = trainer, setup, static
        self._wanted, self._progress = set(steps), progress
        self._bounds = Bounds(setup.dtype)
        self._step = count
        self._replayed: list[int] = []
        self._derived: set[str] = set()
        self._winograd: set[str] = set()
        self._untapped: list[dict[str, Any]] = []
        self._omitted = ""
        self.ledger = Judge()

    @property
    def has_placed_a_fault(self) -> bool:
        """With every layer tapped, so that no other check could say more."""
        return bool(self.ledger.findings) and not self._derived

    def train_step(self, batch: Batch) -> float:
        if self._step in self._wanted and not self.ledger.findings:
            loss = self.replay_step(batch)
        else:
            loss = self._trainer.train_step(batch)
        self._step += 1
        return loss

    def evaluate(self, batch: Batch) -> Evaluation:
        # Before training, the running statistics are 0 and 1, and would hide most faults.
        if self._step == 0 or self.ledger.findings:
            return self._trainer.evaluate(batch)
        return self.replay_eval(batch)

    def replay_eval(self, batch: Batch) -> Evaluation:
        self._progress("replaying an eval")
        self.ledger.explain = explain
        state, taps = self._copy((*PARAMETERS, *BUFFERS)), Taps()
        try:
            result = tapped = self._trainer.evaluate(batch, taps)
        except Unavailable as reason:
            self._omitted = f"it has no taps: {reason}"
            return self._trainer.evaluate(batch)
        if self._static:
            result = self._trainer.evaluate(batch)
            self._compare("eval_logits", {"logits": tapped.logits}, lambda _: result.logits)
            self._compare("eval_loss", {"loss": tapped.loss}, lambda _: result.loss)
        taps.outputs[LOGITS] = tapped.logits
        layers = resnet50(self._setup, training=False)
        bounds = bounds_for(self._setup)
        replay = NetworkReplay(layers, bounds, state, batch, taps, self._setup.device)
        if self.ledger.enter(self._step, replay.forward("eval")):
            self.ledger.enter(self._step, [replay.loss("eval", tapped.loss)])
        read, what = self._trainer.read, "value, which eval must not change"
        unchanged = (
            TensorCheck("eval", x, what, read(x), state[x], self._bounds.tiny) for x in BUFFERS
        )
        self.ledger.enter(self._step, unchanged)
        self._derived |= replay.derived
        self._winograd |= replay.winograd
        return result

    def report(self) -> tuple[dict[str, Any], dict[str, Array]]:
        """What was measured, and the tensors that reproducers need."""
        cases, tensors = isolate(self.ledger.explained, self._setup.dtype)
        return self.ledger.report() | {
            "steps": self._replayed,
            "derived": sorted(self._derived),
            "winograd": sorted(self._winograd),
            "untapped": self._untapped,
            "cases": cases,
            "rehearsed": self._static,
            "omitted": self._omitted,
        }, tensors

    def replay_update(self, batch: Batch) -> float:
        """The optimizer's part of a step alone, which needs no taps."""
        weights = self._copy(PARAMETERS)
        update = UpdateReplay(self._trainer, self._setup, self._bounds, self._step)
        loss = self._trainer.train_step(batch)
        self.ledger.enter(self._step, update.claims(weights))
        return loss

    def replay_step(self, batch: Batch) -> float:
        trainer, setup, step = self._trainer, self._setup, self._step
        self._replayed.append(step)
        state = self._copy((*PARAMETERS, *BUFFERS))
        update = UpdateReplay(trainer, setup, self._bounds, step)
        previous = self._copy(PARAMETERS if step else (), "gradient")
        gradient = partial(trainer.read, part="gradient")
        taps = Taps()
        self._progress(f"tapping step {step + 1}")
        try:
            loss = trainer.train_step(batch, taps)
        except Unavailable as reason:
            self._omitted = f"it has no taps: {reason}"
            trainer.load({name: state[name] for name in BUFFERS}, {})
            return self.replay_update(batch)
        begin_phase("replay")
        self._progress(f"replaying step {step + 1}")
        scale = trainer.last_scale if isinstance(trainer, MonitoredTrainer) else 1.0
        self.ledger.explain = partial(explain_on_axes, setup, scale)
        layers = resnet50(setup, training=True)
        replay = NetworkReplay(layers, bounds_for(setup, scale), state, batch, taps, setup.device)
        usable = (
            self.ledger.enter(step, replay.forward("forward"))
            and self.ledger.enter(step, [replay.loss("forward", loss)])
            and self.ledger.enter(step, replay.buffers(trainer.read))
            and self.ledger.enter(step, replay.backward(gradient, previous))
        )
        self._derived |= replay.derived
        self._winograd |= replay.winograd
        del replay, taps, previous
        if self._static:
            rehearsed = (loss, self._copy(BUFFERS), self._copy(PARAMETERS, "gradient"))
            trainer.load({name: state[name] for name in BUFFERS}, {})
            self._progress(f"step {step + 1}, untapped")
            begin_phase("run")
            loss = trainer.train_step(batch)
            begin_phase("replay")
            self._compare("buffers", rehearsed[1], trainer.read)
            self._compare("loss", {"loss": rehearsed[0]}, lambda _: loss)
            self._compare("gradients", rehearsed[2], gradient)
        if usable:
            self.ledger.enter(step, update.claims(state))
        return loss

    def _copy(self, names: Iterable[str], part: Part = "value") -> dict[str, Array]:
        return {name: np.array(self._trainer.read(name, part), order="C") for name in names}

    def _compare(
        self, quantity: str, tapped: Mapping[str, Any], read: Callable[[str], Any]
    ) -> None:
        """Note each tensor that the untapped graph computes differently from the tapped one."""
        gaps = {}
        for name, theirs in tapped.items():
            if not np.array_equal(mine := read(name), theirs):
                a, b = (np.asarray(x, np.float64).ravel() for x in (mine, theirs))
                # A loss near zero is still only as exact as the logits behind it.
                length = max(float(np.linalg.norm(b)), float(name == "loss")) or np.linalg.norm(a)
                scale = (a @ b) / (b @ b)
                error, rest = (np.linalg.norm(a - x * b) / length for x in (1, scale))
                gaps[name] = {"error": error, "scale": scale, "residual": rest}
        self._untapped.append({"step": self._step, "quantity": quantity, "gaps": gaps})
