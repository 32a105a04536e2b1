"""Optimizers' steps, and what is done to gradients before them."""

import copy
import re
from collections import Counter
from collections.abc import Callable
from functools import partial
from typing import Any
from unittest.mock import patch
from weakref import WeakKeyDictionary

import numpy as np
import torch

from conformance import Observed, Weight
from conformance_torch._audit import internals
from conformance_torch._audit.alone import Table, array, flat
from conformance_torch._audit.calls import Calls
from conformance_torch._audit.resident import held, zeros_like
from conformance_torch._audit.tensors import (
    coarsest,
    dtype_of,
    exact,
    is_distributed,
    is_plain,
    layout_of,
    unseen,
)
from conformance_torch._audit.writes import Scope

_KNOWN = (torch.optim.SGD, torch.optim.Adam, torch.optim.AdamW)
_SETTINGS = re.compile(
    "params|param_names|(initial_|max_|min_|swa_)?lr|betas|eps|weight_decay|(base_|max_)?momentum"
    "|dampening|nesterov|maximize|foreach|fused|capturable|differentiable|amsgrad|name"
    "|decoupled_weight_decay"
)
_CLAIM = re.compile(r"(?<![A-Z])(AdamW?|SGD)(?=$|[A-Z][a-z]|[_\d])")
"""As a word of a class's name: FusedAdamW, but not RAdam, AdamP or Adamax."""
_LARGEST_TWIN = 2**25
_BY_A_KERNEL = "updates with a custom kernel, and neither inherits from SGD or Adam nor is named so"


def _function(step: Any) -> Any:
    return step.__wrapped__ if getattr(step, "hooked", False) else step


def _is_known(optimizer: Any) -> bool:
    """Its step is torch's own."""
    owner = next(x for x in type(optimizer).__mro__ if "step" in vars(x) and _defines_step(x))
    return owner in _KNOWN


def _defines_step(kind: type) -> bool:
    """torch puts a wrapper of an inherited step into each subclass."""
    step, inherited = vars(kind)["step"], getattr(super(kind, kind), "step", None)
    while hasattr(step, "__wrapped__") and step is not inherited:
        step = step.__wrapped__
    return step is not inherited and step not in _unwrapped(inherited)


def _unwrapped(function: Any) -> list[Any]:
    return (
        [function, *_unwrapped(function.__wrapped__)]
        if hasattr(function, "__wrapped__")
        else [function]
    )


def _rule(optimizer: Any, group: Table, known: bool) -> Table | None:
    """An optimizer of another's making is held to the rule that it inherits, or is named after."""
    claims = (_CLAIM.search(x.__name__) for x in type(optimizer).__mro__)
    names = " ".join(x[0] for x in claims if x).lower()
    foreign = not type(optimizer).__module__.startswith("torch.")
    usual = isinstance(optimizer, _KNOWN) or all(map(_SETTINGS.fullmatch, group))
    if not (known or (foreign and usual and "lr" in group)) or group.get("amsgrad"):
        return None
    rule = {
        "learning_rate": float(group["lr"]),
        "weight_decay": float(group.get("weight_decay", 0)),
    }
    if "adam" in names and "betas" in group and "eps" in group:
        rule |= {f"beta{i}": float(x) for i, x in enumerate(group["betas"][:2], 1)}
        decoupled = bool(group.get("decoupled_weight_decay", "adamw" in names))
        return rule | {"name": "adam", "eps": float(group["eps"]), "decoupled": decoupled}
    if "sgd" not in names:
        return None
    rule |= {name: float(group.get(name, 0)) for name in ("momentum", "dampening")}
    return rule | {"name": "sgd", "nesterov": bool(group.get("nesterov"))}


def _is_at_hand(parameter: Any) -> bool:
    """This rank's part of the gradient needs no collective to fit its part of the weight."""
    return getattr(parameter.grad, "placements", None) == getattr(parameter, "placements", None)


def _read(optimizer: Any, parameter: Any, parts: int) -> list[Any]:
    state = optimizer.state.get(parameter, {})
    named = [
        state[x] for x in ("exp_avg", "exp_avg_sq", "momentum_buffer") if state.get(x) is not None
    ]
    kept = named or [x for x in state.values() if torch.is_tensor(x) and x.shape == parameter.shape]
    with unseen():
        weight = held(parameter)
        rest = [None if x is None else held(x) for x in (parameter.grad, *kept[:parts])]
        zeros = zeros_like(weight)
    return [weight, *(zeros if x is None else x for x in rest), *[zeros] * (parts - len(kept))]


def _state_of(optimizer: Any, parameters: list[Any]) -> list[Any]:
    return flat([list(optimizer.state.get(x, {}).values()) for x in parameters])


class Steps:
    """torch's hooks around every optimizer's step."""

    def __init__(self, calls: Calls) -> None:
        self._calls, self._auditor = calls, calls.auditor
        self._running: list[tuple[Any, list[Callable[[], None]]]] = []
        self._counts: WeakKeyDictionary[Any, int] = WeakKeyDictionary()

    def before(self, optimizer: Any, args: tuple[Any, ...], kwargs: Table) -> Any:
        nested, after = any(x is optimizer for x, _ in self._running), list[Callable[[], None]]()
        self._running.append((optimizer, after))
        closure = kwargs.get("closure") or next(iter(args[1:]), None)
        if nested or not callable(closure):
            after += [] if nested else self._begin(optimizer)
            return None
        calls = Counter[str]()

        def evaluated() -> Any:
            """The update starts once the closure has made the gradients."""
            loss = closure()
            if not calls and not isinstance(optimizer, torch.optim.LBFGS):
                begin = internals.dynamo.disable(self._guarded_begin)
                after.extend(begin(optimizer, calls) or ())
            calls["closure"] += 1
            return loss

        return (
            (args[:1] + args[2:], kwargs | {"closure": evaluated})
            if "closure" in kwargs
            else ((args[0], evaluated, *args[2:]), kwargs)
        )

    def after(self, optimizer: Any, *_: Any) -> None:
        *outer, (_, actions) = self._running
        for action in actions:
            action()
        # A twin's inner optimizer may have raised, and so never have come here.
        self._running = outer
        if not self._running:
            self._counts[optimizer] = self._counts.get(optimizer, 0) + 1
            parameters = [x for group in optimizer.param_groups for x in group["params"]]
            self._auditor.end_step(optimizer, parameters)

    def _guarded_begin(self, optimizer: Any, once: Any) -> Any:
        return self._auditor.guarded(self._begin)(optimizer, once)

    def _begin(self, optimizer: Any, once: Any = None) -> list[Callable[[], None]]:
        overflowed = getattr(optimizer, "found_inf", None)
        if not self._auditor.audited_now or (overflowed is not None and float(overflowed)):
            return []
        calls, name, scope = self._calls, type(optimizer).__name__, Scope(is_forward=False)
        with unseen():
            weights, known = list(self._weights(optimizer)), _is_known(optimizer)
            tensors, has_rule = [x.tensor for x in weights], all(x.rule for x in weights)
            if is_judged := self._auditor.active:
                calls.notice(tensors, "a parameter")
                calls.notice([x.grad for x in tensors], "a parameter's gradient", no_data=True)
                calls.notice(_state_of(optimizer, tensors), f"the state of {name}")
            known = known and has_rule
            check = self._auditor.update(name, weights, certain=known)
            twin = _Twin(calls, optimizer, weights) if is_judged and not known else None
        calls.hide(known)
        calls.here.scopes.append(scope)

        def finish() -> None:
            calls.show(known)
            with unseen():
                if is_judged:
                    own = [*tensors, *flat([x.grad for x in tensors])]
                    calls.notice([*own, *_state_of(optimizer, tensors)], "")
                calls.here.scopes.remove(scope)
                check()
                if scope.is_opaque and not has_rule:
                    self._auditor.unjudged("update", name, _BY_A_KERNEL)
                if twin:
                    has_kernel = scope.is_opaque or scope.has_kernel
                    twin.finish(skip=has_kernel or bool(once and once["closure"] > 1))

        return [finish]

    def _weights(self, optimizer: Any) -> Any:
        scale, known = getattr(optimizer, "grad_scale", None), _is_known(optimizer)
        for group in optimizer.param_groups:
            rule = _rule(optimizer, group, known)
            factor = (-1 if group.get("maximize") else 1) / (1.0 if scale is None else float(scale))
            for parameter in (x for x in group["params"] if x.grad is not None):
                state, adam = optimizer.state.get(parameter, {}), rule and rule["name"] == "adam"
                count = state.get("step", self._counts.get(optimizer, 0) * bool(state))
                count = int(count) if adam else int(any(map(torch.is_tensor, state.values())))
                yield Weight(
                    tensor=parameter,
                    dtype=coarsest([dtype_of(parameter)]),
                    rule=rule | {"count": count} if rule and _is_at_hand(parameter) else None,
                    read=partial(_read, optimizer, parameter, 2 if adam else 1 if rule else 0),
                    factor=factor,
                )


class _Twin:
    """The same optimizer on float64 copies. Its calls are judged one by one as well."""

    def __init__(self, calls: Calls, optimizer: Any, weights: list[Weight]) -> None:
        self._calls, self._optimizer, self._dtypes, self._draws = (
            calls,
            optimizer,
            set[str](),
            False,
        )
        self._weights = [x.tensor for x in weights]
        states = [x for own in self._weights for x in optimizer.state.get(own, {}).values()]
        tensors = [*self._weights, *(x.grad for x in self._weights)]
        tensors += [x for x in states if torch.is_tensor(x) and x.is_floating_point() and x.ndim]
        self._state: Table | None = None
        plain = all(map(is_plain, tensors)) and not is_distributed()
        if plain and 0 < sum(x.numel() for x in self._weights) <= _LARGEST_TWIN:
            own = {k: x for k, x in vars(optimizer).items() if not callable(x) and "hooks" not in k}
            self._tensors, self._inputs = tensors, [array(x, copy=True) for x in tensors]
            others = [x for group in optimizer.param_groups for x in group["params"]]
            try:
                self._state = copy.deepcopy(own, {id(x): x for x in (*tensors, *others)})
            except (TypeError, RuntimeError):
                self._state = None
        calls.here.seen.append(self._see)

    def _see(self, call: Any) -> None:
        self._dtypes.update(call.dtypes)
        self._draws |= torch.Tag.nondeterministic_seeded in call.function.tags

    def finish(self, skip: bool) -> None:
        self._calls.here.seen.remove(self._see)
        if self._state is None or self._draws or skip:
            return
        pairs = zip(self._weights, self._inputs, strict=False)
        changes = [np.asarray(array(x).astype(np.float64) - old) for x, old in pairs]
        self._kept = [
            (i, key)
            for i, weight in enumerate(self._weights)
            for key, x in self._optimizer.state.get(weight, {}).items()
            if torch.is_tensor(x) and x.is_floating_point() and x.ndim and is_plain(x)
        ]
        state = [array(self._optimizer.state[self._weights[i]][key]) for i, key in self._kept]
        owners = [*self._weights, *(self._weights[i] for i, _ in self._kept)]
        try:
            with self._calls.aside():
                self._run(self._inputs)
        except Exception:
            return
        observed = Observed(
            operator=type(self._optimizer).__name__,
            inputs=self._inputs,
            names=["weight"] * len(self._inputs),
            dtype=coarsest({*self._dtypes, *map(dtype_of, self._weights)}),
            run=self._run,
            is_sum=True,
            leaves={-1 - i: x for i, x in enumerate(owners)},
        )
        self._calls.auditor.forward(observed, [*changes, *state])

    def _run(self, inputs: Any, *_: Any, noise: float = 0.0, seed: int = 0) -> list[Any]:
        """Each weight's change, and then the new state."""
        count, random = len(self._weights), np.random.default_rng(seed)
        copies = [exact(x, layout_of(own)) for x, own in zip(inputs, self._tensors, strict=True)]
        for weight, gradient in zip(copies[:count], copies[count:], strict=False):
            weight.requires_grad_().grad = gradient
        twin = object.__new__(type(self._optimizer))
        memo = {id(x): own for x, own in zip(self._tensors, copies, strict=True)}
        vars(twin).update(copy.deepcopy(self._state, memo))
        twin._optimizer_step_pre_hooks = twin._optimizer_step_post_hooks = {}
        # A setting may default to the dtype's epsilon, as Adafactor's does.
        limits = patch.object(torch, "finfo", return_value=torch.finfo(self._weights[0].dtype))
        with unseen(), limits, self._calls.auditor.unchanged(type(twin)):
            _function(type(twin).step)(twin)
        changes = []
        for own, new, old in zip(self._weights, map(array, copies), inputs, strict=False):
            rounding = bool(noise) * torch.finfo(own.dtype).eps * random.uniform(-1, 1, new.shape)
            changes.append(np.asarray(new * (1 + rounding) - old))
        return [*changes, *(array(twin.state[copies[i]][key]) for i, key in self._kept)]
