"""An update uses only gradients that were made since the last one."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from conformance._audit.worker.invariants.invariant import Invariant, checksum
from conformance._audit.worker.listener import Host
from conformance._core.audit import Tensors, Weight


@dataclass
class _Used:
    tensor: Any
    left: tuple[float, float]
    """The checksum of its gradient after the update, and then after each backward pass."""
    is_plain: bool
    """The update was SGD's or Adam's, and not one that may wrap another."""
    was_added_to: bool = False
    precedes_backward: bool = False
    """A backward pass has begun since. An optimizer may also step in a hook of one."""


class FreshGradients(Invariant):
    name, kind = "stale_gradients", "gradients"

    def __init__(self, audit: Host) -> None:
        super().__init__(audit)
        self._used: dict[int, _Used] = {}
        """The parameters whose gradient still holds what their last update used."""
        self._step = -1

    def step_began(self) -> None:
        if self.ledger.step != self._step + 1:
            self._used = {}
        self._step = self.ledger.step

    def _is_unchanged(self, used: _Used) -> bool:
        return checksum(self.watcher.gradient(used.tensor)) == used.left

    def _drop_changed(self) -> None:
        """The script has zeroed, replaced or scaled those, or a later pass has cancelled them."""
        self._used = {k: x for k, x in self._used.items() if any(x.left) and self._is_unchanged(x)}

    def backward_began(self) -> None:
        self._drop_changed()
        for x in self._used.values():
            x.precedes_backward = True

    def backward_ended(self, losses: Tensors) -> None:
        self._see_additions(self._used.values())

    def _see_additions(self, used: Iterable[_Used | None]) -> None:
        for x in (x for x in used if x and x.precedes_backward):
            before, x.left = x.left, checksum(self.watcher.gradient(x.tensor))
            x.was_added_to |= x.left != before and any(x.left)

    def gradients_ready(self) -> None:
        if not self.audit.in_backward:
            self._drop_changed()

    def updating(
        self, weights: Sequence[Weight], clipping: Mapping[str, float] | None
    ) -> Callable[[], None]:
        used = [self._used.get(id(x.tensor)) for x in weights]
        if self.audit.in_backward:
            self._see_additions(used)
        if stale := [x.tensor for x in used if x and x.was_added_to]:
            cause = (
                f"the gradients of {len(stale)} of {len(weights)} parameters still hold what their "
                "last update used, with the new ones added to that. Zero them after each update"
            )
            self.contradiction("update", cause, tensor=stale[0])
        self.was_checked, gradient = True, self.watcher.gradient
        pairs = ((x, y) for x, y in zip(weights, used, strict=True) if y and x.rule and y.is_plain)
        again = [x for x, y in pairs if not y.precedes_backward and self._is_unchanged(y)]
        if again and not stale:
            where = self.ledger.names.of(again[0].tensor)
            text = (
                f"{len(again)} of {len(weights)} parameters, first {where}, are updated again "
                "with the gradient of their last update. Give each to one optimizer, and zero it"
            )
            self.suspicion(text, where=where)

        def after() -> None:
            for x in weights:
                self._used.pop(id(x.tensor), None)
                if any(left := checksum(gradient(x.tensor))) and left[0] < float("inf"):
                    self._used[id(x.tensor)] = _Used(x.tensor, left, bool(x.rule))

        return after
