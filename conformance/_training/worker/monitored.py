"""What must hold at every step, replayed or not: replicas agree, and overflows are handled."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from conformance._core.arrays import relative_gap
from conformance._core.axes import AUTOCAST
from conformance._core.contract import AnyBatch, Array, Part, Setup, Taps, Trainer, Unavailable
from conformance._core.verdict import Finding
from conformance._runtime.worker.parallel import ParallelTrainer
from conformance._spec.models import model_of


class MonitoredTrainer:
    """A trainer that takes a batch again if it overflowed, so that its steps stay the golden's."""

    def __init__(self, trainer: Any, setup: Setup, static: bool) -> None:
        self._trainer, self._static = trainer, static
        self._model = model_of(setup)
        self._scales = setup.precision in AUTOCAST
        self._count = self._overflows = 0
        self.last_scale = 1.0
        self.breaches: list[Finding] = []
        """The first one."""

    def __getattr__(self, name: str) -> Any:
        return getattr(self._trainer, name)

    def resume(self, count: int, state: Mapping[Part, Mapping[str, Array]]) -> None:
        if not hasattr(self._trainer, "resume"):
            raise Unavailable("its adapter's trainer has no `resume`.")
        self._trainer.resume(count, state)
        self._count = count

    def scaling(self) -> dict[str, float]:
        """What a checkpoint keeps: the scaler's state, and what `evidence` tells of it."""
        state = (
            self._scales and hasattr(self._trainer, "read_scaler") and self._trainer.read_scaler()
        )
        if not state:
            return {}
        own = {"last_scale": self.last_scale, "overflows": self._overflows}
        return {"scale": float(state[0]), "steps": int(state[1])} | own

    def resume_scaling(self, scale: float, steps: int, last_scale: float, overflows: int) -> None:
        if self._scales and hasattr(self._trainer, "load_scaler"):
            self._trainer.load_scaler(scale, steps)
            self.last_scale, self._overflows = last_scale, overflows

    def train_step(self, batch: AnyBatch, taps: Taps | None = None) -> float:
        step = self._scaled_step if self._scales else self._trainer.train_step
        loss = step(batch, taps)
        if taps is None or not self._static:
            if isinstance(self._trainer, ParallelTrainer) and not self.breaches:
                self._compare_replicas(self._trainer)
            self._count += 1
        return loss

    def evidence(self) -> str:
        scaling = f"; loss scale {self.last_scale:g}, after {self._overflows} overflows"
        return str(self._trainer.evidence()) + scaling * self._scales

    def _scaled_step(self, batch: AnyBatch, taps: Taps | None) -> float:
        trainer = self._trainer
        buffers = {name: np.array(trainer.read(name)) for name in self._model.buffers}
        while True:
            self.last_scale = scale = trainer.loss_scale()
            loss: float = trainer.train_step(batch, taps)
            overflowed, lowered = self._not_finite("gradient"), trainer.loss_scale() < scale
            if not math.isfinite(loss) or not (overflowed or lowered):
                return loss
            if not overflowed:
                cause = "the loss scale was lowered, although every gradient is finite"
            elif damaged := self._not_finite("value"):
                overflowed, cause = damaged, "its gradient overflowed, and the step was not skipped"
            elif not lowered:
                cause = f"its gradient overflowed, and the loss scale stayed at {scale:g}"
            elif scale <= 1:
                cause = "its gradient is not finite at any loss scale down to 1"
            else:
                self._overflows += 1
                trainer.load(buffers, {})
                continue
            self._note("update", overflowed or "loss", math.inf, cause)
            return loss

    def _not_finite(self, part: Part) -> str:
        arrays = (
            (name, self._trainer.read(name, part)) for name in reversed(self._model.parameters)
        )
        return next((name for name, x in arrays if not np.isfinite(x).all()), "")

    def _compare_replicas(self, ranks: ParallelTrainer) -> None:
        differing = list(ranks.differing())
        for name, rank in differing[:1]:
            values, gradients = (ranks.on_each("read", name, x) for x in ("value", "gradient"))
            phase, arrays, cause = "update", values, "has another new value from the same gradient"
            if not np.array_equal(gradients[0], gradients[rank], equal_nan=True):
                phase, arrays = "backward", gradients
                cause = "has another gradient, so the all-reduce did not reach it"
            error = relative_gap(arrays[rank], arrays[0])
            count = f"{len(differing)} of {len(self._model.parameters)}"
            context = f"{count} parameters differ between the replicas"
            self._note(phase, name, error, f"rank {rank} {cause}", context)

    def _note(self, phase: str, where: str, error: float, cause: str, context: str = "") -> None:
        place: dict[str, Any] = {
            "step": self._count,
            "phase": phase,
            "where": where,
            "context": context,
        }
        self.breaches = self.breaches or [Finding(**place, error=error, allowed=0.0, cause=cause)]


def breaches(trainer: Trainer) -> list[Finding]:
    return trainer.breaches if isinstance(trainer, MonitoredTrainer) else []
