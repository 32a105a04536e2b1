"""ATen's operators in the audit's terms: their equations, and the axes that can be sampled."""

import re
from collections.abc import Callable
from typing import Any

import torch

from conformance_torch._audit.alone import Table
from conformance_torch._audit.equivalents import ATTENTION, LARGE, is_large_mean

_LETTERS = "abcdefghijklmnop"
_ELEMENTWISE = ("_to_copy", "clone", "copy_", "native_dropout", "masked_fill_", "fill_", "zero_")
_FIRST_ONLY = re.compile(
    "norm$|norm_|ctc|attention|nll_loss|embedding_bag|log_sigmoid|margin|dropout|rrelu|fake_q"
)
_RECURRENT = re.compile("rnn|lstm")
_RUNNING_SUM = re.compile(
    r"(_foreach_|linalg_vector_)?norm|v?dot|(index_(add|put)|scatter_\w+|cumsum)_?|.*embedding.*"
)
Equation = tuple[str, Table, list[str]]


def judged_outputs(name: str, count: int) -> int:
    """The others are kept for backward, may be partly unwritten, and are judged through it."""
    if name.endswith("backward") or name.startswith("_foreach"):
        return count
    return 3 if _RECURRENT.search(name) else 1 if _FIRST_ONLY.search(name) else count


def has_running_sum(name: str, tensor: Any) -> bool | tuple[str, ...]:
    if name == "native_layer_norm" and tensor.is_cpu:
        return "weight", "bias"
    return bool(_RUNNING_SUM.fullmatch(name))


def in_tf32(name: str, tensor: Any) -> bool:
    if not tensor.is_cuda or tensor.dtype != torch.float32:
        return False
    cudnn = torch.backends.cudnn
    owner = cudnn.conv if "conv" in name else cudnn.rnn if "rnn" in name else None
    products = re.fullmatch(r"(add|badd|addb|_grouped_|)b?m[mv]_?|_addmm_activation", name)
    owner = owner or (torch.backends.cuda.matmul if products else None)
    return bool(owner and owner.fp32_precision == "tf32")


def equation(name: str, a: Table) -> Equation | None:
    """The operator table's name and options, and ATen's names for its arguments."""
    if name in ("mm", "bmm"):
        return "matmul", {}, ["self", "mat2"]
    if name == "addmm" and a["beta"] == a["alpha"] == 1 and a["self"].shape == a["mat2"].shape[1:]:
        return "addmm", {}, ["mat1", "mat2", "self"]
    if name in ("_softmax", "_log_softmax") and a["self"].ndim:
        return name[1:], {"axis": a["dim"]}, ["self"]
    if name in ("gelu", "silu"):
        return name, {k: x for k, x in a.items() if k == "approximate"}, ["self"]
    affine = ["input", "weight", "bias"]
    if name == "convolution" and a["input"].ndim == 4 and not a["transposed"]:
        options: dict[str, Any] = {
            k: tuple(a[k] * 2)[:2] for k in ("stride", "padding", "dilation")
        }
        return "conv", options | {"groups": a["groups"]}, affine
    if name == "native_layer_norm":
        return "layer_norm", {"eps": a["eps"], "axes": len(a["normalized_shape"])}, affine
    if name == "native_group_norm":
        return "group_norm", {"eps": a["eps"], "groups": a["group"]}, affine
    if name == "native_batch_norm" and (a["weight"] is None) == (a["bias"] is None):
        options = {"eps": a["eps"], "training": a["training"]}
        return "batch_norm", options, affine + ["running_mean", "running_var"] * (not a["training"])
    if name == "embedding" and not a["scale_grad_by_freq"]:
        return "embedding", {"padding_index": a["padding_idx"]}, ["indices", "weight"]
    if name == "nll_loss_forward" and a["self"].ndim == 2 and a["self"].numel() <= LARGE:
        options = {"reduction": ("none", "mean", "sum")[a["reduction"]]}
        return (
            "nll_loss",
            options | {"ignore_index": a["ignore_index"]},
            ["self", "target", "weight"],
        )
    if ATTENTION.fullmatch(name) and not a["dropout_p"]:
        mask = "attn_mask" if "attn_mask" in a else "attn_bias"
        options = {"causal": a["is_causal"], "scale": a["scale"] or 0.0}
        return "attention", options, ["query", "key", "value", mask]
    return None


def letters(function: Any, a: Table, first: Any) -> Callable[[str, Any], str] | None:
    """From an argument's name, or "" for an output, and its tensor to that tensor's axes."""
    name, whole = function.overloadpacket.__name__, _LETTERS[: first.ndim]
    table: dict[str, str] = {}
    if torch.Tag.pointwise in function.tags or name in _ELEMENTWISE:
        return lambda _, x: whole[first.ndim - x.ndim :]
    if name in ("_softmax", "_log_softmax", "_safe_softmax", "cat"):
        return lambda _, x: whole.replace(whole[a["dim"]], ".") if x.ndim == first.ndim else ""
    if name in ("mm", "bmm", "addmm", "baddbmm"):
        first_name, second_name = list(a)[name.endswith(("addmm", "addbmm")) :][:2]
        table = {first_name: "bmk", second_name: "bkn"}
        return lambda key, x: table.get(key, "bmn")[3 - x.ndim :]
    if name == "convolution":
        plain = a["groups"] == 1 and not a["transposed"]
        table = (
            {"input": "nc", "weight": "oc", "bias": "o", "": "no"}
            if plain
            else {"input": "n", "": "n"}
        )
    elif name == "native_layer_norm":
        table = dict.fromkeys(("input", ""), whole[: -len(a["normalized_shape"])])
    elif "batch_norm" in name and "backward" not in name:
        return lambda _, x: "c" if x.ndim == 1 else ".c"
    elif ATTENTION.fullmatch(name):
        return lambda _, x: ("b" + "h" * (a["query"].shape[1] == a["key"].shape[1])) * (x.ndim == 4)
    elif name == "embedding":
        table = {"weight": ".d", "indices": whole[:-1], "": whole[:-1] + "d"}
    elif is_large_mean(name, a):
        table = {"self": "n", "target": "n"}
    elif re.fullmatch(r"_?(adaptive_)?(max|avg)_pool2d.*", name) and first.ndim == 4:
        return lambda _, x: "nc"
    return (lambda key, _: table.get(key, "")) if table else None
