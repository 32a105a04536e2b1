"""Paddle's optimizers, clipping and schedulers, over several steps.

As in training, only a `Program` holds the update. Under `to_static` it is eager, and the gradients
come out of a converted function.
"""

import copy
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import numpy as np
import paddle
from paddle.optimizer import lr

from conformance import Unavailable
from conformance_paddle._ops_calls import (
    Table,
    converted,
    decode,
    encode,
    new_program,
    optional_kernels,
    select,
)

_STATE = {"held_velocity": "velocity", "held_mean": "moment1", "held_square": "moment2"}


def _multi_tensor(o: Any) -> Table:
    return {"use_multi_tensor": o.implementation == "multi_tensor"}


def _sgd(o: Any, **common: Any) -> Any:
    common["weight_decay"] = paddle.regularizer.L2Decay(o.weight_decay) if o.weight_decay else None
    if not o.momentum and o.implementation == "plain":
        return paddle.optimizer.SGD(**common)
    options = {"momentum": o.momentum, "use_nesterov": o.nesterov, **_multi_tensor(o)}
    return paddle.optimizer.Momentum(**options, **common)


def _adam(o: Any) -> Table:
    first, second = o.betas
    return {"beta1": first, "beta2": second, "epsilon": o.eps, "weight_decay": o.weight_decay}


OPERATORS: dict[str, Callable[..., Any]] = {
    "sgd": _sgd,
    "adam": lambda o, **common: paddle.optimizer.Adam(**_adam(o), **_multi_tensor(o), **common),
    "adamw": lambda o, **common: paddle.optimizer.AdamW(**_adam(o), **common),
    "schedule": lambda o, **common: paddle.optimizer.SGD(**common),
}
_CLIPS = {"norm": paddle.nn.ClipGradByGlobalNorm, "value": paddle.nn.ClipGradByValue}


def _scheduler(o: Any, last: int = -1) -> Any:
    rate, own = o.learning_rate, -1 if o.warm_up_steps else last
    curve = rate
    if o.curve == "step":
        curve = lr.StepDecay(rate, o.period, o.factor, own)
    elif o.curve == "cosine":
        curve = lr.CosineAnnealingDecay(rate, o.period, o.minimum, own)
    if not o.warm_up_steps:
        return curve
    return lr.LinearWarmup(curve, o.warm_up_steps, o.warm_up_start * rate, rate, last)


def _loss(tensors: Table) -> Table:
    """Its gradient with respect to each parameter is the given one."""
    terms = [(x * tensors[f"d{name}"]).sum() for name, x in tensors.items() if name[0] != "d"]
    return {"loss": sum(terms[1:], terms[0])}


class _Dygraph:
    _scheduler: Any

    def __init__(self, call: Table, weights: Table) -> None:
        self._call, self._weights = call, weights
        self._options = SimpleNamespace(**{"clip": "none"} | call["options"])
        self._start()

    def step(self, gradients: Table) -> Table:
        self._update({f"d{name}": x for name, x in gradients.items()})
        if self._scheduler:
            self._scheduler.step()
        return {name: self._stored(x) for name, x in self._parameters.items()}

    def resume(self, done: int) -> None:
        """New objects take over, as they would in another process."""
        saved = copy.deepcopy(self._optimizer.state_dict())
        from_step = self._options.resumed == "from_step"
        self._optimize(done - 1 if from_step else -1)
        if not from_step:
            self._optimizer.set_state_dict(saved)

    def held(self, name: str, value: Any = None) -> Any:
        weight = self._parameters["weight"]
        found = self._optimizer._get_accumulator(_STATE[name], weight) if name in _STATE else weight
        return self._stored(found, value)

    def _stored(self, tensor: Any, value: Any = None) -> Any:
        """Read it, after writing `value` if there is one."""
        if value is not None:
            tensor.set_value(value)
        return tensor.numpy()

    def _start(self) -> None:
        with paddle.utils.unique_name.guard():
            self._parameters = self._create_parameters()
        for name, value in self._weights.items():
            self._parameters[name].set_value(value)
        self._forward = converted(self._call, _loss)
        self._optimize(-1)

    def _create_parameters(self) -> Table:
        empty = paddle.nn.initializer.Constant(0)
        return {
            name: paddle.create_parameter(x.shape, x.dtype.name, name, default_initializer=empty)
            for name, x in self._weights.items()
        }

    def _optimize(self, last: int) -> None:
        o = self._options
        self._scheduler = _scheduler(o, last) if hasattr(o, "curve") else None
        self._optimizer = OPERATORS[self._call["operator"]](
            o,
            learning_rate=self._scheduler or o.learning_rate,
            parameters=list(self._parameters.values()),
            grad_clip=_CLIPS[o.clip](o.limit) if o.clip != "none" else None,
        )

    def _update(self, gradients: Table) -> None:
        self._optimizer.clear_grad(set_to_zero=False)
        given = {name: paddle.to_tensor(x) for name, x in gradients.items()}
        self._forward(self._parameters | given)["loss"].backward()
        with paddle.utils.unique_name.guard():
            self._optimizer.step()


class _Program(_Dygraph):
    def resume(self, done: int) -> None:
        """A new program takes over the scope, as it would a loaded one."""
        saved = self._scheduler and copy.deepcopy(self._scheduler.state_dict())
        from_step = self._options.resumed == "from_step"
        self._build(done - 1 if from_step else -1)
        if saved and not from_step:
            self._scheduler.set_state_dict(saved)

    def _start(self) -> None:
        self._scope, startup = paddle.static.Scope(), self._build(-1)
        self._executor.run(startup, scope=self._scope)
        for name, value in self._weights.items():
            self._stored(self._parameters[name], value)

    def _build(self, last: int) -> Any:
        self._executor = paddle.static.Executor(select(self._call))
        with new_program() as (self._main, startup):
            self._parameters = self._create_parameters()
            given = {
                f"d{name}": paddle.static.data(f"d{name}", x.shape, x.dtype.name)
                for name, x in self._weights.items()
            }
            self._optimize(last)
            self._optimizer.minimize(_loss(self._parameters | given)["loss"])
        return startup

    def _update(self, gradients: Table) -> None:
        with paddle.static.scope_guard(self._scope):
            self._executor.run(self._main, gradients)

    def _stored(self, tensor: Any, value: Any = None) -> Any:
        stored = self._scope.find_var(tensor.name).get_tensor()
        if value is not None:
            stored.set(value, self._executor.place)
        return np.array(stored)


def _check_offered(name: str, options: Table) -> None:
    implementation = options.get("implementation", "plain")
    if implementation == "fused" or (implementation != "plain" and name == "adamw"):
        raise Unavailable(implementation, "implementation")
    if implementation == "multi_tensor" and options["dtype"] == "float64":
        raise Unavailable("multi_tensor in float64", "implementation", "dtype")
    if options.get("dampening"):
        raise Unavailable("dampening", "dampening")
    if options.get("layout", "nchw") != "nchw":
        raise Unavailable("memory formats", "layout")


def prepare(call: Table) -> Callable[[Table], Table]:
    options = call["options"]
    _check_offered(call["operator"], options)
    select(call)
    resumed = options["resumed"] not in (False, "no")
    resume_at = options.get("resume_at", options["steps"] // 2) if resumed else None

    @optional_kernels(call)
    def run(arrays: Table) -> Table:
        given = {name: encode(call, x) for name, x in arrays.items()}
        weights: Table = {name: given[name] for name in ("weight", "bias") if name in given}
        training = (_Program if call["mode"] == "program" else _Dygraph)(call, weights)
        held = [name for name in given if name.startswith("held_")]
        history = []
        for step in range(options["steps"]):
            if step == resume_at:
                training.resume(step)
            for name in held if 0 < step == options["steps"] - 1 else ():
                training.held(name, given[name])
            history.append(training.step({x: given[f"{x}_gradients"][step] for x in weights}))
        found = {name: [step[name] for step in history] for name in weights}
        found |= {name: training.held(name) for name in held}
        return {name: decode(steps) for name, steps in found.items()}

    return run
