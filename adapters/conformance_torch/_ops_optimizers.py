"""PyTorch's optimizers, clipping and schedulers, over several steps."""

import copy
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch.optim import lr_scheduler

from conformance import Unavailable
from conformance_torch._ops_calls import Table, compiled, optional_kernels, to_array, to_tensor

_STATE = {"held_velocity": "momentum_buffer", "held_mean": "exp_avg", "held_square": "exp_avg_sq"}


def _common(o: Any) -> Table:
    flags = {
        "plain": {"foreach": False},
        "multi_tensor": {"foreach": True},
        "fused": {"fused": True},
    }
    return {"lr": o.learning_rate, "weight_decay": o.weight_decay, **flags[o.implementation]}


OPERATORS: dict[str, Callable[[Any, list[Any]], Any]] = {
    "sgd": lambda o, p: torch.optim.SGD(
        p, momentum=o.momentum, dampening=o.dampening, nesterov=o.nesterov, **_common(o)
    ),
    "adam": lambda o, p: torch.optim.Adam(p, betas=tuple(o.betas), eps=o.eps, **_common(o)),
    "adamw": lambda o, p: torch.optim.AdamW(p, betas=tuple(o.betas), eps=o.eps, **_common(o)),
    "schedule": lambda o, p: torch.optim.SGD(p, o.learning_rate),
}


def _scheduler(o: Any, optimizer: Any, last: int = -1) -> Any:
    def warm_up(last: int) -> Any:
        return lr_scheduler.LinearLR(optimizer, o.warm_up_start, 1, o.warm_up_steps, last)

    def curve(last: int) -> Any:
        if o.curve == "step":
            return lr_scheduler.StepLR(optimizer, o.period, o.factor, last)
        return lr_scheduler.CosineAnnealingLR(optimizer, o.period, o.minimum, last)

    if o.curve == "constant" or not o.warm_up_steps:
        return (warm_up if o.warm_up_steps else curve)(last)
    return lr_scheduler.SequentialLR(optimizer, [warm_up(-1), curve(-1)], [o.warm_up_steps], last)


class _Training:
    scheduler: Any

    def __init__(self, call: Table, parameters: list[Any]) -> None:
        self._call, self._parameters = call, parameters
        self._options = SimpleNamespace(**{"clip": "none"} | call["options"])
        self._build()

    def step(self) -> None:
        self._step()
        if self.scheduler:
            self.scheduler.step()

    def resume(self, done: int) -> None:
        """New objects take over, as they would in another process."""
        saved = copy.deepcopy([x and x.state_dict() for x in (self.optimizer, self.scheduler)])
        self._build()
        self.optimizer.load_state_dict(saved[0])
        if self._options.resumed == "from_step":
            self.scheduler = _scheduler(self._options, self.optimizer, done - 1)
        elif self.scheduler:
            self.scheduler.load_state_dict(saved[1])

    def held(self, name: str) -> Any:
        weight = self._parameters[0]
        return self.optimizer.state[weight][_STATE[name]] if name in _STATE else weight

    def _build(self) -> None:
        o, parameters = self._options, self._parameters
        self.optimizer = optimizer = OPERATORS[self._call["operator"]](o, parameters)
        self.scheduler = _scheduler(o, optimizer) if hasattr(o, "curve") else None

        def step() -> None:
            if o.clip != "none":
                clip = getattr(torch.nn.utils, f"clip_grad_{o.clip}_")
                clip(parameters, o.limit, foreach=o.implementation != "plain")
            optimizer.step()

        # torch breaks the graph before an optimizer's step by design.
        self._step = compiled(self._call, step, whole=False)


def prepare(call: Table) -> Callable[[Table], Table]:
    options = call["options"]
    # Dynamo leaves these steps to the eager mode by design.
    if options.get("implementation") == "fused" and call["mode"] != "dynamic":
        raise Unavailable("compiled fused optimizers", "implementation")
    resumed = options["resumed"] not in (False, "no")
    resume_at = options.get("resume_at", options["steps"] // 2) if resumed else None

    def run(arrays: Table) -> Table:
        names = [name for name in ("weight", "bias") if name in arrays]
        parameters = {x: torch.nn.Parameter(to_tensor(call, x, arrays[x])) for x in names}
        training = _Training(call, list(parameters.values()))
        held = [name for name in arrays if name.startswith("held_")]
        history: dict[str, list[Any]] = {name: [] for name in names}
        for step in range(options["steps"]):
            if step == resume_at:
                training.resume(step)
            for name in held if 0 < step == options["steps"] - 1 else ():
                training.held(name).detach().copy_(to_tensor(call, name, arrays[name]))
            for name, parameter in parameters.items():
                parameter.grad = to_tensor(call, f"d{name}", arrays[f"{name}_gradients"][step])
            with optional_kernels(call):
                training.step()
            for name, parameter in parameters.items():
                history[name].append(to_array(parameter))
        found = {name: np.array(steps) for name, steps in history.items()}
        return found | {name: to_array(training.held(name)) for name in held}

    return run
