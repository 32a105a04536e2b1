"""Paddle's functions that the operator table has an equation for."""

from typing import Any

_F = "paddle.nn.functional"
_MATMUL = "matmul", "x y:other transpose_x:swap_x transpose_y:swap_other name"
_CONV = "x weight bias stride padding"
_POOL = "x kernel_size:kernel stride padding"
_END = "data_format:format name"
_RUNNING = "x running_mean running_var weight bias"
_LOSS = "input:x label:labels weight ignore_index reduction"

SIGNATURES = {
    "paddle.matmul": _MATMUL,
    "paddle.Tensor.matmul": _MATMUL,
    "paddle.Tensor.__matmul__": _MATMUL,
    f"{_F}.linear": ("linear", "x weight:transposed bias name"),
    f"{_F}.softmax": ("softmax", "x axis dtype name"),
    f"{_F}.log_softmax": ("log_softmax", "x axis dtype name"),
    f"{_F}.gelu": ("gelu", "x approximate name"),
    f"{_F}.silu": ("silu", "x"),
    f"{_F}.layer_norm": ("layer_norm", "x normalized_shape weight bias epsilon:eps name"),
    f"{_F}.group_norm": ("group_norm", f"x num_groups:groups epsilon:eps weight bias {_END}"),
    f"{_F}.instance_norm": ("instance_norm", f"{_RUNNING} use_input_stats momentum eps {_END}"),
    f"{_F}.batch_norm": (
        "batch_norm",
        f"{_RUNNING} training momentum epsilon:eps data_format:format use_global_stats:frozen name",
    ),
    f"{_F}.conv2d": ("conv", f"{_CONV} dilation groups {_END}"),
    f"{_F}.conv._conv_nd": (
        "conv",
        f"{_CONV} padding_algorithm:algorithm dilation groups data_format:format channel_dim "
        "op_type use_cudnn name",
    ),
    f"{_F}.conv2d_transpose": (
        "conv_transpose2d",
        f"{_CONV} output_padding dilation groups output_size {_END}",
    ),
    f"{_F}.max_pool2d": ("max_pool", f"{_POOL} return_mask ceil_mode {_END}"),
    f"{_F}.avg_pool2d": (
        "avg_pool",
        f"{_POOL} ceil_mode exclusive divisor_override:divisor {_END}",
    ),
    f"{_F}.adaptive_max_pool2d": ("adaptive_max_pool", "x output_size return_mask name"),
    f"{_F}.adaptive_avg_pool2d": ("average_pool", f"x output_size {_END}"),
    f"{_F}.interpolate": (
        "interpolate",
        "x size scale_factor:factor mode align_corners align_mode data_format:format "
        "recompute_scale_factor antialias name",
    ),
    f"{_F}.embedding": (
        "embedding",
        "x weight padding_idx:padding max_norm norm_type sparse scale_grad_by_freq name",
    ),
    f"{_F}.nll_loss": ("nll_loss", f"{_LOSS} name"),
    f"{_F}.cross_entropy": (
        "cross_entropy",
        f"{_LOSS} soft_label:soft axis use_softmax label_smoothing:smoothing name",
    ),
    f"{_F}.scaled_dot_product_attention": (
        "attention",
        "query:x key value attn_mask:mask dropout_p is_causal:causal training backend scale "
        "enable_gqa name",
    ),
}
DEFAULTS: dict[str, dict[str, Any]] = {
    "softmax": {"axis": -1},
    "log_softmax": {"axis": -1},
    "cross_entropy": {"axis": -1, "soft": False},
    "avg_pool": {"exclusive": True},
}
CONVENTIONS = {
    "log_softmax": (("floored_logits",), ()),
    "cross_entropy": (("floored_logits", "mean_counts_ignored", "weighted_rows"), ()),
    "embedding": (("zero_at_padding",), ()),
    "interpolate": ((), ("float32_places",)),
}
RESULTS = {
    **{f"paddle._C_ops.{x}": slice(1) for x in ("batch_norm", "sync_batch_norm_")},
    "paddle._C_ops.rnn": slice(None, None, 2),
}
LISTED_AS = dict.fromkeys(("paddle.Tensor.unfold", "paddle.unfold"), "sliding_window") | {
    f"{_F}.conv._conv_nd": "conv2d"
}
