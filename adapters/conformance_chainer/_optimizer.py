"""Chainer's optimizers and hooks, set so that they mean what torch's do."""

import math
from typing import Any

import chainer
from chainer import optimizer_hooks, optimizers

from conformance import Part, Setup, Unavailable

_STATE = {"velocity": ("v", -1), "mean": ("m", 1), "square": ("v", 1)}
"""Chainer's name for each part, and its sign."""


class Optimizer:
    def __init__(self, setup: Setup, model: Any) -> None:
        if setup.dampening or setup.nesterov:
            raise Unavailable("Chainer's SGD has no dampening, and another Nesterov's momentum.")
        if setup.implementation not in ("default", "plain"):
            raise Unavailable(f"Chainer has no {setup.implementation} optimizers.")
        self._setup = setup
        if setup.optimizer == "sgd":
            self._own = optimizers.CorrectedMomentumSGD(momentum=setup.momentum).setup(model)
        else:
            self._own = optimizers.Adam(beta1=setup.beta1, beta2=setup.beta2).setup(model)
        if setup.clip_norm:
            self._own.add_hook(optimizer_hooks.GradientClipping(setup.clip_norm))
        if limit := setup.clip_value:
            self._own.add_hook(optimizer_hooks.GradientHardClipping(-limit, limit))
        if setup.weight_decay and setup.optimizer != "adamw":
            self._own.add_hook(optimizer_hooks.WeightDecay(setup.weight_decay))
        for parameter in model.params():
            parameter.update_rule._init_states(parameter)

    def step(self) -> None:
        setup, own = self._setup, self._own
        rate = setup.rate(own.t)
        if setup.optimizer == "sgd":
            own.lr = rate
        else:
            # Chainer adds eps before the bias correction, and does not scale the decay by the rate.
            own.alpha, own.eps = rate, setup.eps * math.sqrt(1 - setup.beta2 ** (own.t + 1))
            own.weight_decay_rate = rate * setup.weight_decay * (setup.optimizer == "adamw")
        own.update()

    def read(self, parameter: chainer.Parameter, part: Part) -> Any:
        key, sign = _STATE[part]
        return sign * parameter.update_rule.state[key]

    def load(self, parameter: chainer.Parameter, part: Part, value: Any) -> None:
        key, sign = _STATE[part]
        parameter.update_rule.state[key][...] = sign * value

    def set_count(self, count: int) -> None:
        self._own.t = count
        for parameter in self._own.target.params():
            parameter.update_rule.t = count
