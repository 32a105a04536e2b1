"""Paddle's optimizers and clipping, stepping through the setup's learning rates."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import paddle

from conformance import Part, Refused, Setup, Unavailable
from conformance_paddle import _internals

_BETAS = ("beta1", "beta2")
_STATE = {
    "velocity": "velocity",
    "mean": "moment1",
    "square": "moment2",
    "beta1": "beta1_pow_acc",
    "beta2": "beta2_pow_acc",
}


class _Rates(paddle.optimizer.lr.LRScheduler):
    def __init__(self, setup: Setup) -> None:
        self._rate = setup.rate
        super().__init__(setup.learning_rate)

    def get_lr(self) -> float:
        return self._rate(self.last_epoch)


class Optimizer:
    def __init__(self, setup: Setup, model: Any) -> None:
        if lack := _lack(setup):
            raise Unavailable(f"Paddle {paddle.__version__} {lack}.")
        self._setup = setup
        self._multi_tensor = setup.implementation == "multi_tensor"
        self._rates = _Rates(setup) if setup.schedule else None
        self.parts = ("velocity",) if setup.optimizer == "sgd" else ("mean", "square", *_BETAS)
        named = dict(model.named_parameters())
        self.own = _make(
            setup,
            [named[name] for name in setup.no_decay],
            learning_rate=self._rates or setup.learning_rate,
            parameters=[p for p in model.parameters() if not p.stop_gradient],
            grad_clip=_clipping(setup),
            **({"use_multi_tensor": True} if self._multi_tensor else {}),
        )

    def count_step(self) -> None:
        """After each update, whether `own.step()` or a program made it."""
        if self._multi_tensor and not any(
            _internals.fused_parameters(self.own)["FP32_DenseTensor"]
        ):
            raise Refused("use_multi_tensor fell back silently: no parameters were grouped.")
        if self._rates:
            self._rates.step()

    def resume(
        self, count: int, state: Mapping[Part, Mapping[str, Any]]
    ) -> Iterator[tuple[str, str, Any]]:
        """Move the schedule on, and yield each name, part and array that the trainer must set."""
        if self._rates:
            self._rates.step(count)
        for part, arrays in state.items():
            yield from ((name, part, array) for name, array in arrays.items())
        for beta in _BETAS if "mean" in state else ():
            power = _running_power(np.array([getattr(self._setup, beta)], self._setup.dtype), count)
            yield from ((name, beta, power) for name in state["mean"])

    def state(self, parameter: Any, part: str) -> Any:
        # In dygraph, the optimizer would create it at its first step.
        if parameter.name not in _internals.accumulators(self.own)[_STATE[part]]:
            self.own.helper = paddle.base.layer_helper.LayerHelper(type(self.own).__name__)
            block = paddle.static.default_main_program().global_block()
            _internals.create_accumulators(self.own, block, [parameter])
        return _internals.accumulator(self.own, _STATE[part], parameter)


def _running_power(beta: Any, count: int) -> Any:
    """Adam keeps no count, but beta ** (count + 1), which it rounds at every step."""
    power = beta
    for _ in range(count):
        power, before = power * beta, power
        if power == before:
            break
    return power


def _lack(setup: Setup) -> str | None:
    if setup.dampening:
        return "has no dampening in Momentum"
    if setup.implementation == "fused":
        return "has no fused form of Momentum, Adam or AdamW"
    if setup.implementation == "multi_tensor":
        if setup.optimizer == "adamw":
            return "has no multi-tensor AdamW"
        if setup.mode == "program":
            return "ignores use_multi_tensor in a Program"
        if setup.dtype == "float64":
            return "has no multi-tensor optimizers in float64"
    return None


def _clipping(setup: Setup) -> Any:
    if setup.clip_norm:
        return paddle.nn.ClipGradByGlobalNorm(setup.clip_norm)
    return paddle.nn.ClipGradByValue(setup.clip_value) if setup.clip_value else None


def _make(setup: Setup, no_decay: list[Any], **shared: Any) -> Any:
    decay = paddle.regularizer.L2Decay(setup.weight_decay)
    if setup.optimizer == "adamw" and (exempt := {x.name for x in no_decay}):
        shared["apply_decay_param_fun"] = lambda name: name not in exempt
    for parameter in no_decay if setup.optimizer != "adamw" else ():
        parameter.regularizer = paddle.regularizer.L2Decay(0.0)
    if setup.optimizer == "sgd":
        return paddle.optimizer.Momentum(
            momentum=setup.momentum, use_nesterov=setup.nesterov, weight_decay=decay, **shared
        )
    shared |= {"beta1": setup.beta1, "beta2": setup.beta2, "epsilon": setup.eps}
    if setup.optimizer == "adamw":
        return paddle.optimizer.AdamW(weight_decay=setup.weight_decay, **shared)
    return paddle.optimizer.Adam(weight_decay=decay, **shared)
