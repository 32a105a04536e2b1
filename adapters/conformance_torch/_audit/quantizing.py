"""Fake quantization in float64, which torch's kernels lack. From ATen's arguments."""

from collections.abc import Callable
from typing import Any

import torch

OBSERVED = "_fused_moving_avg_obs_fq_helper"
_LEAST_SCALE, _SCALE_OF_ZEROS = 6.1e-5, 0.1


def _quantized(a: Any, scale: Any, zero: Any, axis: int | None = None) -> Any:
    """The gradient goes straight through wherever the value is not clamped."""
    x = a.self
    shape = [-1 if i == axis else 1 for i in range(x.ndim)]
    scale, zero = (torch.as_tensor(y, dtype=x.dtype).detach().reshape(shape) for y in (scale, zero))
    level = (x.detach() / scale).round() + zero
    kept = level.clamp(a.quant_min, a.quant_max)
    return (kept - zero) * scale + (x - x.detach()) * (kept == level)


def _unless_off(switch: Any, a: Any, *grid: Any) -> Any:
    return _quantized(a, *grid) if switch.item() else a.self.clone()


def _observed(a: Any) -> Any:
    """`drawn` has the kernel's new scale and zero point, to which the output is held."""
    axis = a.ch_axis if a.per_row_fake_quant else None
    x = a.self.detach()
    rows = x.reshape(1, -1) if axis is None else x.movedim(axis, 0).flatten(1)
    for running, now in ((a.running_min, rows.amin(1)), (a.running_max, rows.amax(1))):
        if axis is not None and not running.numel():
            running.resize_(len(rows)).fill_(torch.inf)
        if a.observer_on.item():
            moved = running.lerp(now.reshape(running.shape), a.averaging_const)
            running.copy_(moved.where(running.isfinite(), now.reshape(running.shape)))
    scale, zero = a.drawn
    if a.fake_quant_on.item():
        scale_is, zero_is = _grid(a)
        # Either whole number beside the exact zero point will do.
        zero_is = zero.where((zero - zero_is).abs() < 1, zero_is)
    else:
        scale_is, zero_is = scale, zero
    a.scale.resize_(len(scale)).copy_(scale_is)
    a.zero_point.resize_(len(zero)).copy_(zero_is.round())
    return _unless_off(a.fake_quant_on, a, scale, zero.round(), axis)


def _grid(a: Any) -> tuple[Any, Any]:
    """The scale and the unrounded zero point that span the running range, and zero."""
    low, high = a.running_min.reshape(-1).clamp(max=0), a.running_max.reshape(-1).clamp(min=0)
    levels = a.quant_max - a.quant_min
    is_symmetric = (low < 0) & (high > 0) & a.symmetric_quant
    symmetric = torch.maximum(-low / (levels // 2 + 1), high / (levels // 2))
    scale = symmetric.where(is_symmetric, (high - low) / levels)
    scale = scale.where(scale > 0, _SCALE_OF_ZEROS)
    zero = (a.quant_min - low / scale).where(~is_symmetric, (a.quant_min + a.quant_max) / 2)
    return scale.clamp(min=_LEAST_SCALE), zero


EQUIVALENTS: dict[str, Callable[[Any], Any]] = {
    OBSERVED: _observed,
    "fake_quantize_per_tensor_affine_cachemask": lambda a: _quantized(a, a.scale, a.zero_point),
    "fake_quantize_per_channel_affine_cachemask": lambda a: _quantized(
        a, a.scale, a.zero_point, a.axis
    ),
    "_fake_quantize_per_tensor_affine_cachemask_tensor_qparams": lambda a: _unless_off(
        a.fake_quant_enabled, a, a.scale, a.zero_point
    ),
}
