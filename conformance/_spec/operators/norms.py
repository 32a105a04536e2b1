"""y = (x - mean) / sqrt(variance + eps) weight + bias, with statistics from within one sample.

They are over the last axes in LayerNorm, over a group of channels in GroupNorm, and over one
channel in InstanceNorm. RMSNorm is LayerNorm with a mean of zero.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, ClassVar

from conformance._core.contract import Arrays
from conformance._spec.call import Call, TensorCheck
from conformance._spec.causes.fit import Fit, Guess, Hypothesis, number
from conformance._spec.conventions import ONE_PASS_VARIANCE
from conformance._spec.operator import Operator
from conformance._spec.operator_spec import (
    BATCH,
    CHANNELS,
    DTYPES,
    FINITE,
    IMAGE,
    LAYOUTS,
    Case,
    Draw,
    OperatorSpec,
    scalar,
)
from conformance._spec.rounded import Rounded, Tensor, summed_to


@dataclass(frozen=True)
class LayerNorm(Operator):
    arguments = ("x", "weight", "bias")
    centres: ClassVar[bool] = True

    eps: float = 1e-5
    axes: int = 1

    def forward(self, x: Tensor, weight: Tensor = None, bias: Tensor = None) -> Tensor:
        centred, deviation = self._statistics(x)
        y = (centred / deviation).reshape(x.shape)
        y = y if weight is None else y * self._spread(weight, x)
        return y if bias is None else y + self._spread(bias, x)

    def backward(self, dy: Tensor, x: Tensor, weight: Tensor = None, bias: Tensor = None) -> Any:
        centred, deviation = self._statistics(x)
        unit = centred / deviation
        dunit = self._rows(dy if weight is None else dy * self._spread(weight, x))
        dx = self._centred(dunit) - unit * (dunit * unit).mean(-1, keepdims=True)
        shares = ((dy * unit.reshape(x.shape), weight), (dy, bias))
        return (dx / deviation).reshape(x.shape), *(
            summed_to(share, self._spread(own, x).shape).reshape(own.shape)
            for share, own in shares
            if own is not None
        )

    def _statistics(self, x: Tensor) -> tuple[Tensor, Tensor]:
        centred = self._centred(rows := self._rows(x))
        variance = (centred**2).mean(-1, keepdims=True)
        if ONE_PASS_VARIANCE in self.conventions and isinstance(x, Rounded):
            difference = (rows**2).mean(-1, keepdims=True) - rows.mean(-1, keepdims=True) ** 2
            variance = variance.widened(difference.error)
        return centred, self._deviation(variance, centred.shape[-1])

    def _centred(self, rows: Tensor) -> Tensor:
        return rows - rows.mean(-1, keepdims=True) if self.centres else rows

    def _deviation(self, variance: Tensor, count: int) -> Tensor:
        return (variance + self.eps) ** 0.5

    def _rows(self, x: Tensor) -> Tensor:
        """Each has statistics of its own."""
        return x.reshape(-1, math.prod(x.shape[-self.axes :]))

    def _spread(self, parameter: Tensor, x: Tensor) -> Tensor:
        return parameter

    def causes(self, check: TensorCheck, call: Call) -> Iterator[Hypothesis]:
        def with_(**members: Any) -> Call:
            return replace(call, operator=type("Wrong", (type(self),), members)(**vars(self)))

        text = "the mean is not taken off" if self.centres else "the mean is taken off: LayerNorm"
        yield Guess(text, with_(centres=not self.centres))
        for text, deviation in (
            ("eps is added outside the root", lambda _, v, n: v**0.5 + self.eps),
            (
                "the variance divides by n - 1",
                lambda _, v, n: (v * n / max(n - 1, 1) + self.eps) ** 0.5,
            ),
            ("the squares are summed, not averaged", lambda _, v, n: (v * n + self.eps) ** 0.5),
        ):
            yield Guess(text, with_(_deviation=deviation))
        for name, weight in list(call.arguments.items())[1 + (call.method == "backward") :][:1]:
            if weight is not None:
                yield Guess("it scales by 1 + weight", call.given({name: 1 + weight}))
        text = f"eps is {{}}; the recipe says {number(self.eps)}"
        for start in (self.eps, 1e-3):
            yield Fit(text, lambda eps: call.changed(eps=eps)(), start)


class RMSNorm(LayerNorm):
    centres = False


@dataclass(frozen=True)
class GroupNorm(LayerNorm):
    groups: int = 0
    """Zero stands for one in each channel."""

    def _rows(self, x: Tensor) -> Tensor:
        return x.reshape(x.shape[0] * (self.groups or x.shape[1]), -1)

    def _spread(self, parameter: Tensor, x: Tensor) -> Tensor:
        return parameter.reshape(-1, *[1] * (x.ndim - 2))


class InstanceNorm(GroupNorm):
    pass


def _tensors(case: Case, draw: Draw, shape: tuple[int, ...], own: tuple[int, ...]) -> Arrays:
    names = {"none": (), "weight": ("weight",), "both": ("weight", "bias")}[case.affine]
    inputs = {"x": draw.values(*shape), "dy": draw.plain(*shape)}
    return inputs | {name: draw.plain(*own) for name in names}


def _over_last_axes(case: Case, draw: Draw) -> Arrays:
    shape = (*(case.batch, case.length)[: case.rank - 1], case.width)
    return _tensors(case, draw, shape, shape[-case.axes :])


def _over_channels(case: Case, draw: Draw) -> Arrays:
    shape = (case.batch, case.channels * case.get("groups", 1), *case.image[2 : case.rank])
    return _tensors(case, draw, shape, shape[1:2])


def _valid(case: Case) -> bool:
    return bool(
        case.get("axes", 0) < case.rank
        and (case.rank == 4 or case.get("layout", "nchw") == "nchw")
        and (case.affine != "none" or case.gradients != "weight")
    )


_OPTIONS = {
    "dtype": DTYPES,
    "affine": ("both", "none"),
    "eps": (scalar(1e-5), 0.125, scalar(1e-12)),
    "gradients": ("all", "none", "x", "weight"),
}
_LAST_AXES = _OPTIONS | {"rank": (2, 3), "axes": (1, 2)}
_CHANNELS = _OPTIONS | {"layout": LAYOUTS, "rank": (4, 3)}

_norm = partial(
    OperatorSpec,
    differentiable=("x", "weight", "bias"),
    valid=_valid,
    kinds=(*FINITE, "nan"),
    conventions=(ONE_PASS_VARIANCE,),
)
_of_tokens = partial(
    _norm,
    sizes={"batch": (*BATCH, 33), "length": BATCH, "width": (*CHANNELS, 515)},
    inputs=_over_last_axes,
)
_of_images = partial(_norm, sizes=IMAGE | {"channels": CHANNELS[:7]}, inputs=_over_channels)

LAYER_NORM = _of_tokens(
    name="layer_norm",
    equations=LayerNorm,
    options=_LAST_AXES | {"affine": ("both", "none", "weight")},
)
RMS_NORM = _of_tokens(
    name="rms_norm", equations=RMSNorm, options=_LAST_AXES | {"affine": ("weight", "none")}
)
GROUP_NORM = _of_images(
    name="group_norm",
    equations=GroupNorm,
    options=_CHANNELS | {"groups": (1, 2, 3)},
    valid=lambda case: _valid(case) and math.prod(case.image[1 : case.rank]) > 1,
)
INSTANCE_NORM = _of_images(
    name="instance_norm",
    equations=InstanceNorm,
    options=_CHANNELS,
    valid=lambda case: _valid(case) and math.prod(case.image[2 : case.rank]) > 1,
)
