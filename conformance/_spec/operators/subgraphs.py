"""Five pieces of a ResNet-50 step, each compiled whole, with the framework's fusion on and off."""

from collections.abc import Callable
from typing import Any

import numpy as np

from conformance._spec.conventions import ONE_PASS_VARIANCE
from conformance._spec.operator_spec import (
    BOOLEAN,
    CHANNELS,
    DTYPES,
    FINITE,
    IMAGE,
    LAYOUTS,
    Case,
    Choices,
    Draw,
    OperatorSpec,
    Results,
    results_of,
    scalar,
)
from conformance._spec.operators.batch_norm import BATCH_NORM, EPS, BatchNorm
from conformance._spec.operators.conv2d import Conv
from conformance._spec.operators.relu import accepted_gradient
from conformance._spec.rounded import Rounded


def _conv_inputs(case: Case, draw: Draw, kernel: int = 1, stride: int = 1) -> dict[str, Any]:
    plane = (-(-length // stride) for length in case.image[2:])
    return {
        "x": draw.values(*case.image),
        "weight": draw.plain(case.outputs, case.channels, kernel, kernel),
        "dy": draw.plain(case.batch, case.outputs, *plane),
    }


def _conv(case: Case, x: Rounded, weight: Rounded, dy: Rounded) -> Results:
    return {"y": Conv().forward(x, weight)}


def _update_inputs(case: Case, draw: Draw) -> dict[str, Any]:
    velocity = draw.plain(case.outputs, case.channels, 1, 1)
    return _conv_inputs(case, draw) | {"dscaled": draw.exact(100 * velocity)}


def _update(case: Case, x: Rounded, weight: Rounded, dy: Rounded, dscaled: Rounded) -> Results:
    """The velocity comes in as the gradient of a second output, 0.01 weight.

    That puts ``0.01 * v + dw`` into the backward graph of every framework.
    """
    return {"dweight": case.momentum * dscaled + Conv().weight_gradient(dy, x, weight)}


def _through_relu(case: Case, x: Rounded, weight: Rounded, dy: Rounded) -> Results:
    return {"dx": accepted_gradient(x, Conv(2, 1).input_gradient(dy, x, weight))}


def _norm_inputs(case: Case, draw: Draw) -> dict[str, Any]:
    """As in mixed-precision training, the parameters of a 16-bit batch norm are float32."""
    mixed = case.dtype.endswith("16")
    return BATCH_NORM.inputs(case.but(rank=4, affine=True, float32_parameters=mixed), draw)


def _norm(training: bool, *names: str) -> Callable[..., Results]:
    def expect(case: Case, **inputs: Rounded) -> Results:
        norm = BatchNorm(case.eps, training=training, conventions=case.conventions)
        results = results_of(norm, **inputs)
        return {name: results[name] for name in names}

    return expect


def _subgraph(name: str, size: tuple[int, ...], scalars: Choices, **more: Any) -> OperatorSpec:
    sizes = IMAGE | ({"outputs": CHANNELS} if len(size) > len(IMAGE) else {})
    return OperatorSpec(
        name=name,
        options={"dtype": DTYPES, "layout": LAYOUTS[:2], "fused": BOOLEAN, **scalars},
        sizes=sizes,
        kinds=FINITE,
        takes_strides=False,
        fixed=dict(zip(sizes, size, strict=True)),
        **more,
    )


_NORM = {"eps": (EPS,)}

CONV = _subgraph(
    "subgraph_conv",
    (32, 256, 32, 32, 128),
    {},
    inputs=_conv_inputs,
    expect=_conv,
    differentiable=(),
)
WEIGHT_UPDATE = _subgraph(
    "subgraph_weight_update",
    (32, 256, 32, 32, 128),
    {"momentum": (scalar(0.01),)},
    inputs=_update_inputs,
    expect=_update,
    differentiable=("weight",),
)
INPUT_GRADIENT = _subgraph(
    "subgraph_input_gradient",
    (32, 256, 16, 16, 256),
    {},
    inputs=lambda case, draw: _conv_inputs(case, draw, 3, 2),
    expect=_through_relu,
)
NORM_INFERENCE = _subgraph(
    "subgraph_norm_inference",
    (32, 128, 32, 32),
    _NORM,
    inputs=_norm_inputs,
    expect=_norm(False, "y"),
    differentiable=(),
)
NORM_GRADIENTS = _subgraph(
    "subgraph_norm_gradients",
    (32, 128, 32, 32),
    _NORM,
    inputs=_norm_inputs,
    expect=_norm(True, "dx", "dweight", "dbias"),
    differentiable=("x", "weight", "bias"),
    valid=lambda case: np.prod(case.image) > case.channels,
    conventions=(ONE_PASS_VARIANCE,),
)
