"""Recording each audited step, for the checks that compare ranks or commands."""

import math
import zlib
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

from conformance._core.audit import Tensors, Weight
from conformance._core.contract import Array
from conformance._core.errors import CannotJudge
from conformance._worker.audit.auditor import Audit, Enough, Listener
from conformance._worker.audit.peers import Peers
from conformance._worker.audit.record import LONG, SHORT, Samples, Step, sample
from conformance._worker.audit.weights import Handover


class Recorder(Listener):
    def __init__(
        self, audit: Audit, peers: Peers, handover: Handover | None, share: Callable[[Step], None]
    ) -> None:
        self._audit, self._peers, self._handover, self._share = audit, peers, handover, share
        self._most = LONG if handover else SHORT
        self.controls: Any = None
        self.refusal = ""
        self._step, self._tensors = Step(-1), dict[str, Any]()
        self._before: Samples = {}
        self._hooks: list[Callable[[], None]] = []

    def step_began(self) -> None:
        watcher, ledger, ranks = self._audit.watchers[-1], self._audit.ledger, self._peers.controls
        # Without an optimizer, the update shows only now.
        if self._step.applied and not self._step.updated and ledger.step == self._step.number + 1:
            self._step.updated = self._read(watcher.read, self._most)
            self._share(self._step)
        ledger.names.refresh(every_model=True)
        tensors = dict(ledger.names.tensors)
        if ranks:
            ranks.survey()
            # An optimizer's shard is listed again while the model holds its gathered copy.
            first = {id(ranks.lasting(x)): k for k, x in reversed(tensors.items())}
            tensors = {k: ranks.lasting(x) for k, x in tensors.items() if k in first.values()}
        step = self._step = Step(ledger.step, draws=self._draws())
        self._tensors = {
            k: x for k, x in tensors.items() if watcher.is_trained(x) and math.prod(x.shape)
        }
        try:
            step.aliases = self._handover(tensors, self.controls) if self._handover else {}
        except CannotJudge as reason:
            self.refusal = str(reason)
            raise Enough from None
        step.weights = self._read(watcher.read, self._most)
        step.batch_statistics = any(k.endswith("_mean") for k in tensors.keys() - self._tensors)
        for name, x in self._tensors.items() if ranks else ():
            assert ranks
            step.sharing[name] = ranks.sharing(x)
            if shard := ranks.shard(x):
                everywhere = np.broadcast_to(True, watcher.read(x).shape)
                step.held[name] = sample(everywhere, self._most, shard)

    def _read(self, read: Callable[[Any], Array | None], most: int) -> Samples:
        ranks = self._peers.controls
        return {
            name: sample(values, most, ranks.shard(x) if ranks else None)
            for name, x in self._tensors.items()
            if (values := read(x)) is not None
        }

    def _gradients(self, most: int) -> Samples:
        return self._read(self._audit.watchers[-1].gradient, most)

    def _draws(self) -> list[int]:
        state = getattr(self.controls, "random_state", None)
        return [zlib.crc32(state())] if state else []

    def backward_began(self) -> None:
        step, self._before = self._step, self._gradients(SHORT)
        if step.unscaling != 1:
            step.overflows, step.unscaling = step.overflows + 1, 1.0
            step.parts, step.losses = [], []
        step.unclipped = {}
        step.stale = step.stale if step.parts else self._before
        step.parts.append(part := {})
        if ranks := self._peers.controls:
            pairs = self._tensors.items()
            self._hooks += [ranks.on_gradient(x, partial(_add, part, k)) for k, x in pairs]

    def backward_ended(self, losses: Tensors) -> None:
        step = self._step
        while self._hooks:
            self._hooks.pop()()
        step.summed = self._gradients(SHORT)
        if self._peers.controls:
            step.loss_is_scaled = self._peers.controls.loss_is_scaled
        else:
            step.parts[-1] = {k: x - self._before.get(k, 0) for k, x in step.summed.items()}
        step.losses.append(sum(float(np.sum(x)) for x in losses if x is not None))
        step.draws += self._draws()
        step.sources["backward"] = self._audit.site().source

    def gradients_ready(self) -> None:
        self._step.ready = self._gradients(SHORT)
        if self._audit.watchers[-1].optimized() is None:
            self._step.applied = self._gradients(self._most)
            self._share(self._step)

    def rescaling(self, how: Mapping[str, Any]) -> None:
        step = self._step
        if "factor" in how:
            step.unscaling = how["factor"]
        elif not step.unclipped:
            limits = (f"to a {k} of {how[k]:g}" for k in ("norm", "value") if k in how)
            step.clipping, step.unclipped = next(limits, "by a norm"), self._gradients(self._most)

    def updating(self, weights: Sequence[Weight]) -> Callable[[], None]:
        step, gradients = self._step, self._gradients(self._most)
        given = {id(x.tensor): x for x in weights}
        own = {k: given[id(x)] for k, x in self._tensors.items() if id(x) in given}
        for name, weight in own.items():
            step.applied[name] = gradients[name] * abs(weight.factor)
            step.dtypes[name] = weight.dtype
            step.settings[name] = {k: x for k, x in (weight.rule or {}).items() if k != "count"}
            step.unscaling = step.unscaling if abs(weight.factor) == 1 else abs(weight.factor)
        step.sources["update"] = self._audit.site().source

        def after() -> None:
            step.updated = self._read(self._audit.watchers[-1].read, self._most)
            self._share(step)

        return after


def _add(part: Samples, name: str, gradient: Array) -> None:
    part[name] = part.get(name, 0) + sample(gradient, SHORT)
