"""Clipping comes between the backward pass and the update."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from conformance._audit.worker.invariants.invariant import Invariant, checksum
from conformance._audit.worker.listener import Host
from conformance._audit.worker.sites import Site
from conformance._core.audit import Tensors, Weight


class _Clipping(NamedTuple):
    site: Site
    tensor: Any
    had_gradients: bool
    """New ones, which no update had used."""


class ClippingOrder(Invariant):
    name, kind = "clipping_order", "gradients"

    def __init__(self, audit: Host) -> None:
        super().__init__(audit)
        self._clipped: dict[int, _Clipping] = {}
        """By parameter, the last one since its update."""
        self._outdated: dict[int, _Clipping] = {}
        """Those that a backward pass has followed."""
        self._sums: dict[int, tuple[float, float]] = {}
        self._has_passed, self._step = False, -1

    def step_began(self) -> None:
        if self.ledger.step != self._step + 1:
            self._clipped, self._outdated = {}, {}
        self._step = self.ledger.step

    def rescaling(self, tensors: Sequence[Any], how: Mapping[str, Any]) -> None:
        if "norm" not in how and "value" not in how:
            return
        if not tensors:
            self.suspicion(
                "no parameter is given to be clipped, as from a generator that is used up"
            )
        site = self.audit.site()
        for x in tensors:
            self._clipped[id(x)] = _Clipping(site, x, self._has_passed)
            self._outdated.pop(id(x), None)

    def _checksums(self) -> dict[int, tuple[float, float]]:
        gradient = self.watcher.gradient
        return {k: checksum(gradient(x.tensor)) for k, x in self._clipped.items()}

    def backward_began(self) -> None:
        self._sums = self._checksums()

    def backward_ended(self, losses: Tensors) -> None:
        self._has_passed = True
        for key, now in self._checksums().items():
            if now != self._sums.get(key):
                self._outdated[key] = self._clipped[key]

    def updating(
        self, weights: Sequence[Weight], clipping: Mapping[str, float] | None
    ) -> Callable[[], None]:
        early = [
            (x, self._outdated.pop(id(x.tensor))) for x in weights if id(x.tensor) in self._outdated
        ]
        for weight in weights:
            self._clipped.pop(id(weight.tensor), None)
        fix = "Clip after the last backward pass, and before the optimizer's step"
        for weight, own in early[:1]:
            if own.had_gradients:
                self.suspicion(
                    f"a backward pass adds to the gradients after they are clipped. {fix}", own.site
                )
            else:
                cause = (
                    f"it clips before the backward pass, so the update is not clipped at all. {fix}"
                )
                self.contradiction("update", cause, own.site, weight.tensor)
        self._has_passed = False
        return lambda: None
