"""The faults of the scripts, with where each must be found, and their right variants."""

import re
from typing import Any, NamedTuple


class Planted(NamedTuple):
    phase: str
    where: str
    """A regular expression."""
    operator: str
    cause: str = ""
    """Part of it. Without one, no cause is expected."""
    resembles: str = ""
    """The listed difference that a notice must name. That is no explanation."""

    def score(self, findings: list[dict[str, Any]]) -> list[bool]:
        """Caught, placed and explained, by the first finding."""
        placed = any(
            x["phase"] == self.phase
            and re.fullmatch(self.where, x["where"])
            and self.operator in x["operator"]
            and re.search(r"scripts/\w+\.py:\d+$", x["source"])
            for x in findings[:1]
        )
        return [bool(findings), placed, placed and (self.cause or "?") in findings[0]["cause"]]


_ANY = r".*\.(weight|bias|gain)"
FAULTS = {
    "softmax_off": Planted("forward", "attention", "softmax", "scaled by 1.0001"),
    "softmax_off_in_every_dtype": Planted("forward", "attention", "softmax", "scaled by 1.0001"),
    "softmax_off_in_bfloat16": Planted("forward", "attention", "softmax", "scaled by 1.1"),
    "softmax_gradient_off": Planted("backward", "attention", "softmax", "scaled by 1.001"),
    "gelu_approximate": Planted("forward", "act", "gelu", "sigmoid(1.702 x)"),
    "norm_eps": Planted("forward", "norm", "layer_norm", "eps is"),
    "product_rounded": Planted("forward", "attention", "bmm", "rounded to bfloat16"),
    "product_loses_a_row": Planted("forward", "front", "addmm", "all in [47, :]"),
    "convolution_gradient_off": Planted("backward", "mixer.conv", "convolution", "by 1.002"),
    "embedding_gradient_off": Planted("backward", "embedding", "embedding", "scaled by 1.01"),
    "softplus_formula": Planted("backward", "mixer.act", "softplus", "not the derivative"),
    "dropout_rate": Planted("forward", "mixer.dropout", "bernoulli", "keeps a share"),
    "custom_backward_off": Planted("backward", "mixer", "Gate", "scaled by 1.01"),
    "numpy_kernel_off": Planted("backward", "mixer", "Gate", "scaled by 1.01"),
    "reads_first_element": Planted("backward", "mixer", "Gate", "not the derivative"),
    "gradient_dropped": Planted("backward", "mixer", "Gate", "gain is zero"),
    "input_refilled": Planted("backward", "front", "addmm", "overwritten"),
    "weight_changed": Planted("backward", "head", "addmm", "overwritten"),
    "checkpoint_forgets": Planted("backward", "mixer.dropout", "", "recomputes"),
    "reentrant_checkpoint_forgets": Planted("backward", "model|mixer", "checkpoint", "recomputes"),
    "reentrant_without_input": Planted("backward", "front", "checkpoint", "silently dropped"),
    "masked_row": Planted("forward", "attention", "softmax", "first to produce NaN"),
    "log_of_negative": Planted("forward", "mixer", "log", "first to produce NaN"),
    "root_of_zero": Planted("backward", "mixer", "sqrt", "first to produce"),
    "compiled_forward_off": Planted("forward", "model", "compile", "scaled by 1.001"),
    "compiled_gradient_off": Planted("backward", "attention.qkv.weight", "compile", "by 1.001"),
    "compiled_branch": Planted("forward", "model", "compile", "in eager mode"),
    "compiled_custom_backward_off": Planted("backward", "model|mixer", "", "scaled by 1.01"),
    "uncorrected": Planted("update", _ANY, "AdamW", "no bias correction"),
    "uncorrected_by_hand": Planted("update", _ANY, "AdamW", "no bias correction"),
    "coupled_decay": Planted("update", _ANY, "AdamW", "coupled"),
    "other_beta": Planted("update", _ANY, "AdamW", "beta2 is 0.99"),
    "rmsprop_kernel_off": Planted("update", ".*", "addcdiv"),
    "clipping_off": Planted("update", _ANY, "clip_grad_norm_", "scaled by 0.99"),
    "clips_scaled": Planted("update", ".*", "clip_grad_norm_", "before unscaling"),
}
UPSTREAM = {
    "lone_sample": Planted("backward", "norm", "batch_norm", "wrong for the strides"),
    "ctc_of_scores": Planted("backward", ".*ctc.*", "ctc_loss", "not the derivative"),
    "short_sum": Planted("backward", "1", "layer_norm", "one running sum in bfloat16"),
    "recomputed_slopes": Planted("backward", "1|.*RReLU.*", "rrelu", "recomputes"),
    "recomputed_mask": Planted("backward", "0.(weight|bias)", "compile", "random"),
    "reused_buffer": Planted("backward", "weight", "compile", "overwritten"),
    "reordered_writes": Planted("update", "last", "compile"),
}
"""In `scripts/upstream.py`."""
CONTROLS = [
    *("plain", "bfloat16", "float16", "fused", "fused float16", "numpy_kernel", "by_hand"),
    *("checkpoint", "reentrant_checkpoint", "checkpoint bfloat16", "straight_through"),
    *("compiled", "compiled bfloat16", "compiled counts_calls", "inductor", "inductor bfloat16"),
    *("SGD", "Adam", "RMSprop", "Adagrad", "Adafactor", "NAdam", "RAdam", "Adadelta", "Rprop"),
]
VARIED = [
    *("recurrent", "transformer", "sparse", "bags", "spectral", "segmentation", "warping"),
    *("indexing", "linear_algebra", "eigenvalues", "variational", "parametrised", "speech"),
    *("custom_operator", "adversarial", "per_example", "by_hand", "quasi_newton", "whole_loop"),
    *("graph_breaks", "compiled_update", "short_weights", "double", "orthogonalised"),
    "compiled_attention",
]
"""In `scripts/varied.py`."""
_ZOOS = {
    "transformers": "gpt2 llama bert roberta distilbert albert t5 bart opt gpt_neox gemma2 mixtral",
    "timm": "vit_tiny_patch16_224 convnext_atto efficientnet_b0 regnety_002 mobilevit_xxs",
    "torchvision": "resnet18 mobilenet_v3_small squeezenet1_1 shufflenet_v2_x0_5 swin_t",
}
MODELS = [f"{library}/{name}" for library, names in _ZOOS.items() for name in names.split()]
_COMPILED = ("gpt2", "llama", "bert", "vit_tiny_patch16_224", "resnet18")
PUBLISHED = [
    f"{words}{dtype}"
    for words in (
        *MODELS,
        *("transformers/gpt2 trainer", "transformers/llama trainer"),
        *("transformers/bert lightning", "torchvision/resnet18 lightning"),
        *(f"{x} compiled" for x in MODELS if x.endswith(tuple(f"/{y}" for y in _COMPILED))),
    )
    for dtype in ("", " bfloat16")
]
PUBLISHED += [f"torchvision/{x}rcnn_resnet50_fpn" for x in ("faster", "mask")]
PUBLISHED += [f"torchvision/{x} quantized" for x in ("resnet18", "mobilenet_v2")]
TRACED = {"torchvision/swin_t bfloat16": UPSTREAM["short_sum"].cause}
"""Those that meet a real fault of PyTorch's on a CPU, with its cause."""
