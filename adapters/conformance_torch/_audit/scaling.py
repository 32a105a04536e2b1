"""Clipping and loss scaling, and their order."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from conformance_torch._audit import internals
from conformance_torch._audit.alone import flat
from conformance_torch._audit.calls import Calls
from conformance_torch._audit.tensors import coarsest, dtype_of, unseen


class Scaling:
    def __init__(self, calls: Calls) -> None:
        self._calls, self._auditor = calls, calls.auditor
        self.scaler: Any = None
        """The one that scaled this step's loss."""
        self._unscaled: set[int] = set()
        self._asked = False
        self._early: tuple[str, float, set[int], Any] | None = None
        """A clipping of gradients that were still scaled."""

    def scale(self, original: Callable[..., Any], scaler: Any, outputs: Any) -> Any:
        self.scaler = scaler if scaler.is_enabled() else self.scaler
        return original(scaler, outputs)

    def get_scale(self, original: Callable[..., Any], scaler: Any) -> Any:
        self._asked = True
        return original(scaler)

    def update(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        self.scaler, self._early, self._unscaled, self._asked = None, None, set(), False
        return original(*args, **kwargs)

    def step(
        self, original: Callable[..., Any], scaler: Any, optimizer: Any, *args: Any, **kwargs: Any
    ) -> Any:
        if self._early:
            self._auditor.guarded(lambda: self._check_order(_parameters(optimizer)))()
        return original(scaler, optimizer, *args, **kwargs)

    def unscale(self, original: Callable[..., Any], scaler: Any, optimizer: Any) -> Any:
        if (
            not scaler.is_enabled()
            or internals.scale_of(scaler) is None
            or not self._auditor.audited_now
        ):
            return original(scaler, optimizer)
        self._check_order(parameters := _parameters(optimizer))
        self._unscaled |= set(map(id, parameters))
        how = {"factor": 1 / float(internals.scale_of(scaler))}
        return self._judged(
            "GradScaler.unscale_", parameters, how, lambda: original(scaler, optimizer)
        )

    def clip(
        self, kind: str, original: Callable[..., Any], parameters: Any, *args: Any, **kwargs: Any
    ) -> Any:
        if not self._auditor.audited_now:
            return original(parameters, *args, **kwargs)
        # A generator could not be given to the original again if the audit failed.
        listed = [parameters] if torch.is_tensor(parameters) else list(parameters)
        return self._auditor.shielded(partial(self._clip, kind), original, listed, *args, **kwargs)

    def _clip(
        self, kind: str, original: Callable[..., Any], own: list[Any], *args: Any, **kwargs: Any
    ) -> Any:
        limit = float(args[0] if args else kwargs.get("max_norm", kwargs.get("clip_value", 0)))
        scaled = {id(x) for x in own if x.grad is not None} - self._unscaled
        if self.scaler and scaled:
            self._early = original.__name__, limit, scaled, self._auditor.site()
        order = float(args[1] if args[1:] else kwargs.get("norm_type", 2)) if kind == "norm" else 2
        # Any other is judged call by call.
        if order != 2 or any(internals.is_sharded(x) for x in own):
            self._auditor.rescaling(original.__name__, [], {})
            return original(own, *args, **kwargs)
        return self._judged(
            original.__name__, own, {kind: limit}, lambda: original(own, *args, **kwargs)
        )

    def _judged(
        self, operator: str, parameters: list[Any], how: Any, action: Callable[[], Any]
    ) -> Any:
        dtype = coarsest(dtype_of(x.grad) for x in parameters if x.grad is not None)
        gradients = flat([x.grad for x in parameters]) if self._auditor.active else []
        self._calls.notice(gradients, "a parameter's gradient", no_data=True)
        with unseen():
            check = self._auditor.rescaling(operator, parameters, how | {"dtype": dtype})
        self._calls.hide()
        try:
            result = action()
        finally:
            self._calls.show()
        with unseen():
            check()
            self._calls.writes.record(gradients)
        return result

    def _check_order(self, parameters: list[Any]) -> None:
        """A limit that the script multiplied by the scale is right."""
        if not self._early or not self._early[2] & set(map(id, parameters)):
            return
        (operator, limit, _, site), self._early = self._early, None
        scale = float(internals.scale_of(self.scaler))
        if scale != 1 and limit < scale * (0.01 if self._asked else 1):
            cause = (
                f"clipping comes before unscaling: the gradients are still {scale:g} times too "
                f"large, so the limit of {limit:g} acts as {limit / scale:.3g}. "
                "Call scaler.unscale_(optimizer) first"
            )
            self._auditor.report("update", operator, cause, site)


def _parameters(optimizer: Any) -> list[Any]:
    return [x for group in optimizer.param_groups for x in group["params"]]
