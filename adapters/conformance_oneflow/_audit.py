"""The audit of a OneFlow script: function calls and optimizers. An `nn.Graph` is only counted."""

import gc
import math
import weakref
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
import oneflow as flow

from conformance import Auditor, Weight
from conformance_oneflow import _internals
from conformance_oneflow._audit_call import read
from conformance_oneflow._audit_controls import Controls
from conformance_oneflow._audit_kit import Kit, dtype_of

_Optimizer = flow.optim.Optimizer
_AVERAGES = ("exp_avg", "exp_avg_sq")
_STATE = {
    flow.optim.SGD: ("momentum_buf",),
    flow.optim.Adam: _AVERAGES,
    flow.optim.AdamW: _AVERAGES,
}


def follow(auditor: Auditor) -> "Watcher":
    return Watcher(auditor)


def kit() -> Kit:
    return Kit()


class Watcher:
    version, module_type = flow.__version__, flow.nn.Module
    level = "OneFlow is followed by outermost function call, not by kernel"

    def __init__(self, auditor: Auditor) -> None:
        self._auditor = auditor
        self._follower = follower = auditor.follow_functions(Kit())
        self.controls, self.modules = Controls(follower), follower.modules()
        existing = (x for x in gc.get_objects() if issubclass(type(x), _Optimizer))
        self._optimizers, self._updating = weakref.WeakSet(existing), False
        always = follower.always
        always.add(flow.autograd, "backward", follower.backward)
        always.add(flow.autograd, "grad", follower.grad)
        always.add(flow.Tensor, "register_hook", follower.hook)
        always.add(flow.nn.Graph, "__call__", self._graph)
        always.add(_Optimizer, "__init__", self._created)
        for optimizer in self._optimizers:  # Each holds its own decorated method.
            always.add(optimizer, "step", partial(self._step, optimizer))
        follower.follow_clipping(flow.nn.utils)
        follower.follow_schedules(_internals.schedule())
        follower.follow_loaders(_internals.fetcher())
        follower.follow_subclasses(_Optimizer, self._follow_optimizer)
        self._apply = vars(flow.autograd.Function)["apply"]
        follower.calls.add_to_class(flow.autograd.Function, "apply", self._function)

    def watch(self, on: bool) -> None:
        self._follower.watch(on)

    def close(self) -> None:
        self._follower.close()

    def submodules(self, module: Any) -> Mapping[str, Any]:
        return {k: x for k, x in _internals.children_of(module).items() if x is not None}

    def tensors(self, module: Any) -> Mapping[str, Any]:
        own = _internals.tensors_of(module)
        return {k: x for k, x in own.items() if isinstance(x, flow.Tensor)}

    def is_trained(self, tensor: Any) -> bool:
        return bool(tensor.requires_grad)

    def optimized(self) -> list[Any] | None:
        groups = [group for optimizer in self._optimizers for group in optimizer.param_groups]
        return [x for group in groups for x in group.parameters] if groups else None

    def read(self, tensor: Any) -> Any:
        with self._follower.inside():
            return read(tensor)

    def gradient(self, tensor: Any) -> Any:
        return None if tensor.grad is None else self.read(tensor.grad)

    def are_finite(self, tensors: Sequence[Any]) -> bool:
        with flow.no_grad():
            return math.isfinite(flow.stack([x.sum().float() for x in tensors]).sum().item())

    def _function(self, kind: Any, *args: Any) -> Any:
        return self._follower.function(kind, self._apply.__func__, args, {})

    def _graph(self, run: Any, args: Any, kwargs: Any) -> Any:
        return self._follower.opaque(
            "nn.Graph", partial(run, *args, **kwargs), bool(_internals.optimizers_of(args[0]))
        )

    def _created(self, run: Any, args: Any, kwargs: Any) -> None:
        run(*args, **kwargs)
        self._optimizers.add(args[0])

    def _follow_optimizer(self, kind: type) -> None:
        self._follower.always.add(kind, "step", lambda run, *own: self._step(own[0][0], run, *own))

    def _step(self, optimizer: Any, run: Any, args: Any, kwargs: Any) -> Any:
        follower, real = self._follower, partial(run, *args, **kwargs)
        if self._updating or not follower.is_outermost:
            return real()
        self._updating = True
        try:
            if follower.calls.on:
                # A closure changes the gradients once they have been read.
                closure = any(map(callable, (*args, *kwargs.values())))
                weights, certain = _weights(optimizer, closure), type(optimizer) in _STATE
                before = partial(
                    self._auditor.update, type(optimizer).__name__, weights, None, certain
                )
                opaque = certain and not closure and all(x.rule for x in weights)
                result = follower.around(before, real, opaque)
            else:
                result = real()
        finally:
            self._updating = False
        with follower.inside():
            parameters = [x for group in optimizer.param_groups for x in group.parameters]
            self._auditor.end_step(optimizer, parameters)
        return result


def _weights(optimizer: Any, closure: bool) -> list[Weight]:
    kind = next((x for x in _STATE if isinstance(optimizer, x) and not closure), None)
    return [
        Weight(
            tensor=x,
            dtype=dtype_of(x),
            rule=_rule(optimizer, kind, group.options) if kind and not x.is_global else None,
            read=partial(_read, optimizer, x, _STATE.get(kind, ())),
        )
        for group in optimizer.param_groups
        for x in group.parameters
        if x.grad is not None
    ]


def _read(optimizer: Any, parameter: Any, names: tuple[str, ...]) -> list[Any]:
    weight, state = read(parameter), _internals.state_of(optimizer).get(parameter, {})
    found = (parameter.grad, *map(state.get, names))
    return [weight, *(np.zeros_like(weight) if x is None else read(x) for x in found)]


def _rule(optimizer: Any, kind: Any, options: dict[str, Any]) -> dict[str, Any] | None:
    if (
        options.get("maximize")
        or options.get("amsgrad")
        or not options.get("do_bias_correction", 1)
    ):
        return None
    rule = {"count": _internals.state_of(optimizer)["step"], "learning_rate": float(options["lr"])}
    rule["weight_decay"] = float(options["weight_decay"])
    if kind is flow.optim.SGD:
        rule |= {k: options[k] for k in ("momentum", "dampening", "nesterov")}
        return rule | {"name": "sgd", "damped_first_step": True}
    rule |= dict(zip(("beta1", "beta2"), options["betas"], strict=True))
    return rule | {"name": "adam", "eps": options["eps"], "decoupled": kind is flow.optim.AdamW}
