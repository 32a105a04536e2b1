"""OneFlow's optimizers, clipping and schedulers, over several steps, eager or inside a graph."""

from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import numpy as np

from conformance import Unavailable
from conformance_oneflow._libraries import flow
from conformance_oneflow._ops_calls import (
    Graph,
    State,
    Table,
    nn,
    optional_kernels,
    to_array,
    to_tensor,
)

optim: Any = flow.optim
# The eager optimizer's name for each, and the graph's.
_STATE = {
    "held_velocity": ("momentum_buf", "momentum"),
    "held_mean": ("exp_avg", "m"),
    "held_square": ("exp_avg_sq", "v"),
}


def _common(o: Any) -> Table:
    fused = o.implementation == "multi_tensor" and o.eager
    return {"lr": o.learning_rate, "weight_decay": o.weight_decay, "fused": fused}


OPERATORS: dict[str, Callable[[Any, list[Any]], Any]] = {
    "sgd": lambda o, p: optim.SGD(
        p, momentum=o.momentum, dampening=o.dampening, nesterov=o.nesterov, **_common(o)
    ),
    "adam": lambda o, p: optim.Adam(p, betas=tuple(o.betas), eps=o.eps, **_common(o)),
    "adamw": lambda o, p: optim.AdamW(p, betas=tuple(o.betas), eps=o.eps, **_common(o)),
    "schedule": lambda o, p: optim.SGD(p, o.learning_rate),
}


def _scheduler(o: Any, optimizer: Any, last: int) -> Any:
    lr = optim.lr_scheduler

    def warm_up(last: int) -> Any:
        return lr.LinearLR(optimizer, o.warm_up_start, 1.0, o.warm_up_steps, last)

    def curve(last: int) -> Any:
        if o.curve == "step":
            return lr.StepLR(optimizer, o.period, o.factor, last)
        return lr.CosineAnnealingLR(optimizer, o.period, o.minimum, last)

    if o.curve == "constant" or not o.warm_up_steps:
        return (warm_up if o.warm_up_steps else curve)(last)
    return lr.SequentialLR(optimizer, [warm_up(-1), curve(-1)], [o.warm_up_steps], True, last)


def _backward(tensors: Table) -> Table:
    """Gives each parameter the gradient that came with it."""
    terms = [(x * tensors[f"d{name}"]).sum() for name, x in tensors.items() if name[0] != "d"]
    loss = sum(terms[1:], terms[0])
    loss.backward()
    return {"loss": loss}


class _Eager:
    _scheduler: Any

    def __init__(self, call: Table, weights: Table) -> None:
        self._operator, eager = call["operator"], call["mode"] == "dynamic"
        self._options = SimpleNamespace(**{"clip": "none"} | call["options"], eager=eager)
        self.state = State(weights, list(weights))
        self._build()

    def step(self, gradients: Table) -> None:
        self._optimizer.zero_grad(set_to_none=True)
        self.state(_backward, gradients)
        if self._options.clip != "none":
            clip = getattr(nn.utils, f"clip_grad_{self._options.clip}_")
            clip(list(self.state.parameters()), self._options.limit)
        self._optimizer.step()
        if self._scheduler:
            self._scheduler.step()

    def resume(self, done: int) -> None:
        """New objects take over, as they would in another process."""
        saved = [x and x.state_dict() for x in (self._optimizer, self._scheduler)]
        from_step = self._options.resumed == "from_step"
        self._build()
        self._optimizer.load_state_dict(saved[0])
        if from_step:
            self._scheduler = _scheduler(self._options, self._optimizer, done - 1)
        elif self._scheduler:
            self._scheduler.load_state_dict(saved[1])

    def held(self, name: str) -> Any:
        weight = self.state.tensors["weight"]
        return self._optimizer._state[weight][_STATE[name][0]] if name in _STATE else weight

    def _build(self) -> None:
        o = self._options
        group: Table = {"params": list(self.state.parameters())}
        if o.clip == "norm" and not o.eager:
            group |= {"clip_grad_max_norm": o.limit, "clip_grad_norm_type": 2.0}
        self._optimizer = OPERATORS[self._operator](o, [group])
        self._scheduler = _scheduler(o, self._optimizer, -1) if hasattr(o, "curve") else None


class _InGraph(_Eager):
    def step(self, gradients: Table) -> None:
        self._graph(gradients)["loss"].numpy()

    def resume(self, done: int) -> None:
        saved = self._graph.state_dict()
        self.state.zero_grad(set_to_none=True)
        self._build()
        self._graph.load_state_dict(saved)

    def held(self, name: str) -> Any:
        if name not in _STATE:
            return super().held(name)
        return self._graph.state_dict()[f"state.weight-{_STATE[name][1]}"]

    def _build(self) -> None:
        super()._build()
        implementation = getattr(self._options, "implementation", "plain")
        self._graph = Graph(self.state, _backward, implementation == "fused")
        self._graph.config.enable_multi_tensor_update(implementation == "multi_tensor")
        self._graph.add_optimizer(self._optimizer, lr_sch=self._scheduler)


def _check_offered(call: Table) -> None:
    options, eager = call["options"], call["mode"] == "dynamic"
    implementation = options.get("implementation")
    # On a CPU both of OneFlow's multi-tensor switches fall back to the plain update.
    if (implementation == "fused" and eager) or (
        implementation == "multi_tensor" and call["device"] == "cpu"
    ):
        raise Unavailable(implementation, "implementation")
    if options.get("layout", "nchw") != "nchw":
        raise Unavailable("memory formats", "layout")
    if not eager and options["dtype"] == "float64":
        raise Unavailable("float64 parameters", "dtype")
    if not eager and options.get("clip") == "value":
        raise Unavailable("clipping by value", "clip")
    if not eager and options["resumed"] == "from_step":
        raise Unavailable("resuming from a step number", "resumed")


def prepare(call: Table) -> Callable[[Table], Table]:
    _check_offered(call)
    options = call["options"]
    resumed = options["resumed"] not in (False, "no")
    resume_at = options.get("resume_at", options["steps"] // 2) if resumed else None

    @optional_kernels(call)
    def run(arrays: Table) -> Table:
        names = [name for name in ("weight", "bias") if name in arrays]
        weights: Table = {name: to_tensor(call, arrays[name]) for name in names}
        training = (_Eager if call["mode"] == "dynamic" else _InGraph)(call, weights)
        held = [name for name in arrays if name.startswith("held_")]
        history: dict[str, list[Any]] = {name: [] for name in names}
        for step in range(options["steps"]):
            if step == resume_at:
                training.resume(step)
            for name in held if 0 < step == options["steps"] - 1 else ():
                with flow.no_grad():
                    training.held(name).copy_(to_tensor(call, arrays[name]))
            training.step({f"d{x}": to_tensor(call, arrays[f"{x}_gradients"][step]) for x in names})
            for name in names:
                history[name].append(to_array(training.state.tensors[name]))
        found = {name: np.array(steps) for name, steps in history.items()}
        return found | {name: to_array(training.held(name)) for name in held}

    return run
