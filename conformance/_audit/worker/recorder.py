"""Recording each audited step, for the checks that compare ranks or commands."""

import math
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from conformance._audit.worker import record
from conformance._audit.worker.auditor import Audit, Listener
from conformance._audit.worker.record import Arrays, Step, padded, sample, sketch
from conformance._audit.worker.sites import Names
from conformance._audit.worker.weights import Handover, Held, load_weights, match, save_weights
from conformance._core.audit import Tensors, Watcher, Weight
from conformance._core.contract import Array
from conformance._core.controls import Controls, RankControls
from conformance._core.errors import CannotJudge
from conformance._core.text import some
from conformance._spec.precision import coarsest

_SEED = 0


class Recorder(Listener):
    def __init__(
        self, audit: Audit, framework: str, folder: Path, ranks: int, handover: Handover | None
    ) -> None:
        self._audit, self._folder, self._handover = audit, folder, handover
        self._watcher: Watcher = audit.watchers[-1]
        self._names = Names([self._watcher], lambda: (framework,))
        controls: Any = getattr(self._watcher, "controls", None)
        self._controls: Controls = controls
        self._ranks = controls if isinstance(controls, RankControls) else None
        self._alone, self._width = ranks == 1, record.WIDE if handover else record.NARROW
        self._step = Step(-1)
        self._trained: dict[str, Any] = {}
        self._untrained: dict[str, Any] = {}
        self._hooks: list[Callable[[], None]] = []
        self.refusal = ""
        """Why it ended the script."""
        if handover and not controls:
            raise CannotJudge(f"--against cannot set the weights of a model in {framework}.")
        if handover:
            self._controls.seed(_SEED)

    def is_ready(self) -> bool:
        """Until there is an optimizer, the model to train may not have been built."""
        if self._ranks and self._ranks.is_gathering():
            return False
        return not self._handover or self._watcher.optimized() is not None

    def step_began(self) -> None:
        self.finish(settled=self._audit.ledger.step == self._step.number + 1)
        step = self._step = Step(self._audit.ledger.step)
        tensors = self._find_tensors()
        self._trained = {k: x for k, x in tensors.items() if self._watcher.is_trained(x)}
        self._untrained = {k: x for k, x in tensors.items() if k not in self._trained}
        for name, x in self._trained.items():
            step.sizes[name] = math.prod(x.shape)
            step.sharing[name] = self._ranks.sharing(x) if self._ranks else ""
            if self._ranks and (shard := self._ranks.shard(x)):
                step.starts[name] = list(shard[1])
        if self._handover:
            try:
                self._hand_over(self._handover, tensors)
            except CannotJudge as reason:
                self.refusal = str(reason)
                self._audit.stop()
            step.old, step.draws = self._samples(self._watcher.read), [self._draws()]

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
        record.save_step(self._folder, step)

    def _find_tensors(self) -> dict[str, Any]:
        self._names.refresh(every_model=True)
        tensors = {k: x for k, x in self._names.tensors.items() if math.prod(x.shape)}
        if not (ranks := self._ranks):
            return tensors
        ranks.survey()
        # An optimizer's shard is listed again while the model holds its gathered copy.
        first: dict[int, tuple[str, Any]] = {}
        for name, x in tensors.items():
            first.setdefault(id(own := ranks.lasting(x)), (name, own))
        return dict(first.values())

    def _hand_over(self, handover: Handover, tensors: Mapping[str, Any]) -> None:
        step, optimized = self._step, self._watcher.optimized()
        if optimized is None and self._audit.site().constructing:
            raise CannotJudge(
                "it trains inside a constructor and has no optimizer, so the start of its first "
                "step cannot be told. Move the training out of `__init__`."
            )
        used = {*map(id, self._trained.values() if optimized is None else optimized)}
        mine = {}
        for name, values in self._arrays(self._watcher.read, tensors):
            trained = name in self._trained
            role = "frozen" if trained or self._controls.is_parameter(tensors[name]) else "buffer"
            mine[name] = Held(values, "trained" if trained and id(tensors[name]) in used else role)
        if not handover.source:
            return save_weights(self._folder, step.number, mine)
        if not (theirs := load_weights(Path(handover.source), step.number)):
            return
        step.aliases, by_order = match(mine, theirs)
        random = np.random.default_rng([handover.seed, step.number])
        for name, alias in step.aliases.items():
            if mine[name].role != "buffer":
                self._controls.write(tensors[name], handover.moved(theirs[alias], random))
            elif not step.number and not _alike(mine[name].values, theirs[alias].values):
                step.other_buffers.append(name)
        if by_order:
            self._audit.note("the parameters have other names, so they were paired by order")
        if lone := [k for k, x in mine.items() if x.role == "frozen" and k not in step.aliases]:
            self._audit.note(f"not in the trusted command, so left as they were: {some(lone, 3)}")
        if handover.reseed:
            self._controls.seed(int(random.integers(2**31)) + (handover.noise < 0))
            step.reseeded = True

    def _arrays(
        self, read: Callable[[Any], Array | None], tensors: Mapping[str, Any]
    ) -> Iterator[tuple[str, Array]]:
        for name, x in tensors.items():
            if (values := read(x)) is not None:
                values = np.asarray(values)
                yield name, padded(values, self._ranks.shard(x) if self._ranks else None)

    def _sketches(self, read: Callable[[Any], Array | None]) -> Arrays:
        return {k: sketch(x, self._width) for k, x in self._arrays(read, self._trained)}

    def _samples(self, read: Callable[[Any], Array | None]) -> Arrays:
        return {k: sample(x) for k, x in self._arrays(read, self._trained) if self._handover}

    def _gradients(self) -> Arrays:
        return self._sketches(self._watcher.gradient)

    def _draws(self) -> int:
        return zlib.crc32(self._controls.random_state()) if self._handover else 0

    def backward_began(self) -> None:
        step = self._step
        if step.unscaling != 1:
            # The gradients were unscaled, and then no step was taken.
            step.overflows, step.unscaling = step.overflows + 1, 1.0
            step.parts, step.losses = [], []
        step.earlier, step.unclipped = self._gradients(), {}
        if not step.losses:
            step.stale, step.weights = step.earlier, self._sketches(self._watcher.read)
        if self._ranks and not self._alone:
            step.parts.append(part := dict[str, Array]())
            for name, x in self._trained.items():
                add = self._audit.guarded(partial(self._add, part, name))
                self._hooks.append(self._ranks.on_gradient(x, add))

    def _add(self, part: Arrays, name: str, gradient: Array) -> None:
        part[name] = part.get(name, 0) + sketch(gradient, self._width)
        self._see_precision(gradient)

    def _see_precision(self, gradient: Array) -> None:
        self._step.precision = coarsest([self._step.precision, record.apparent_dtype(gradient)])

    def backward_ended(self, losses: Tensors) -> None:
        step = self._step
        while self._hooks:
            self._hooks.pop()()
        step.summed = {}
        for name, gradient in self._arrays(self._watcher.gradient, self._trained):
            step.summed[name] = sketch(gradient, self._width)
            self._see_precision(gradient)
        if self._alone:
            step.parts.append({k: x - step.earlier.get(k, 0) for k, x in step.summed.items()})
        step.loss_is_scaled = not self._ranks or self._ranks.loss_is_scaled
        step.losses.append(sum(float(np.sum(x)) for x in losses if x is not None))
        step.draws.append(self._draws())
        step.sources["backward"] = self._audit.site().source

    def gradients_ready(self) -> None:
        step = self._step
        step.ready = self._gradients()
        if self._watcher.optimized() is None:
            step.applied, step.gradient = step.ready, self._samples(self._watcher.gradient)

    def rescaling(self, how: Mapping[str, Any]) -> None:
        step = self._step
        if "factor" in how:
            step.unscaling = how["factor"]
        elif not step.unclipped:
            limits = (f"to a {k} of {how[k]:g}" for k in ("norm", "value") if k in how)
            step.clipping, step.unclipped = next(limits, "by a norm"), self._gradients()

    def updating(self, weights: Sequence[Weight]) -> Callable[[], None]:
        step, given = self._step, {id(x.tensor): x for x in weights}
        own = {k: x for k, x in self._trained.items() if id(x) in given}
        for name, gradient in self._arrays(self._watcher.gradient, own):
            weight = given[id(own[name])]
            factor, rule = abs(weight.factor), weight.rule or {}
            step.applied[name] = sketch(gradient, self._width) * factor
            step.gradient |= {name: sample(gradient) * factor} if self._handover else {}
            step.dtypes[name] = weight.dtype
            step.settings[name] = {k: x for k, x in rule.items() if k != "count"}
            step.unscaling = step.unscaling if factor == 1 else factor
        step.has_optimizer, step.sources["update"] = True, self._audit.site().source

        def after() -> None:
            self._see_update(step)
            record.save_step(self._folder, step)

        return after

    def _see_update(self, step: Step) -> None:
        read = self._watcher.read
        step.new, step.updated = self._samples(read), self._sketches(read)
        if self._handover:
            own = {k: x for k, x in self._untrained.items() if not self._controls.is_parameter(x)}
            step.buffers = {k: sketch(x, record.NARROW) for k, x in self._arrays(read, own)}


def _alike(mine: Array, theirs: Array) -> bool:
    return np.allclose(mine, theirs, rtol=1e-5, atol=1e-8, equal_nan=True)
