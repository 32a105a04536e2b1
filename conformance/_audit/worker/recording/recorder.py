"""Recording each audited step, for the checks that compare ranks or commands."""

import math
import zlib
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from conformance._audit.worker.auditor import Audit
from conformance._audit.worker.listener import Listener, ModuleCall
from conformance._audit.worker.recording import record
from conformance._audit.worker.recording.record import Arrays, Step, sample, sketch
from conformance._audit.worker.recording.taps import Taps
from conformance._audit.worker.recording.tensors import ModelTensors, Read
from conformance._audit.worker.recording.traffic import Traffic
from conformance._audit.worker.recording.weights import Handover
from conformance._core.audit import Tensors, Watcher, Weight
from conformance._core.contract import Array
from conformance._core.errors import CannotJudge
from conformance._spec.precision import coarsest

_SEED = 0


class Recorder(Listener):
    takes_updates_singly = True

    def __init__(self, audit: Audit, framework: str, folder: Path, handover: Handover | None):
        self._audit, self.folder, self._handover = audit, folder, handover
        self._watcher: Watcher = audit.watchers[-1]
        self._model = ModelTensors(audit, framework)
        self._controls, self._ranks = self._model.controls, self._model.ranks
        self._width, self._step = record.WIDE if handover else record.NARROW, Step(-1)
        self._hooks: list[Callable[[], None]] = []
        self.refusal = ""
        """Why it ended the script."""
        if handover and not self._controls:
            raise CannotJudge(f"--against cannot set the weights of a model in {framework}.")
        if handover:
            self._controls.seed(_SEED)
        self._taps = Taps(audit)
        if self._ranks:
            self._ranks.follow_traffic(Traffic(audit, lambda: self._step))

    def is_wanted(self) -> bool:
        return bool(self._handover) or self._audit.ranks > 1

    def is_ready(self) -> bool:
        """Until there is an optimizer, the model to train may not have been built."""
        if self._ranks and self._ranks.is_gathering():
            return False
        return not self._handover or self._watcher.optimized() is not None

    def step_began(self) -> None:
        self.finish(settled=self._audit.ledger.step == self._step.number + 1)
        step = self._step = Step(self._audit.ledger.step)
        self._model.survey(step)
        self._taps.forget()
        if self._handover:
            try:
                self._model.hand_over(self._handover, step, self.folder)
            except CannotJudge as reason:
                self.refusal = str(reason)
                self._audit.stop()
            step.old = self._samples(self._watcher.read)
        step.draws = [self._draws()]

    def entering(self, call: ModuleCall) -> None:
        self._taps.entering(call)

    def left(self, call: ModuleCall) -> None:
        self._taps.left(call)

    def finish(self, settled: bool) -> None:
        """The weights have `settled` if all that the script does to them in a step is done."""
        step, self._step = self._step, Step(-1)
        if step.number < 0 or not step.ready:
            return
        if not step.has_optimizer:
            self._see_update(step)
        if settled:
            step.settled = self._samples(self._watcher.read)
            step.updated = self._sketches(self._watcher.read)
        record.save_step(self.folder, step)

    def _sketches(self, read: Read) -> Arrays:
        return {k: sketch(x, self._width) for k, x in self._model.arrays(read, self._model.trained)}

    def _samples(self, read: Read) -> Arrays:
        tensors = self._model.trained if self._handover else {}
        return {k: sample(x) for k, x in self._model.arrays(read, tensors)}

    def _gradients(self, table: str) -> Arrays:
        """For that table of the step."""
        found = self._sketches(self._watcher.gradient)
        return {k: x * self._see_partial(k, table) for k, x in found.items()}

    def _see_partial(self, name: str, *tables: str) -> float:
        """Returns the factor with which it enters the sum over ranks."""
        own = self._ranks.partial(self._model.trained[name]) if self._ranks else None
        for table in tables:
            self._step.partial.pop(f"{table}:{name}", None)
            self._step.partial |= {f"{table}:{name}": own[0]} if own else {}
        return own[1] if own else 1.0

    def _draws(self) -> int:
        return zlib.crc32(self._controls.random_state()) if self._controls else 0

    def backward_began(self) -> None:
        step = self._step
        if step.unscaling != 1:
            # The gradients were unscaled, and then no step was taken.
            step.overflows, step.unscaling = step.overflows + 1, 1.0
            step.parts, step.losses = [], []
        step.earlier, step.unclipped = self._gradients("earlier"), {}
        if not step.losses:
            step.stale, step.weights = step.earlier, self._sketches(self._watcher.read)
        if self._ranks and self._audit.ranks > 1:
            step.parts.append(part := dict[str, Array]())
            for name, x in self._model.trained.items():
                add = self._audit.guarded(partial(self._add, part, name))
                self._hooks.append(self._ranks.on_gradient(x, add))

    def _add(self, part: Arrays, name: str, gradient: Array) -> None:
        self._see_precision(gradient)
        whole = self._model.placed(name, gradient)
        part[name] = part.get(name, 0) + sketch(whole, self._width)

    def _see_precision(self, gradient: Array) -> None:
        self._step.precision = coarsest([self._step.precision, record.apparent_dtype(gradient)])

    def backward_ended(self, losses: Tensors) -> None:
        step = self._step
        while self._hooks:
            self._hooks.pop()()
        step.summed = {}
        for name, gradient in self._model.arrays(self._watcher.gradient, self._model.trained):
            step.summed[name] = sketch(gradient, self._width) * self._see_partial(name, "summed")
            self._see_precision(gradient)
        if self._audit.ranks == 1:
            step.parts.append({k: x - step.earlier.get(k, 0) for k, x in step.summed.items()})
        step.loss_is_scaled = not self._ranks or self._ranks.loss_is_scaled
        step.losses.append(sum(float(np.sum(x)) for x in losses if x is not None))
        step.draws.append(self._draws())
        step.sources["backward"] = self._audit.site().source

    def gradients_ready(self) -> None:
        step = self._step
        step.ready = self._gradients("ready")
        self._taps.enter(step, self._model.names, self._model.paired)
        if self._watcher.optimized() is None:
            step.applied, step.gradient = step.ready, self._samples(self._watcher.gradient)

    def rescaling(self, tensors: Sequence[Any], how: Mapping[str, Any]) -> None:
        step = self._step
        if "factor" in how:
            step.unscaling = how["factor"]
        elif not step.unclipped:
            limits = (f"to a {k} of {how[k]:g}" for k in ("norm", "value") if k in how)
            step.clipping, step.unclipped = next(limits, "by a norm"), self._gradients("unclipped")

    def updating(
        self, weights: Sequence[Weight], clipping: Mapping[str, float] | None
    ) -> Callable[[], None]:
        step, given = self._step, {id(x.tensor): x for x in weights}
        own = {k: x for k, x in self._model.trained.items() if id(x) in given}
        clip = self._clipping(clipping, own) if clipping else lambda x: x
        for name, gradient in self._model.arrays(self._watcher.gradient, own):
            weight, gradient = given[id(own[name])], clip(gradient)
            factor, rule = abs(weight.factor), weight.rule or {}
            step.unscaling = step.unscaling if factor == 1 else factor
            factor *= self._see_partial(name, "applied", "gradient")
            step.applied[name] = sketch(gradient, self._width) * factor
            step.dtypes[name] = weight.dtype
            step.settings[name] = {k: x for k, x in rule.items() if k != "count"}
            if self._handover:
                step.gradient[name] = sample(gradient) * factor
                step.state[name] = [sketch(np.asarray(x), record.NARROW) for x in weight.read()[2:]]
                step.counts |= {name: rule["count"]} if rule else {}
        step.has_optimizer, step.sources["update"] = True, self._audit.site().source

        def after() -> None:
            self._see_update(step)
            record.save_step(self.folder, step)

        return after

    def _clipping(self, how: Mapping[str, float], own: Mapping[str, Any]) -> Callable[[Array], Any]:
        """As the optimizer itself is about to do."""
        self.rescaling((), how)
        if "norm" not in how:
            return lambda x: x.clip(-how["value"], how["value"])
        gradients = self._model.arrays(self._watcher.gradient, own)
        norm = math.sqrt(sum(np.square(x, dtype=np.float64).sum() for _, x in gradients))
        return lambda x: x * (how["norm"] / max(norm, how["norm"]))

    def _see_update(self, step: Step) -> None:
        read, model = self._watcher.read, self._model
        step.new, step.updated = self._samples(read), self._sketches(read)
        if self._handover:
            own = {k: x for k, x in model.all.items() if model.is_buffer(k)}
            step.buffers = {k: sketch(x, record.NARROW) for k, x in model.arrays(read, own)}
