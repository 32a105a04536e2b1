"""What the audit knows of a function of Paddle's or OneFlow's, by its name in any module."""

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class Traits:
    draws: bool = False
    """Its results are no function of its inputs."""
    pointwise: bool = False
    product: bool = False
    """Autocast and TF32 shorten its operands."""
    running_sum: bool = False
    """On the CPU. This and the next are as in `Observed`."""
    saturates: bool = False
    resizes: bool = False
    symmetric: bool = False
    """It reads one triangle of its matrix, and has the gradient of a symmetric one."""
    drops: bool = False
    """It is a dropout, whose output shows its mask."""
    unrepeatable: str = ""
    """Why a float64 run would say nothing."""


def _all(names: str, traits: Traits) -> dict[str, Traits]:
    return dict.fromkeys(names.split(), traits)


def _in_ranks(*patterns: str) -> str:
    return " ".join(x.format(rank) for x in patterns for rank in (1, 2, 3))


_TRAITS = {
    **_all(
        "empty empty_like new_empty bernoulli binomial cauchy exponential gaussian geometric "
        "gaussian_inplace gaussian_random truncated_gaussian_random kaiming_normal kaiming_uniform "
        "log_normal multinomial normal orthogonal poisson rand rand_like randint randint_like "
        "randn randn_like random random_routing randperm standard_gamma standard_normal "
        "trunc_normal uniform uniform_inplace uniform_random xavier_normal xavier_uniform full_",
        Traits(draws=True),
    ),
    **_all(
        " ".join(
            f"__{x}{y}__" for x in ("", "r", "i") for y in ("add", "sub", "mul", "truediv", "pow")
        )
        + " __neg__ add subtract sub multiply mul divide div scale relu relu6 leaky_relu silu "
        "swish hardswish hardsigmoid hardtanh exp log sqrt rsqrt square abs pow where cast astype "
        "clone detach contiguous",
        Traits(pointwise=True),
    ),
    **_all("gelu sigmoid tanh elu celu selu expm1", Traits(pointwise=True, saturates=True)),
    **_all(
        "gelu_with_approximate fast_gelu quick_gelu fused_bias_add_gelu fused_fast_gelu_mul stanh "
        "tanh_shrink tanhshrink log_sigmoid logsigmoid sigmoid_grad tanh_grad softmax log_softmax "
        "fused_softmax_mask fused_softmax_mask_upper_triangle fused_scale_mask_softmax "
        "cross_entropy cross_entropy_with_softmax softmax_with_cross_entropy softmax_cross_entropy "
        "sparse_cross_entropy sparse_softmax_cross_entropy margin_cross_entropy hsigmoid_loss "
        "binary_cross_entropy binary_cross_entropy_loss binary_cross_entropy_with_logits "
        "binary_cross_entropy_with_logits_loss sigmoid_cross_entropy_with_logits "
        "sigmoid_focal_loss adaptive_log_softmax_with_loss",
        Traits(saturates=True),
    ),
    **_all(
        "linear bilinear matmul __matmul__ __rmatmul__ mm bmm addmm baddbmm batch_matmul einsum "
        "tensordot fused_matmul_bias _conv_nd depthwise_conv2d depthwise_conv2d_transpose "
        "deform_conv2d deformable_conv scaled_dot_product_attention flashmask_attention "
        "fused_attention memory_efficient_attention rnn cudnn_lstm lstm lstm_cell gru gru_cell "
        "rnn_relu rnn_relu_cell "
        + _in_ranks("conv{}d", "conv{}d_transpose", "conv_transpose{}d", "deconv{}d"),
        Traits(product=True),
    ),
    **_all("rnn_tanh rnn_tanh_cell", Traits(product=True, saturates=True)),
    **_all(
        "batch_norm normalization normalization_add_relu layer_norm layer_norm_affine group_norm "
        "instance_norm rms_norm rms_layer_norm local_response_norm spectral_norm norm normalize "
        "vector_norm matrix_norm frobenius_norm l1_norm squared_l2_norm renorm clip_by_norm "
        "embedding cumsum logcumsumexp nll_loss roi_pool psroi_pool segment_pool "
        + _in_ranks("pool{}d", "avg_pool{}d", "adaptive_avg_pool{}d", "lp_pool{}d"),
        Traits(running_sum=True),
    ),
    **_all(
        "interpolate upsample grid_sample grid_sampler upsample_linear_1d upsample_bilinear_2d "
        "upsample_bicubic_2d upsample_trilinear_3d " + _in_ranks("upsample_nearest_{}d"),
        Traits(resizes=True),
    ),
    **_all("cholesky eigh eigvalsh", Traits(symmetric=True)),
    "dropout": Traits(pointwise=True, drops=True),
    **_all(_in_ranks("dropout{}d"), Traits(drops=True)),
    "gumbel_softmax": Traits(unrepeatable="draws its noise anew in each precision"),
}
_PLAIN = Traits()


def traits_of(operator: str) -> Traits:
    """A function that works in place has those of the one that does not."""
    name = operator.rpartition(".")[2]
    return _TRAITS.get(name) or _TRAITS.get(name.removesuffix("_"), _PLAIN)
