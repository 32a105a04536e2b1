"""PyTorch's optimizers and clipping, stepping through the setup's learning rates."""

from collections.abc import Mapping
from typing import Any

import torch

from conformance import Part, Setup
from conformance_torch._taps import Tensors

_STATE = {"velocity": "momentum_buffer", "mean": "exp_avg", "square": "exp_avg_sq"}
_IMPLEMENTATIONS = {
    "default": {},
    "plain": {"foreach": False, "fused": False},
    "multi_tensor": {"foreach": True},
    "fused": {"fused": True},
}


class Optimizer:
    def __init__(self, setup: Setup, parameters: Tensors, scaler: Any) -> None:
        self._setup, self._parameters, self._scaler = setup, parameters, scaler
        self._own = _make(setup, parameters)
        self._count = 0

    def clear_gradients(self) -> None:
        self._own.zero_grad()

    def rehearse(self) -> None:
        """All that a step does to the gradients and the loss scale."""
        self._scaler.unscale_(self._own)
        self._scaler.update()

    def step(self) -> None:
        setup, parameters = self._setup, list(self._parameters.values())
        self._scaler.unscale_(self._own)
        gradients = [parameter.grad for parameter in parameters]
        # Clipping works in place, and so does the multi-tensor form of Nesterov's momentum.
        if setup.clip_norm or setup.clip_value or setup.nesterov:
            for parameter, gradient in zip(parameters, gradients, strict=True):
                parameter.grad = None if gradient is None else gradient.clone()
        if setup.clip_norm:
            torch.nn.utils.clip_grad_norm_(parameters, setup.clip_norm)
        if setup.clip_value:
            torch.nn.utils.clip_grad_value_(parameters, setup.clip_value)
        for group in self._own.param_groups if setup.schedule else ():
            group["lr"] = setup.rate(self._count)
        scale = self._scaler.get_scale()
        self._scaler.step(self._own)
        self._scaler.update()
        self._count += self._scaler.get_scale() >= scale
        for parameter, gradient in zip(parameters, gradients, strict=True):
            parameter.grad = gradient

    def state(self, name: str, part: Part) -> torch.Tensor | None:
        return self._own.state.get(self._parameters[name], {}).get(_STATE[part])

    def load(self, part: Part, arrays: Mapping[str, Any]) -> None:
        for name, array in arrays.items():
            parameter = self._parameters[name]
            state = torch.empty_like(parameter).copy_(torch.from_numpy(array))
            self._own.state[parameter][_STATE[part]] = state

    def set_count(self, count: int) -> None:
        self._count = count
        if self._setup.optimizer != "sgd":
            fused = self._setup.implementation == "fused"
            for parameter, state in self._own.state.items():
                device = parameter.device if fused else "cpu"
                state["step"] = torch.tensor(count, dtype=torch.float32, device=device)


def _make(setup: Setup, named: Tensors) -> Any:
    parameters: list[dict[str, Any]] = [
        {"params": [x for k, x in named.items() if k not in setup.no_decay]}
    ]
    if setup.no_decay:
        parameters.append({"params": [named[k] for k in setup.no_decay], "weight_decay": 0.0})
    shared = {"lr": setup.learning_rate, "weight_decay": setup.weight_decay}
    shared |= _IMPLEMENTATIONS[setup.implementation]
    if setup.optimizer == "sgd":
        return torch.optim.SGD(
            parameters,
            momentum=setup.momentum,
            dampening=setup.dampening,
            nesterov=setup.nesterov,
            **shared,
        )
    adam = torch.optim.AdamW if setup.optimizer == "adamw" else torch.optim.Adam
    return adam(parameters, betas=(setup.beta1, setup.beta2), eps=setup.eps, **shared)
