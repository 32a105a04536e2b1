"""The cases for Paddle and OneFlow, whose scripts are audited by function call."""

from collections.abc import Collection

from benchmarks.audit.catalogue import Planted

_ANY, _DERIVATIVE, _EAGER = r".*\.(weight|bias|gain)", "not the derivative", "in eager mode"
_BOTH = {
    "softmax_off": Planted("forward", "attention", "softmax", "scaled by 1.0001"),
    "softmax_gradient_off": Planted("backward", "attention", "softmax", "scaled by 1.01"),
    "custom_backward_off": Planted("backward", "mixer", "Gate", "scaled by 1.01"),
    "gradient_dropped": Planted("backward", "mixer", "Gate", "is zero"),
    "weight_changed": Planted("backward", "head", "", "overwritten"),
    "root_of_zero": Planted("backward", "mixer", "sqrt", "first to produce"),
    "uncorrected": Planted("update", _ANY, "AdamW", "no bias correction"),
    "other_beta": Planted("update", _ANY, "AdamW"),
}
PADDLE_FAULTS = _BOTH | {
    "gelu_replaced": Planted("forward", "act", "gelu", "sigmoid(1.702 x)"),
    "norm_eps": Planted("forward", "norm", "layer_norm", "eps is"),
    "convolution_gradient_off": Planted("backward", "mixer.conv", "conv", "scaled by 1.01"),
    "embedding_gradient_off": Planted("backward", "embedding", "embedding", "scaled by 1.01"),
    "softplus_formula": Planted("backward", "mixer.act", "softplus", _DERIVATIVE),
    "numpy_kernel_off": Planted("backward", "mixer", "Gate", "scaled by 1.01"),
    "reads_first_element": Planted("backward", "mixer", "Gate", _DERIVATIVE),
    "input_refilled": Planted("backward", "front.linear", "linear", "overwritten"),
    "recompute_forgets": Planted("backward", "model|mixer.*", "recompute", "recomputed"),
    "reentrant_recompute_forgets": Planted("backward", "model|mixer.*", "recompute", "recomputed"),
    "log_of_negative": Planted("forward", "mixer", "log", "first to produce NaN"),
    "static_forward_off": Planted("forward", "attention", "to_static", _EAGER),
    "static_gradient_off": Planted("backward", "attention.*", "to_static", _EAGER),
    "static_stale_view": Planted("forward", "front", "to_static", _EAGER),
    "static_write_lost": Planted("forward", "front", "to_static", _EAGER),
    "decay_dropped": Planted("update", _ANY, "AdamW", "decay"),
    "nesterov_unasked": Planted("update", _ANY, "Momentum", "esterov"),
    "clipping_off": Planted("update", _ANY, "AdamW", "clip"),
}
PADDLE_CONTROLS = [
    *("plain", "numpy_kernel", "straight_through", "recompute", "reentrant_recompute"),
    *("static", "sot", "scaled", "clips_apart"),
    *("SGD", "Momentum", "Adam", "RMSProp", "Adagrad", "Adadelta", "Adamax", "Lamb", "NAdam"),
]
PADDLE_MODELS = [
    *("LeNet", "resnet18", "mobilenet_v3_small", "shufflenet_v2_x0_25", "squeezenet1_1"),
    *("transformer AdamW", "lstm Adam", "transformer AdamW bfloat16"),
    *("LeNet Momentum static", "resnet18 Momentum static"),
    *("transformer AdamW static", "transformer AdamW sot"),
]
ONEFLOW_FAULTS = _BOTH | {
    "gelu_approximate": Planted("forward", "act", "gelu", "tanh"),
    "dropout_off": Planted("forward", "dropout", "dropout", "scaled by 1.01"),
    "norm_without_bias": Planted(
        "forward", "model", "layer_norm", resembles="layer_norm_needs_bias"
    ),
}
ONEFLOW_CONTROLS = ["plain", "in_place", "SGD", "Adam", "RMSprop", "Adagrad"]
ONEFLOW_MODELS = ["convolutions", "convolutions Adam", "attention AdamW"]
PADDLE_UPSTREAM = {
    "overlapping_windows": Planted(
        "backward", "model", "unfold", _DERIVATIVE, resembles="overlapping_windows_gradient"
    ),
    "frozen_layer_norm": Planted(
        "backward", "body", "layer_norm", resembles="frozen_layer_norm_weight"
    ),
    "bare_group_norm": Planted(
        "backward", "body", "group_norm", resembles="group_norm_without_weight"
    ),
    "frozen_batch_norm_bias": Planted(
        "backward", "body", "batch_norm", "is zero", resembles="lone_gradient"
    ),
    "dilated_same": Planted("forward", "body", "conv", resembles="same_padding_drops_dilation"),
    "causal_and_mask": Planted("forward", "model", "attention", resembles="causal_drops_mask"),
    "pool_divisor": Planted(
        "forward", "body", "avg_pool", resembles="divisor_assumes_whole_window"
    ),
    "pool_extra_window": Planted("forward", "body", "avg_pool", resembles="ceil_mode_extra_window"),
    "one_pixel": Planted("forward", "body", "interpolate", resembles="one_output_takes_corner"),
    "smoothing_ignoring": Planted(
        "forward", "model", "cross_entropy", resembles="smoothing_with_ignore"
    ),
    "lerp_weight": Planted("backward", "model", "lerp", "is zero"),
    "learnt_variance": Planted("backward", "model", "gaussian_nll_loss", "is zero"),
    "overlapping_strides": Planted("backward", "model", "as_strided", _DERIVATIVE),
    "static_assigned": Planted("backward", "front.bias", "to_static", _EAGER),
    "static_written_after_reshape": Planted("forward", "model", "to_static", _EAGER),
    "static_written_through_slice": Planted("forward", "model", "to_static", _EAGER),
    "prim_scattered": Planted("backward", "front.bias", "to_static", _EAGER),
    "masked_softmax": Planted("forward", "model", "log_softmax", "`floored_logits`"),
    "loss_padded": Planted("forward", "model", "cross_entropy", "`mean_counts_ignored`"),
    "very_negative_silu": Planted("backward", "model", "silu", "first to produce NaN"),
}
"""Faults of Paddle 3.3.1 itself."""
_CALLS = (
    "conv conv_same conv_last conv_reflect conv_transpose conv1d batch_norm batch_norm_last "
    "batch_norm_frozen batch_norm_old group_norm instance_norm layer_norm local_norm weight_norm "
    "spectral_norm max_pool avg_pool adaptive_pools bilinear bicubic nearest pixel_shuffle "
    "dropout activations rrelu gru cell attention causal loss "
    "loss_weighted loss_smoothed loss_soft other_losses embedding reductions sorting indexing "
    "moving einsum linalg spectrum grid_sample patches windows normalize noise straight_through "
    "assigned in_place scattered written_after_reshape written_through_slice "
)
_LOOPS = (
    "high_level loader accumulation groups by_hand functional averaged tied quasi_newton "
    "static_function static_twice speech confident double "
)
PARTS: dict[str, tuple[str, Collection[str]]] = {
    "paddle-faults": ("paddle_planted.py", PADDLE_FAULTS),
    "paddle-upstream": ("paddle_calls.py", PADDLE_UPSTREAM),
    "paddle-controls": ("paddle_planted.py", PADDLE_CONTROLS),
    "paddle-calls": ("paddle_calls.py", _CALLS.split()),
    "paddle-loops": ("paddle_loops.py", _LOOPS.split()),
    "paddle-models": ("paddle_models.py", PADDLE_MODELS),
    "oneflow-faults": ("oneflow_planted.py", ONEFLOW_FAULTS),
    "oneflow-controls": ("oneflow_planted.py", ONEFLOW_CONTROLS),
    "oneflow-models": ("oneflow_models.py", ONEFLOW_MODELS),
}
"""Each one's script, and its right cases or its faults by name."""
