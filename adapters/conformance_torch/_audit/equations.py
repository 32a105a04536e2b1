"""From an ATen call's arguments to its equation in the operator table, where that has one."""

from typing import Any

import torch

from conformance_torch._audit.alone import Table
from conformance_torch._audit.equivalents import LARGE

Equation = tuple[str, Table, list[str]]
"""The table's name and options, and ATen's names for its arguments."""
_AFFINE = ["input", "weight", "bias"]


def _pair(values: Any) -> tuple[int, ...]:
    return (values, values) if isinstance(values, int) else (*values, *values)[:2]


def gelu(a: Table) -> Equation:
    return "gelu", {"approximate": a["approximate"]}, ["self"]


def softmax(kind: str, a: Table) -> Equation | None:
    return (kind, {"axis": a["dim"]}, ["self"]) if a["self"].ndim else None


def product(_: Table) -> Equation:
    return "matmul", {}, ["self", "mat2"]


def addmm(a: Table) -> Equation | None:
    is_linear = a["beta"] == a["alpha"] == 1 and a["self"].shape == a["mat2"].shape[1:]
    return ("addmm", {}, ["mat1", "mat2", "self"]) if is_linear else None


def convolution(a: Table) -> Equation | None:
    if a["input"].ndim != 4:
        return None
    options: Table = {k: _pair(a[k]) for k in ("stride", "padding", "dilation")}
    options["groups"] = a["groups"]
    if a["transposed"]:
        return "conv_transpose2d", options | {"output_padding": _pair(a["output_padding"])}, _AFFINE
    return "conv", options, _AFFINE


def layer_norm(a: Table) -> Equation:
    return "layer_norm", {"eps": a["eps"], "axes": len(a["normalized_shape"])}, _AFFINE


def rms_norm(a: Table) -> Equation:
    eps = torch.finfo(torch.float32).eps if a["eps"] is None else a["eps"]
    return "rms_norm", {"eps": eps, "axes": len(a["normalized_shape"])}, _AFFINE[:2]


def group_norm(a: Table) -> Equation:
    return "group_norm", {"eps": a["eps"], "groups": a["group"]}, _AFFINE


def batch_norm(a: Table) -> Equation | None:
    if (a["weight"] is None) != (a["bias"] is None):
        return None
    arguments = _AFFINE if a["training"] else [*_AFFINE, "running_mean", "running_var"]
    return "batch_norm", {"eps": a["eps"], "training": a["training"]}, arguments


def attention(a: Table) -> Equation | None:
    """The table holds all of a head's scores at once, and aligns a causal mask to the first key."""
    queries, keys = a["query"].shape[-2], a["key"].shape[-2]
    if a["dropout_p"] or queries * keys > LARGE or (a["is_causal"] and queries != keys):
        return None
    mask = "attn_mask" if "attn_mask" in a else "attn_bias"
    options = {"causal": a["is_causal"], "scale": a["scale"] or 0.0}
    return "attention", options, ["query", "key", "value", mask]


def embedding(a: Table) -> Equation | None:
    options = {"padding_index": a["padding_idx"]}
    return None if a["scale_grad_by_freq"] else ("embedding", options, ["indices", "weight"])


def likelihood(a: Table) -> Equation | None:
    if a["self"].ndim != 2 or a["self"].numel() > LARGE:
        return None
    options = {"reduction": ("none", "mean", "sum")[a["reduction"]]}
    return "nll_loss", options | {"ignore_index": a["ignore_index"]}, ["self", "target", "weight"]


def average_pool(a: Table) -> Equation | None:
    options = {
        "kernel": _pair(a["kernel_size"]),
        "stride": _pair(a["stride"] or a["kernel_size"]),
        "padding": _pair(a["padding"]),
        "ceil_mode": a["ceil_mode"],
        "count_padding": a["count_include_pad"],
        "divisor": a["divisor_override"] or 0,
    }
    return ("avg_pool", options, ["self"]) if a["self"].ndim == 4 else None


def max_pool(a: Table) -> Equation | None:
    options: Table = {k: _pair(a[k]) for k in ("padding", "dilation")}
    options |= {"kernel": _pair(a["kernel_size"]), "stride": _pair(a["stride"] or a["kernel_size"])}
    options["ceil_mode"] = a["ceil_mode"]
    return ("max_pool", options, ["self"]) if a["self"].ndim == 4 else None


def adaptive_pool(kind: str, a: Table) -> Equation | None:
    options = {"output": _pair(a["output_size"])}
    return (kind, options, ["self"]) if a["self"].ndim == 4 else None


def resizing(method: str, a: Table) -> Equation | None:
    """The table's step is in / out. Elsewhere than at whole multiples, rounding decides which
    element is the nearest."""
    if "self" not in a:
        return None
    plane, size = a["self"].shape[2:], tuple(a["output_size"])
    axes = list(zip(plane, size, (a["scales_h"], a["scales_w"]), strict=True))
    if any(factor and before * factor != after for before, after, factor in axes):
        return None
    if method == "nearest" and any(after / before not in (1, 2, 4, 8) for before, after, _ in axes):
        return None
    options = {"method": method, "align_corners": a.get("align_corners", False), "size": size}
    return "interpolate", options, ["self"]


def reduction(function: str, a: Table) -> Equation | None:
    """A norm's or a deviation's gradient at zero is the framework's to choose."""
    x, correction = a["self"], a.get("correction", 0)
    correction = 1 if correction is None else correction
    if not x.ndim or not x.is_floating_point() or a.get("ord", 2) != 2 or correction not in (0, 1):
        return None
    if function in ("norm", "std", "logsumexp") and x.requires_grad:
        return None
    axes = tuple(sorted(axis % x.ndim for axis in a.get("dim") or range(x.ndim)))
    options = {"function": function, "axes": axes, "keep": a.get("keepdim", False)}
    return "reduction", options | {"unbiased": bool(correction)}, ["self"]


def running_sum(a: Table) -> Equation | None:
    x = a["self"]
    return ("cumsum", {"axis": a["dim"]}, ["self"]) if x.ndim and x.is_floating_point() else None


def _are_floats(*values: Any) -> bool:
    return all(torch.is_tensor(x) and x.is_floating_point() and x.ndim for x in values)


def addition(a: Table) -> Equation | None:
    is_plain = a.get("alpha") == 1 and _are_floats(a["self"], a["other"])
    return ("add", {}, ["self", "other"]) if is_plain else None


def _covers_other_axes(a: Table) -> bool:
    """ATen lets the indices be shorter along them, and the table does not."""
    shapes = [list(a[x].shape) for x in ("self", "index")]
    if not shapes[0] or len(shapes[0]) != len(shapes[1]):
        return False
    shapes[1][a["dim"]] = shapes[0][a["dim"]]
    return shapes[0] == shapes[1]


def gather(a: Table) -> Equation | None:
    return ("gather", {"axis": a["dim"]}, ["self", "index"]) if _covers_other_axes(a) else None


def scatter(accumulate: bool, a: Table) -> Equation | None:
    """Of several elements that are put at one index, any may be the one that stays."""
    source, places = a.get("src"), a["index"]
    if "reduce" in a or getattr(source, "shape", None) != places.shape or not _covers_other_axes(a):
        return None
    if not accumulate and not places.sort(a["dim"]).values.diff(dim=a["dim"]).all():
        return None
    return "scatter", {"axis": a["dim"], "accumulate": accumulate}, ["self", "src", "index"]


def taken(x: Any, axis: int, places: Any, name: str) -> Equation | None:
    is_plain = x.ndim and places.ndim and places.dtype in (torch.int32, torch.int64)
    return ("index", {"form": "take", "axis": axis}, ["self", name]) if is_plain else None


def index(a: Table) -> Equation | None:
    """The table has one tensor of indices."""
    given = [(axis, x) for axis, x in enumerate(a["indices"]) if x is not None]
    return taken(a["self"], *given[0], "indices") if len(given) == 1 else None


def sliding_window(a: Table) -> Equation | None:
    if not (rank := a["self"].ndim):
        return None
    options = {"axis": a["dimension"] % rank, "window": a["size"], "step": a["step"]}
    return "sliding_window", options, ["self"]


def columns(a: Table) -> Equation | None:
    options = {k: _pair(a[k]) for k in ("stride", "padding", "dilation")}
    options["kernel"] = _pair(a["kernel_size"])
    return ("unfold", options, ["self"]) if a["self"].ndim == 4 else None
