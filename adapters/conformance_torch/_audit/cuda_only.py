"""Kernels that only CUDA has, in plain operators. From ATen's arguments."""

from collections.abc import Callable
from typing import Any

import torch


def lstm_cell(gates: Any, cell: Any) -> tuple[Any, Any]:
    enter, forget, fresh, leave = gates.chunk(4, -1)
    cell = forget.sigmoid() * cell + enter.sigmoid() * fresh.tanh()
    return leave.sigmoid() * cell.tanh(), cell


def _gates(a: Any) -> list[Any]:
    pairs = (a.input_gates, a.input_bias), (a.hidden_gates, a.hidden_bias)
    return [x if bias is None else x + bias for x, bias in pairs]


def _gru_cell(a: Any) -> Any:
    (reset, keep, fresh), hidden = (x.chunk(3, -1) for x in _gates(a))
    fresh = (fresh + (reset + hidden[0]).sigmoid() * hidden[2]).tanh()
    return fresh + (keep + hidden[1]).sigmoid() * (a.hx - fresh)


def _by_channel(x: Any, like: Any) -> Any:
    return x.reshape(-1, *[1] * (like.ndim - 2))


def _other_axes(x: Any) -> list[int]:
    return [0, *range(2, x.ndim)]


def _statistics(a: Any) -> Any:
    variance, mean = torch.var_mean(a.input, _other_axes(a.input), correction=0)
    return mean, (variance + a.eps).rsqrt()


def _gathered_statistics(a: Any) -> Any:
    """Of all ranks, from each one's."""
    counts = a.counts if "counts" in vars(a) else a.mean.new_full([len(a.mean)], a.count)
    shares = (counts / counts.sum()).reshape(-1, 1)
    mean = (shares * a.mean).sum(0)
    variance = (shares * (a.invstd**-2 - a.eps + (a.mean - mean) ** 2)).sum(0)
    unbiased = variance * counts.sum() / (counts.sum() - 1)
    for running, now in ((a.running_mean, mean), (a.running_var, unbiased)):
        if running is not None:
            running.lerp_(now, a.momentum)
    return mean, (variance + a.eps).rsqrt()


def _gain(a: Any) -> Any:
    return _by_channel(a.invstd if a.weight is None else a.invstd * a.weight, a.input)


def _centred(a: Any) -> Any:
    return a.input - _by_channel(a.mean, a.input)


def _normalised(a: Any) -> Any:
    y = _centred(a) * _gain(a)
    return y if a.bias is None else y + _by_channel(a.bias, y)


def _gradient_sums(a: Any) -> Any:
    plain, weighted = (x.sum(_other_axes(x)) for x in (a.grad_out, a.grad_out * _centred(a)))
    results = plain, weighted, weighted * a.invstd, plain
    wanted = a.input_g, a.input_g, a.weight_g, a.bias_g
    return [x for x, is_wanted in zip(results, wanted, strict=True) if is_wanted]


def _input_gradient(a: Any) -> Any:
    sums = a.sum_dy, a.sum_dy_xmu * a.invstd**2
    mean, slope = (_by_channel(x / a.count.sum(), a.input) for x in sums)
    return (a.grad_out - mean - _centred(a) * slope) * _gain(a)


def _scaled(x: Any, scale: Any) -> Any:
    """One scale serves the tensor, a row, a column, or a block of 128."""
    if scale.numel() == 1:
        return x * scale.reshape(())
    is_known = scale.ndim == 2 and all(
        n in (1, size, -(-size // 128)) for n, size in zip(scale.shape, x.shape, strict=True)
    )
    if not is_known:
        raise NotImplementedError("the layout of its scales is not known")
    for axis, size in enumerate(x.shape):
        if scale.shape[axis] not in (1, size):
            scale = scale.repeat_interleave(128, axis).narrow(axis, 0, size)
    return x * scale


def _scaled_product(a: Any) -> Any:
    if vars(a).get("scale_result") is not None or any(vars(a).get("swizzle_a", ())):
        raise NotImplementedError("the layout of its scales is not known")
    [left], [right] = (x if isinstance(x, list) else [x] for x in (a.scale_a, a.scale_b))
    y = _scaled(a.self, left) @ _scaled(a.mat2, right)
    return y if a.bias is None else y + a.bias


def of_product_with_dtype(name: str) -> Callable[[Any], Any]:
    """As ``mm.dtype``, which gives float32 from 16-bit operands."""

    def product(a: Any) -> Any:
        named = {k: x for k, x in vars(a).items() if k not in ("out_dtype", "lazy")}
        return getattr(torch.ops.aten, name).default(**named)

    return product


EQUIVALENTS: dict[str, Callable[[Any], Any]] = {
    "_thnn_fused_lstm_cell": lambda a: lstm_cell(sum(_gates(a)), a.cx),
    "_thnn_fused_gru_cell": _gru_cell,
    "cudnn_grid_sampler": lambda a: torch.grid_sampler_2d(a.self, a.grid, 0, 0, True),
    "batch_norm_stats": _statistics,
    "batch_norm_gather_stats": _gathered_statistics,
    "batch_norm_gather_stats_with_counts": _gathered_statistics,
    "batch_norm_elemt": _normalised,
    "batch_norm_backward_reduce": _gradient_sums,
    "batch_norm_backward_elemt": _input_gradient,
    "_scaled_mm": _scaled_product,
    "_scaled_mm_v2": _scaled_product,
    "histc": lambda a: torch.histc(a.self.double(), a.bins, a.min, a.max).to(a.self.dtype),
    "_conv_depthwise2d": lambda a: torch.conv2d(
        a.self, a.weight, a.bias, a.stride, a.padding, a.dilation, a.self.shape[1]
    ),
}
