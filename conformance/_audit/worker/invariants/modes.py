"""Dropout and batch norm train while the model is trained, and rest while it is evaluated."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from conformance._audit.worker.invariants.invariant import Invariant
from conformance._audit.worker.listener import Host, ModuleCall
from conformance._audit.worker.sites import Site
from conformance._core.audit import Loss, Observed, Tensors, Weight
from conformance._core.controls import Modules

_SCORES = re.compile(r"\.(argmax|accuracy)$")


def has_modes(module: Any) -> bool:
    kinds = " ".join(x.__name__ for x in type(module).__mro__)
    if "Dropout" in kinds:
        return bool(getattr(module, "p", 0))
    return "BatchNorm" in kinds and getattr(module, "track_running_stats", True)


@dataclass
class _Pass:
    """One call of a model that an optimizer trains."""

    site: Site
    tensors: set[int] = field(default_factory=set)
    """Its own that an optimizer holds."""
    resting: list[Any] = field(default_factory=list)
    training: list[Any] = field(default_factory=list)


class Modes(Invariant):
    name, kind = "mode", "modes"

    def __init__(self, audit: Host) -> None:
        super().__init__(audit)
        self._present: _Pass | None = None
        self._untracked: _Pass | None = None
        """The latest, if it ran without a gradient, and no other module has run since."""
        self._resting: _Pass | None = None
        """One with a gradient, which waits for a backward pass."""

    def entering(self, call: ModuleCall) -> None:
        if not call.caller:
            self._present = _Pass(self.audit.site())

    def left(self, call: ModuleCall) -> None:
        if not (own := self._present) or self.audit.in_backward or not self.audit.in_audited_step:
            return
        is_tracked = bool(call.output and call.modules.needs_gradient(call.output[0]))
        if has_modes(call.module):
            self.was_checked, weights = True, call.watcher.tensors(call.module)
            is_frozen = "weight" in weights and not call.watcher.is_trained(weights["weight"])
            if call.module.training:
                own.training.append(call.module)
            elif is_tracked and not is_frozen:
                own.resting.append(call.module)
        if not call.caller and call.watcher.submodules(call.module):
            is_trained = own.tensors = _optimized(call) if own.training or own.resting else set()
            self._untracked = own if is_trained and own.training and not is_tracked else None
            if is_trained and own.resting and call.output:
                call.modules.hook(call.output[0], self.audit.guarded(lambda _: self._trained(own)))

    def _trained(self, own: _Pass) -> None:
        """A gradient reaches that pass, so the model is trained by it, or through it."""
        if not self.audit.is_paused:
            self._resting = own

    def updating(
        self, weights: Sequence[Weight], clipping: Mapping[str, float] | None
    ) -> Callable[[], None]:
        own, self._resting, names = self._resting, None, self.ledger.names
        if own and any(id(x.tensor) in own.tensors for x in weights):
            text = (
                f"the model is trained while {self._named(own.resting)} in eval mode. Call train()"
            )
            self.suspicion(text, own.site, names.of(own.resting[0]))
        return lambda: None

    def loss(self, loss: Loss, modules: Modules) -> None:
        if not modules.needs_gradient(loss.prediction):
            self._evaluated()

    def called(self, call: Observed, outputs: Tensors) -> None:
        if self._untracked and _SCORES.search(call.operator):
            self._evaluated()

    def backward_began(self) -> None:
        self._untracked = None

    def _evaluated(self) -> None:
        own, self._untracked = self._untracked, None
        if own:
            named = self._named(own.training)
            text = f"the model is evaluated while {named} in training mode. Call eval() first"
            self.suspicion(text, own.site, self.ledger.names.of(own.training[0]))

    def _named(self, modules: list[Any]) -> str:
        count, first = len({id(x) for x in modules}), modules[0]
        name = f"{self.ledger.names.of(first)} ({type(first).__name__})"
        return f"{name} and {count - 1} more are" if count > 1 else f"{name} is"


def _optimized(call: ModuleCall) -> set[int]:
    found, left = set[int](), [call.module]
    while left:
        found |= set(map(id, call.watcher.tensors(module := left.pop()).values()))
        left += call.watcher.submodules(module).values()
    return found & set(map(id, call.watcher.optimized() or ()))
