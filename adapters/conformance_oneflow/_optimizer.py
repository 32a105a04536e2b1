"""OneFlow's optimizers, and the setup's learning rates in a form that a graph takes too."""

import math
import re
from typing import Any

from conformance import Setup, Unavailable
from conformance_oneflow import _internals
from conformance_oneflow._libraries import flow

_FOR_EVER = 2**31 - 1


def lacking(what: str) -> Unavailable:
    return Unavailable(f"OneFlow {flow.__version__} {what}.")


def make_optimizer(setup: Setup, model: Any) -> Any:
    named = dict(model.named_parameters())
    exempt = [named[name] for name in setup.no_decay]
    if setup.mode == "dynamic":
        decayed = {"params": [x for name, x in named.items() if name not in setup.no_decay]}
        return _make(setup, [decayed, *[{"params": exempt, "weight_decay": 0.0}] * bool(exempt)])
    # A graph would clip each group by its own norm, so it gets one, with exceptions.
    group: dict[str, Any] = {"params": list(named.values())}
    if setup.clip_norm:
        group |= {"clip_grad_max_norm": setup.clip_norm, "clip_grad_norm_type": 2.0}
    optimizer = _make(setup, [group])
    describe = _internals.describer_of(optimizer)

    def with_exceptions(training: Any, variables: Any) -> Any:
        [own] = describe(training, variables)
        for variable in map(variables.__getitem__, exempt):
            variable.l2 = 0.0
            if setup.optimizer == "adamw":
                own.weight_decay_conf.excludes.pattern.append(f"^{re.escape(variable.name)}$")
        return [own]

    _internals.set_describer(optimizer, with_exceptions)
    return optimizer


def _make(setup: Setup, groups: list[dict[str, Any]]) -> Any:
    shared = {"lr": _base_rate(setup), "weight_decay": setup.weight_decay}
    # A graph ignores the optimizer's flag, and has switches of its own.
    if setup.mode == "dynamic" and setup.implementation == "multi_tensor":
        raise lacking('has no eager multi-tensor optimizers other than the "fused" ones')
    if setup.mode == "dynamic" and setup.implementation == "fused":
        if setup.device == "cpu":
            raise lacking("ignores an eager optimizer's fused=True on a CPU")
        shared["fused"] = True
    if setup.optimizer == "sgd":
        shared |= {"dampening": setup.dampening, "nesterov": setup.nesterov}
        return flow.optim.SGD(groups, momentum=setup.momentum, **shared)
    adam = flow.optim.AdamW if setup.optimizer == "adamw" else flow.optim.Adam
    return adam(groups, betas=(setup.beta1, setup.beta2), eps=setup.eps, **shared)


def make_scheduler(setup: Setup, optimizer: Any) -> Any:
    """A graph cannot be told a rate, so the table becomes one constant scheduler for each rate."""
    if not setup.schedule:
        return None
    schedulers, base = flow.optim.lr_scheduler, _base_rate(setup)
    rates = setup.schedule
    changes = [step for step in range(1, len(rates)) if rates[step] != rates[step - 1]]
    spans = [schedulers.ConstantLR(optimizer, rates[x] / base, _FOR_EVER) for x in (0, *changes)]
    return schedulers.SequentialLR(optimizer, spans, changes)


def _base_rate(setup: Setup) -> float:
    """Schedulers scale it by at most 1. A power of two keeps their products exact."""
    if not setup.schedule:
        return setup.learning_rate
    return math.ldexp(1, math.frexp(max(setup.schedule))[1])
