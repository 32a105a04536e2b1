"""A small training through one of Liger's kernels: ``liger.py NAME [bfloat16] [SEED]``.

Without a GPU they run under Triton's interpreter, which lacks libdevice's `rsqrt` and `tanh`.
"""

import importlib
import os
import sys
from collections.abc import Callable
from functools import partial
from typing import Any

if not os.path.exists("/dev/nvidiactl"):
    os.environ["TRITON_INTERPRET"] = "1"

import torch
import triton.language as tl

DEVICE = "cpu" if os.environ.get("TRITON_INTERPRET") == "1" else "cuda"
NAME, DTYPE = sys.argv[1], torch.bfloat16 if "bfloat16" in sys.argv else torch.float32
torch.manual_seed(int(sys.argv[-1]) if sys.argv[-1].isdigit() else 0)
torch.set_default_device(DEVICE)
parameters: dict[str, Any] = {}


def liger(module: str, function: str, *args: Any) -> Any:
    own: Any = importlib.import_module(f"liger_kernel.ops.{module}")
    if DEVICE == "cpu":
        own.rsqrt = lambda x: tl.rsqrt(x)
        own.tanh = lambda x: 2 / (1 + tl.exp(-2 * x)) - 1
    return getattr(own, function).apply(*args)


def weight(name: str, *shape: int, fill: float | None = None) -> Any:
    if name not in parameters:
        values = torch.randn(shape) / shape[-1] ** 0.5 if fill is None else torch.full(shape, fill)
        parameters[name] = torch.nn.Parameter(values.to(DTYPE))
    return parameters[name]


def given(*shape: int) -> Any:
    return torch.randn(shape).to(DTYPE)


def hidden(name: str, *shape: int) -> Any:
    return given(*shape[:-1], 8) @ weight(name, shape[-1], 8).T


def labels() -> Any:
    return torch.randint(11, (6,)).index_fill(0, torch.tensor([2]), -100)


def x() -> Any:
    return hidden("x", 2, 3, 20)


def ones() -> Any:
    return weight("ones", 20, fill=1.0)


def zeros() -> Any:
    return weight("zeros", 20, fill=0.0)


def heads(name: str, count: int = 2) -> Any:
    return hidden(name, 2, 5, count, 8).transpose(1, 2)


def tables(*lead: int) -> Any:
    angles = torch.rand(*lead, 5, 4).repeat(*[1] * len(lead), 1, 2) * 6
    return angles.cos().to(DTYPE), angles.sin().to(DTYPE)


def cross_entropy(*settings: Any) -> Any:
    return liger(
        "cross_entropy", "LigerCrossEntropyFunction", hidden("x", 6, 11), labels(), *settings
    )[0]


def linear_cross_entropy(*settings: Any) -> Any:
    own = hidden("x", 6, 20), weight("head", 11, 20), labels(), *settings
    return liger("fused_linear_cross_entropy", "LigerFusedLinearCrossEntropyFunction", *own)[0]


def scores() -> Any:
    return hidden("x", 6, 11).log_softmax(-1)


def teacher() -> Any:
    return given(6, 11).softmax(-1)


def grpo(*settings: Any) -> Any:
    old, trusted = (torch.randn(2, 4) / 4 - 2.5 for _ in range(2))
    mask = torch.tensor([[1, 1, 1, 1], [1, 1, 1, 0]], dtype=torch.int32)
    own = hidden("x", 2, 5, 11), old, trusted, torch.randint(11, (2, 4)), torch.randn(2), mask
    return liger("grpo_loss", "GrpoLossFunction", *own, 0.9, 0.04, 0.2, 0.3, False, *settings)[0]


def centering(*band: Any) -> Any:
    from liger_kernel.ops.fused_linear_score_centering import ISCorrection

    sampler, tokens = torch.randn(2, 3, 11).log_softmax(-1), torch.randint(11, (2, 3))
    drawn, (likeliest, listed) = sampler.gather(2, tokens[..., None])[..., 0], sampler.topk(4)
    own = x(), weight("head", 11, 20), tokens, torch.tensor([[1, 1, 1], [1, 1, 0]]), torch.randn(2)
    rest = drawn, listed, likeliest, None, True, ISCorrection(*band) if band else None
    function = "LigerFusedLinearScoreCenteringFunction"
    return liger("fused_linear_score_centering", function, *own, *rest)[0]


def coefficients() -> Any:
    alphas = (weight(name, 1, fill=0.5).float()[0] for name in ("pre", "post", "res"))
    own = hidden("x", 2, 3, 2, 16), weight("phi", 32, 8), weight("b", 8).float(), *alphas
    return liger("mhc", "LigerMHCCoeffsFunction", *own, True, 4, 1e-6, 1e-3, 1e-6, 2.0)


KERNELS: dict[str, Callable[[], Any]] = {
    "softmax": lambda: liger("softmax", "LigerSoftmaxFunction", x()),
    "sparsemax": lambda: liger("sparsemax", "LigerSparsemaxFunction", x(), -1),
    "relu_squared": lambda: liger("relu_squared", "LigerReLUSquaredFunction", x()),
    "swiglu": lambda: liger("swiglu", "LigerSiLUMulFunction", x(), hidden("up", 2, 3, 20)),
    "fused_swiglu": lambda: liger("swiglu", "LigerFusedGateUpSiLUMulFunction", hidden("x", 6, 20)),
    "geglu": lambda: liger("geglu", "LigerGELUMulFunction", x(), hidden("up", 2, 3, 20)),
    "rms_norm": lambda: liger("rms_norm", "LigerRMSNormFunction", x(), ones(), 1e-6),
    "gemma_norm": lambda: liger(
        "rms_norm", "LigerRMSNormFunction", x(), zeros(), 1e-6, 1.0, "gemma", False
    ),
    "add_rms_norm": lambda: liger(
        "fused_add_rms_norm",
        "LigerFusedAddRMSNormFunction",
        *(x(), hidden("residual", 2, 3, 20), ones(), 1e-6),
    ),
    "modulated_rms_norm": lambda: liger(
        "modulated_rms_norm",
        "LigerModulatedRMSNormFunction",
        *(x(), ones(), hidden("scale", 2, 20), hidden("shift", 2, 20), 1e-6),
    ),
    "layer_norm": lambda: liger("layer_norm", "LigerLayerNormFunction", x(), ones(), zeros(), 1e-5),
    "group_norm": lambda: liger(
        "group_norm", "LigerGroupNormFunction", hidden("x", 2, 20, 6), ones(), zeros(), 20, 4, 1e-5
    ),
    "poly_norm": lambda: liger(
        "poly_norm",
        "LigerPolyNormFunction",
        *(x(), weight("w", 3, fill=1 / 3), weight("b", 1, fill=1.0)[0]),
    ),
    "dyt": lambda: liger(
        "dyt", "LigerDyTFunction", x(), weight("alpha", 1, fill=0.5), ones(), zeros()
    ),
    "attention_residual": lambda: liger(
        "attn_res",
        "LigerAttnResFunction",
        *(hidden("x", 3, 2, 3, 20), weight("query", 20), ones(), 1e-6),
    ),
    "rope": lambda: liger("rope", "LigerRopeFunction", heads("q", 4), heads("k"), *tables(1)),
    "mrope": lambda: liger(
        "qwen2vl_mrope",
        "LigerQwen2VLMRopeFunction",
        *(heads("q", 4), heads("k"), *tables(3, 2), [2, 1, 1]),
    ),
    "llama4_rope": lambda: liger(
        "llama4_rope",
        "LigerLlama4RopeFunction",
        *(hidden("q", 2, 5, 4, 8), hidden("k", 2, 5, 2, 8)),
        torch.polar(torch.ones(5, 4), torch.rand(5, 4) * 6),
    ),
    "neighborhood_attention": lambda: liger(
        "fused_neighborhood_attention",
        "LigerFusedNeighborhoodAttentionFunction",
        *(hidden(name, 1, 2, 9, 16) for name in "qkv"),
        3,
    ),
    "multi_token_attention": lambda: liger(
        "multi_token_attention",
        "LigerMultiTokenAttentionFunction",
        *(hidden("x", 2, 2, 5, 5), weight("w", 2, 2, 3, 3), weight("b", 2), 1, 1),
    ),
    "embedding": lambda: liger(
        "experimental.embedding",
        "LigerEmbeddingFunction",
        *(weight("table", 11, 20), torch.randint(11, (2, 3))),
    ),
    "cross_entropy": lambda: cross_entropy(None),
    "smoothed_cross_entropy": lambda: cross_entropy(None, -100, 1e-2, 0.1, "sum", 5.0),
    "weighted_cross_entropy": lambda: cross_entropy(torch.rand(11) + 0.5),
    "linear_cross_entropy": linear_cross_entropy,
    "biased_linear_cross_entropy": lambda: linear_cross_entropy(weight("bias", 11)),
    "vocabulary_cross_entropy": lambda: liger(
        "vocab_parallel_cross_entropy",
        "LigerVocabParallelCEFunction",
        *(hidden("x", 3, 2, 11), labels().view(3, 2), None, -100, 0.0, "pytorch", "global"),
    ),
    "cross_entropy_and_variation": lambda: liger(
        "fused_ce_tvd", "LigerFusedCETVDFunction", hidden("x", 6, 11), given(6, 11), labels()
    ),
    "kl_divergence": lambda: liger("kl_div", "LigerKLDivLossFunction", scores(), teacher()),
    "linear_kl_divergence": lambda: liger(
        "fused_linear_kl_div",
        "LigerFusedLinearKLDivFunction",
        *(hidden("x", 6, 20), weight("head", 11, 20), teacher()),
    ),
    "jensen_shannon": lambda: liger("jsd", "LigerJSDFunction", scores(), teacher().log()),
    "linear_jensen_shannon": lambda: liger(
        "fused_linear_jsd",
        "LigerFusedLinearJSDFunction",
        *(hidden("x", 6, 20), weight("head", 11, 20), given(6, 20), given(11, 20) / 4),
        *(labels(), 0.3, -100, 2.0),
    ),
    "total_variation": lambda: liger("tvd", "LigerTVDLossFunction", scores().exp(), teacher()),
    "grpo": grpo,
    **{x: partial(grpo, x, 6) for x in ("dapo", "dr_grpo", "luspo", "cispo", "sapo")},
    "vespo": lambda: grpo("vespo", 6, True, "token", 1, 1, None, None, False, 9, torch.rand(2)),
    "gspo": lambda: grpo("grpo", None, True, "sequence"),
    "unreduced_grpo": lambda: grpo("grpo", None, False, "token", 1, 1, torch.rand(2, 4), 1.4, True),
    "score_centering": centering,
    "corrected_score_centering": lambda: centering(0.8, 1.2, "drop", "ppo"),
    "scaled_cross_entropy": lambda: liger(
        "fused_linear_scaled_cross_entropy",
        "LigerFusedLinearScaledCrossEntropyFunction",
        *(hidden("x", 6, 20), weight("head", 11, 20), labels(), 0.9, -100, 1, True),
    ),
    "strided_rope": lambda: liger(
        "rope",
        "LigerStridedRopeFunction",
        *(hidden("q", 5, 2, 4, 12), hidden("k", 5, 2, 2, 12), *tables(), 8),
    ),
    "stream_coefficients": coefficients,
    "streams_in": lambda: liger(
        "mhc", "LigerMHCPreFunction", hidden("x", 2, 3, 2, 16), hidden("pre", 2, 3, 2).float()
    ),
    "streams_out": lambda: liger(
        "mhc",
        "LigerMHCPostResFunction",
        *(hidden("x", 2, 3, 2, 16), hidden("f", 2, 3, 16)),
        *(hidden("post", 2, 3, 2).float(), hidden("res", 2, 3, 2, 2).float()),
    ),
}

optimizer: Any = None
for _ in range(2):
    outputs = KERNELS[NAME]()
    outputs = [outputs] if torch.is_tensor(outputs) else outputs
    loss: Any = sum((y * given(*y.shape)).sum() if y.ndim else y for y in outputs)
    optimizer = optimizer or torch.optim.SGD(parameters.values(), 0.05)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    print(loss.item())
