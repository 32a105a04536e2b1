"""What the audit knows of each ATen operator: its equation, its axes and its traits."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

from conformance_torch._audit import equations
from conformance_torch._audit.alone import Table
from conformance_torch._audit.attention import ATTENTIONS
from conformance_torch._audit.equations import Equation
from conformance_torch._audit.equivalents import is_large_mean

_LETTERS = "abcdefghijklmnop"
_STATISTICS = "running_mean", "running_var"
TF32_DEVICES = ("cuda",)
Axes = Callable[[Table, Any, str, Any], str]
"""From the arguments, the first output, and one tensor with its argument's name (empty for an
output) to that tensor's letters, as `Observed.axes` has them."""


@dataclass(frozen=True, kw_only=True)
class Entry:
    kind: str = ""
    """Where torch's tags do not tell: "operator", "reshape", or "other" for no arithmetic."""
    equation: Callable[[Table], Equation | None] = lambda _: None
    axes: Axes | None = None
    linear: Callable[[Table], str] = lambda _: ""
    """As `Observed.linear`."""
    is_linear: bool = False
    """No gradient depends on the values of its float inputs."""
    is_product: bool = False
    """No input's gradient depends on that input's own values."""
    has_kinks: bool = False
    writes: tuple[str, ...] = ()
    """The arguments that it writes to, where its schema does not say so."""
    overwrites: bool = False
    """It does not read what it writes to."""
    judged: int | None = None
    """So many outputs. The others are kept for backward, may be partly unwritten, and are judged
    through it."""
    running_sum: bool | tuple[str, ...] = False
    saturates: bool = False
    resizes: bool = False
    approximates: bool = False
    tf32: str = ""
    """Whose setting lets it use TF32 on CUDA: "matmul", "conv" or "rnn"."""


def _elementwise(_: Table, first: Any, __: str, x: Any) -> str:
    return _LETTERS[first.ndim - x.ndim : first.ndim]


def _but_one_axis(a: Table, first: Any, _: str, x: Any) -> str:
    whole = _LETTERS[: first.ndim]
    return whole.replace(whole[a["dim"]], ".") if x.ndim == first.ndim else ""


def _product(left: str, right: str) -> Axes:
    return lambda _, __, key, x: {left: "bmk", right: "bkn"}.get(key, "bmn")[3 - x.ndim :]


def _convolution(a: Table, _: Any, key: str, __: Any) -> str:
    if a["groups"] == 1 and not a["transposed"]:
        return {"input": "nc", "weight": "oc", "bias": "o", "": "no"}[key]
    return "n" if key in ("input", "") else ""


def _rows(a: Table, first: Any, key: str, _: Any) -> str:
    return _LETTERS[: first.ndim - len(a["normalized_shape"])] if key in ("input", "") else ""


def _channels(_: Table, __: Any, ___: str, x: Any) -> str:
    return "c" if x.ndim == 1 else ".c"


def _planes(_: Table, first: Any, __: str, ___: Any) -> str:
    return "nc" if first.ndim == 4 else ""


def _heads(a: Table, _: Any, __: str, x: Any) -> str:
    """A single head of keys that all share is not cut, and then neither are the queries'."""
    if x.ndim != 4:
        return ""
    return "bh" if a["key"].shape[1] > 1 or a["query"].shape[1] == 1 else "b"


def _kept_axes(a: Table, first: Any, key: str, _: Any) -> str:
    """Of a reduction."""
    rank = a["self"].ndim
    reduced = {axis % max(rank, 1) for axis in a.get("dim") or range(rank)}
    letters = ["." if i in reduced else x for i, x in enumerate(_LETTERS[:rank])]
    return "".join(x for x in letters if key or first.ndim == rank or x != ".")


def _other_axes(a: Table, first: Any, key: str, x: Any) -> str:
    """Of a call that takes a part along one axis."""
    whole = _LETTERS[: a["self"].ndim]
    return whole.replace(whole[a["dim"]], "." if key or first.ndim == a["self"].ndim else "")


def _with_bias(a: Table) -> str:
    """A checksum over columns needs a bias that has them."""
    columns = a["mat2" if "mat2" in a else "batch2"].shape[-1:]
    return "nk" if a["self"].shape[-1:] == columns else "k"


def _embedding(_: Table, first: Any, key: str, __: Any) -> str:
    rows = _LETTERS[: first.ndim - 1]
    return {"weight": ".z", "indices": rows, "": f"{rows}z"}[key]


def _likelihood(a: Table, _: Any, key: str, __: Any) -> str:
    return "n" if key in ("self", "target") and is_large_mean("nll_loss_forward", a) else ""


def _all(names: str, entry: Entry) -> dict[str, Entry]:
    return dict.fromkeys(names.split(), entry)


def _product_of(left: str, right: str, **traits: Any) -> Entry:
    return Entry(axes=_product(left, right), is_product=True, tf32="matmul", **traits)


def _softmax(kind: str) -> Entry:
    return Entry(equation=partial(equations.softmax, kind), axes=_but_one_axis, saturates=True)


def _resizing(method: str) -> Entry:
    return Entry(equation=partial(equations.resizing, method), axes=_planes, resizes=True)


def _reduction(function: str, running_sum: bool = False) -> Entry:
    equation, is_linear = partial(equations.reduction, function), function in ("sum", "mean")
    return Entry(equation=equation, axes=_kept_axes, is_linear=is_linear, running_sum=running_sum)


ENTRIES = {
    **_all(
        "empty empty_like empty_permuted empty_strided new_empty new_empty_strided zeros "
        "zeros_like new_zeros ones ones_like new_ones full full_like new_full resize_ resize_as "
        "resize_as_ resize_as_sparse resize_as_sparse_ set_ set_data lift_fresh lift_fresh_copy "
        "as_strided pin_memory _pin_memory record_stream _local_scalar_dense equal allclose _nnz "
        "is_coalesced is_contiguous is_nonzero is_pinned is_same_size is_set_to sym_is_contiguous "
        "sym_constrain_range sym_constrain_range_for_size sym_numel sym_size sym_storage_offset "
        "sym_stride _assert_async _assert_scalar _assert_tensor_metadata _linalg_check_errors "
        "_amp_foreach_non_finite_check_and_unscale _amp_foreach_non_finite_check_and_unscale_ "
        "_amp_update_scale _amp_update_scale_ _fused_sdp_choice _cudnn_init_dropout_state "
        "_cudnn_rnn_flatten_weight _use_cudnn_ctc_loss _use_cudnn_rnn_flatten_weight",
        Entry(kind="other"),
    ),
    **_all(
        "view _unsafe_view view_as_complex view_as_real _reshape_alias alias detach permute t "
        "transpose squeeze unsqueeze",
        Entry(kind="reshape"),
    ),
    **_all(
        "_cudnn_attention_backward _scaled_dot_product_cudnn_attention_backward "
        "_scaled_dot_product_efficient_attention_backward",
        Entry(kind="operator"),
    ),
    **_all("relu relu_", Entry(equation=lambda _: ("relu", {}, ["self"]), has_kinks=True)),
    **_all(
        "abs amax amin max min maximum minimum clamp clamp_ clamp_min clamp_min_ clamp_max where "
        "clamp_max_ hardtanh hardtanh_ hardswish hardswish_ hardsigmoid hardsigmoid_ leaky_relu "
        "leaky_relu_ _prelu_kernel threshold threshold_ hardshrink softshrink sort topk median "
        "gt ge lt le max_pool3d_with_indices adaptive_max_pool3d smooth_l1_loss huber_loss",
        Entry(has_kinks=True),
    ),
    **_all("sub sub_ neg constant_pad_nd", Entry(is_linear=True)),
    **_all("slice select", Entry(axes=_other_axes)),
    **_all("add add_", Entry(equation=equations.addition, is_linear=True)),
    "gather": Entry(equation=equations.gather),
    "index_select": Entry(
        equation=lambda a: equations.taken(a["self"], a["dim"], a["index"], "index")
    ),
    "index": Entry(equation=equations.index),
    "unfold": Entry(equation=equations.sliding_window),
    "im2col": Entry(equation=equations.columns),
    **_all("scatter scatter_", Entry(equation=partial(equations.scatter, False))),
    **_all(
        "scatter_add scatter_add_",
        Entry(equation=partial(equations.scatter, True), running_sum=True),
    ),
    **_all(
        "_to_copy clone masked_fill_",
        Entry(axes=_elementwise, is_linear=True),
    ),
    **_all("copy_ fill_ zero_", Entry(axes=_elementwise, is_linear=True, overwrites=True)),
    "_foreach_copy_": Entry(overwrites=True),
    "gelu": Entry(equation=equations.gelu, saturates=True),
    "silu": Entry(equation=lambda _: ("silu", {}, ["self"])),
    **_all(
        "tanh tanh_ sigmoid sigmoid_ elu elu_ celu celu_ expm1 expm1_",
        Entry(saturates=True),
    ),
    "native_dropout": Entry(kind="operator", axes=_elementwise, judged=1),
    "cat": Entry(axes=_but_one_axis, is_linear=True),
    "_softmax": _softmax("softmax"),
    "_log_softmax": _softmax("log_softmax"),
    "_safe_softmax": Entry(axes=_but_one_axis, saturates=True),
    **_all(
        "mm bmm", _product_of("self", "mat2", equation=equations.product, linear=lambda _: "nk")
    ),
    "addmm": _product_of("mat1", "mat2", equation=equations.addmm, linear=_with_bias),
    "baddbmm": _product_of("batch1", "batch2", linear=_with_bias),
    **_all("_scaled_mm _scaled_mm_v2", Entry(is_product=True)),
    **_all("mul mul_", Entry(is_product=True)),
    **_all(
        "mv addmv addmv_ addmm_ baddbmm_ addbmm addbmm_ _grouped_mm _addmm_activation "
        "_cdist_forward _euclidean_dist _trilinear",
        Entry(tf32="matmul"),
    ),
    "convolution": Entry(
        equation=equations.convolution,
        axes=_convolution,
        linear=lambda _: "oc",
        is_product=True,
        tf32="conv",
    ),
    **_all(
        "convolution_backward _convolution cudnn_convolution cudnn_convolution_transpose "
        "cudnn_convolution_relu cudnn_convolution_add_relu conv_tbc",
        Entry(tf32="conv"),
    ),
    **_all(
        "mkldnn_rnn_layer miopen_rnn _lstm_mps",
        Entry(kind="operator", judged=3),
    ),
    "_thnn_fused_lstm_cell": Entry(judged=2, saturates=True),
    "_thnn_fused_gru_cell": Entry(judged=1, saturates=True),
    "_cudnn_rnn": Entry(kind="operator", judged=3, tf32="rnn"),
    "_cudnn_rnn_backward": Entry(tf32="rnn"),
    "native_layer_norm": Entry(
        equation=equations.layer_norm, axes=_rows, judged=1, running_sum=("weight", "bias")
    ),
    "_fused_rms_norm": Entry(equation=equations.rms_norm, axes=_rows, judged=1),
    "native_group_norm": Entry(equation=equations.group_norm, judged=1),
    "native_batch_norm": Entry(
        equation=equations.batch_norm, axes=_channels, judged=1, writes=_STATISTICS
    ),
    **_all(
        "cudnn_batch_norm miopen_batch_norm", Entry(axes=_channels, judged=1, writes=_STATISTICS)
    ),
    **_all(
        "batch_norm_gather_stats batch_norm_gather_stats_with_counts batch_norm_update_stats",
        Entry(writes=_STATISTICS),
    ),
    **_all(
        "_native_batch_norm_legit _batch_norm_with_update "
        "_native_batch_norm_legit_no_training _native_batch_norm_legit_functional "
        "_batch_norm_no_update",
        Entry(axes=_channels, judged=1),
    ),
    **dict.fromkeys(
        ATTENTIONS, Entry(kind="operator", equation=equations.attention, axes=_heads, judged=1)
    ),
    "embedding": Entry(equation=equations.embedding, axes=_embedding, running_sum=True),
    **_all("_embedding_bag _embedding_bag_forward_only", Entry(judged=1, running_sum=True)),
    "nll_loss_forward": Entry(equation=equations.likelihood, axes=_likelihood, judged=1),
    **_all(
        "nll_loss2d_forward _ctc_loss _cudnn_ctc_loss log_sigmoid_forward _weight_norm_interface "
        "multilabel_margin_loss_forward rrelu_with_noise rrelu_with_noise_ "
        "rrelu_with_noise_functional fake_quantize_per_tensor_affine_cachemask "
        "fake_quantize_per_channel_affine_cachemask _native_multi_head_attention "
        "_fake_quantize_per_tensor_affine_cachemask_tensor_qparams _flash_attention_forward "
        "_efficient_attention_forward _cudnn_attention_forward _fused_moving_avg_obs_fq_helper",
        Entry(kind="operator", judged=1),
    ),
    "avg_pool2d": Entry(equation=equations.average_pool, axes=_planes),
    "_adaptive_avg_pool2d": Entry(
        equation=partial(equations.adaptive_pool, "average_pool"), axes=_planes
    ),
    "max_pool2d_with_indices": Entry(equation=equations.max_pool, axes=_planes, has_kinks=True),
    "adaptive_max_pool2d": Entry(
        equation=partial(equations.adaptive_pool, "adaptive_max_pool"), axes=_planes, has_kinks=True
    ),
    **{f"upsample_{x}2d": _resizing(x) for x in ("nearest", "bilinear", "bicubic")},
    **_all(
        "upsample_linear1d upsample_trilinear3d _upsample_bilinear2d_aa _upsample_bicubic2d_aa "
        "_upsample_lanczos2d_aa",
        Entry(axes=_planes, resizes=True),
    ),
    **_all("grid_sampler_2d grid_sampler_3d cudnn_grid_sampler", Entry(resizes=True)),
    **_all("_dirichlet_grad _standard_gamma_grad", Entry(approximates=True)),
    **{x: _reduction(x) for x in ("sum", "mean", "var", "std", "logsumexp")},
    "linalg_vector_norm": _reduction("norm", running_sum=True),
    "cumsum": Entry(equation=equations.running_sum, running_sum=True),
    **_all(
        "norm _foreach_norm dot vdot cumsum_ index_add index_add_ index_put index_put_ "
        "scatter_reduce scatter_reduce_ embedding_dense_backward "
        "_embedding_bag_backward _embedding_bag_dense_backward",
        Entry(running_sum=True),
    ),
}
_PLAIN = Entry()


def entry_of(function: Any) -> Entry:
    name = function.overloadpacket.__name__
    return ENTRIES.get(name, _PLAIN) if function.namespace == "aten" else _PLAIN


def axes_of(function: Any) -> Axes | None:
    return _elementwise if torch.Tag.pointwise in function.tags else entry_of(function).axes


def in_tf32(function: Any, tensor: Any) -> bool:
    setting = entry_of(function).tf32
    if not setting or tensor.device.type not in TF32_DEVICES or tensor.dtype != torch.float32:
        return False
    backend = torch.backends.cuda if setting == "matmul" else torch.backends.cudnn
    return bool(getattr(backend, setting).fp32_precision == "tf32")
