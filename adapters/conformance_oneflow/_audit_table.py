"""OneFlow's functions that the operator table has an equation for."""

from typing import Any

_F, _C = "oneflow.nn.functional", "oneflow._C"
_CONV = "x weight bias stride padding"
_POOL = "x kernel_size:kernel stride padding"
_RUNNING = "x running_mean running_var weight bias"
_LOSS = "x target:labels weight ignore_index reduction"
_EVERYWHERE = {
    "softmax": ("softmax", "x axis"),
    "log_softmax": ("log_softmax", "x axis"),
    "matmul": ("matmul", "x other transpose_a:swap_x transpose_b:swap_other alpha"),
    "__matmul__": ("matmul", "x other"),
    "gelu": ("gelu", "x approximate"),
    "gelu_with_approximate": ("gelu", "x approximate"),
    "silu": ("silu", "x"),
    "conv2d": ("conv", f"{_CONV} dilation groups channel_pos:format"),
    "deconv2d": ("conv_transpose2d", f"{_CONV} output_padding groups dilation data_format:format"),
    "max_pool2d": ("max_pool", f"{_POOL} dilation return_indices ceil_mode data_format:format"),
    "avg_pool2d": (
        "avg_pool",
        f"{_POOL} ceil_mode count_include_pad:count_padding divisor_override:divisor "
        "data_format:format",
    ),
    "adaptive_avg_pool2d": ("average_pool", "x output_size"),
    "nll_loss": ("nll_loss", _LOSS),
    "cross_entropy": ("cross_entropy", f"{_LOSS} label_smoothing:smoothing"),
}

SIGNATURES = {
    **{
        f"{owner}.{name}": signature
        for owner in ("oneflow", "oneflow.Tensor", _C, _F)
        for name, signature in _EVERYWHERE.items()
    },
    f"{_F}.linear": ("linear", "x weight bias"),
    f"{_F}.layer_norm": ("layer_norm", "x normalized_shape weight bias eps"),
    f"{_F}.batch_norm": ("batch_norm", f"{_RUNNING} training momentum eps"),
    f"{_C}.normalization": (
        "batch_norm",
        f"{_RUNNING} axis epsilon:eps momentum is_training:training",
    ),
    f"{_C}.embedding": ("embedding", "weight indices:x padding_idx:padding scale_grad_by_freq"),
}
DEFAULTS: dict[str, dict[str, Any]] = {"avg_pool": {"count_padding": True}}
CONVENTIONS = dict.fromkeys(("log_softmax", "cross_entropy"), ((), ("coarse_logarithm",)))
RESULTS: dict[str, slice] = {}
LISTED_AS = {f"{_C}.normalization": "batch_norm"}
