"""Several steps of an optimizer on two parameters, from given gradients, with clipping."""

from functools import partial
from typing import Any

import numpy as np

from conformance._spec.conventions import DAMPED_FIRST_STEP, EXACT_CLIP_NORM, FLOAT32_ADAM_SCALARS
from conformance._spec.operator_spec import (
    BOOLEAN,
    DTYPES,
    Case,
    Draw,
    OperatorSpec,
    Results,
    scalar,
)
from conformance._spec.optimizers.equations import SGD, Adam, clip_factor, clip_value
from conformance._spec.rounded import Rounded

FLOAT32_STEP_COUNT = "float32_step_count"
"""Adam's bias corrections are worked out from a float32 tensor. Training never meets this."""

_PARAMETERS = ("weight", "bias")


def _inputs(case: Case, draw: Draw) -> dict[str, Any]:
    shape = (1, case.channels, 1, case.width)
    return {
        "weight": draw.plain(*shape),
        "bias": draw.plain(2),
        "weight_gradients": draw.values(case.steps, *shape),
        "bias_gradients": draw.plain(case.steps, 2),
    }


def _clipped(case: Case, gradients: list[Rounded]) -> list[Rounded]:
    if case.clip == "norm":
        norm = sum((gradient**2).sum() for gradient in gradients) ** 0.5
        factor = clip_factor(norm, case.limit, exact=EXACT_CLIP_NORM in case.conventions)
        # Whether one NaN spoils every gradient, or only its own, is not defined.
        return [(x * factor).undefined(~np.isfinite(factor.value)) for x in gradients]
    return [clip_value(x, case.limit) if case.clip == "value" else x for x in gradients]


def _train(case: Case, optimizer: SGD | Adam, inputs: dict[str, Rounded]) -> Results:
    """Each parameter after each step."""
    empty = (0.0,) if isinstance(optimizer, SGD) else (0.0, 0.0)
    states: list[tuple[Any, ...]] = [(inputs[name], *empty) for name in _PARAMETERS]
    history = []
    for count in range(case.steps):
        gradients = _clipped(case, [inputs[f"{name}_gradients"][count] for name in _PARAMETERS])
        states = [
            optimizer.step(count, weight, gradient, *rest)
            for (weight, *rest), gradient in zip(states, gradients, strict=True)
        ]
        history.append([state[0] for state in states])
    return {
        name: Rounded([x.value for x in steps], [x.error for x in steps], steps[0].precision)
        for name, steps in zip(_PARAMETERS, zip(*history, strict=True), strict=True)
    }


def _sgd(case: Case, **inputs: Rounded) -> Results:
    settings = (case.learning_rate, case.momentum, case.weight_decay, case.dampening, case.nesterov)
    return _train(case, SGD(*settings, DAMPED_FIRST_STEP in case.conventions), inputs)


def _adam(case: Case, *, decoupled: bool, **inputs: Rounded) -> Results:
    # 1 - beta^t cancels, and a kernel may compute it in its accumulators' precision.
    narrow = {FLOAT32_ADAM_SCALARS, FLOAT32_STEP_COUNT} & set(case.conventions)
    precision = "float64" if case.dtype == "float64" and not narrow else "float32"
    beta1, beta2 = (Rounded.of(beta, precision) for beta in case.betas)
    adam = Adam(case.learning_rate, beta1, beta2, case.eps, case.weight_decay, decoupled)
    return _train(case, adam, inputs)


_OPTIONS = {
    "dtype": DTYPES,
    "layout": ("nchw", "nhwc", "nhwc_gradient"),
    "implementation": ("plain", "multi_tensor", "fused"),
    "learning_rate": (0.5, scalar(0.01)),
    "weight_decay": (0.0, 0.25),
    "clip": ("none", "norm", "value"),
    "limit": (0.5, 1024.0),
    "resumed": BOOLEAN,
}
_optimizer = partial(
    OperatorSpec,
    sizes={"steps": (1, 2, 3, 6), "channels": (1, 2, 7, 16, 35, 67, 1031), "width": (1, 2, 3)},
    inputs=_inputs,
    differentiable=(),
    facts=lambda case: {"size": case.channels * case.width},
    kinds=("ramp", "normal", "ties", "tiny_variance", "wide", "nan", "infinity"),
)


def _valid(case: Case) -> bool:
    plain_momentum = not case.get("nesterov") or (case.momentum and not case.dampening)
    return bool(plain_momentum and (case.steps > 1 or not case.resumed))


SGD_STEPS = _optimizer(
    name="sgd",
    options=_OPTIONS
    | {"momentum": (0.0, scalar(0.9)), "dampening": (0.0, 0.5), "nesterov": BOOLEAN},
    expect=_sgd,
    valid=_valid,
    conventions=(DAMPED_FIRST_STEP, EXACT_CLIP_NORM),
)
ADAM_STEPS, ADAMW_STEPS = (
    _optimizer(
        name=name,
        options=_OPTIONS
        | {
            "betas": ((0.5, 0.75), (scalar(0.9), scalar(0.999)), (0.0, 0.5)),
            "eps": (0.125, scalar(1e-8)),
        },
        expect=partial(_adam, decoupled=name == "adamw"),
        valid=_valid,
        conventions=(EXACT_CLIP_NORM, FLOAT32_ADAM_SCALARS, FLOAT32_STEP_COUNT),
    )
    for name in ("adam", "adamw")
)
