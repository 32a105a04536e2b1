"""The cases for Paddle and OneFlow, whose scripts are audited by function call."""

from benchmarks.audit.catalogue import Planted

_ANY, _DERIVATIVE = r".*\.(weight|bias|gain)", "not the derivative"
_BOTH = {
    "softmax_off": Planted("forward", "attention", "softmax", "scaled by 1.0001"),
    "softmax_gradient_off": Planted("backward", "attention", "softmax", "scaled by 1.01"),
    "custom_backward_off": Planted("backward", "mixer", "Gate", "scaled by 1.01"),
    "gradient_dropped": Planted("backward", "mixer", "Gate", "is zero"),
    "weight_changed": Planted("backward", "head", "", "overwritten"),
    "root_of_zero": Planted("backward", "mixer", "sqrt", "first to produce"),
    "uncorrected": Planted("update", _ANY, "AdamW", "no bias correction"),
    "other_beta": Planted("update", _ANY, "AdamW", "beta2 is 0.99"),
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
    "static_forward_off": Planted("forward", "attention", "to_static", "in eager mode"),
    "static_gradient_off": Planted("backward", "attention.*", "to_static", "in eager mode"),
    "static_stale_view": Planted("forward", "front", "to_static", "in eager mode"),
    "static_write_lost": Planted("forward", "front", "to_static", "in eager mode"),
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
ONEFLOW_FAULTS = _BOTH | {"gelu_approximate": Planted("forward", "act", "gelu", "tanh")}
ONEFLOW_CONTROLS = ["plain", "SGD", "Adam", "RMSprop", "Adagrad"]
ONEFLOW_MODELS = ["convolutions", "convolutions Adam", "attention AdamW"]
