"""Trains through one Paddle function, and prints each loss exactly.

python paddle_calls.py NAME [static | sot | prim]
"""

import sys
from collections.abc import Callable
from typing import Any

import paddle
import paddle.nn.functional as F
from paddle import nn

paddle.seed(int(sys.argv[-1]) if sys.argv[-1].isdigit() else 0)
LABELS, MASK = paddle.randint(0, 8, [4, 6, 8]), paddle.rand([4, 1, 6, 6]) > 0.3
MASK[..., 0] = True
PADDED = paddle.where(LABELS < 2, paddle.full_like(LABELS, -100), LABELS)
GAINS = paddle.rand([8]) + 0.5


def frozen(layer: Any) -> Any:
    layer.weight.set_value(GAINS)
    layer.weight.stop_gradient = layer.bias.stop_gradient = True
    return layer


def frozen_bias(layer: Any) -> Any:
    layer.bias.stop_gradient = True
    return layer


def assigned(x: Any) -> Any:
    y = x * 2
    y[:, 1:3] = x[:, :2].tanh()
    y[0] = 0.5
    return y


def in_place(x: Any) -> Any:
    y = x + 1
    y += x.sin()
    return F.relu_(y.scale_(0.5))


def written_after_reshape(x: Any) -> Any:
    whole = x.sin()
    rows = whole.reshape([4, -1])
    whole[:, 2] = 1.0
    return rows * 3


def written_through_slice(x: Any) -> Any:
    whole = x.sin()
    part = whole[1]
    part[0] = 0.0
    return whole * 3


def scattered(x: Any) -> Any:
    places = paddle.arange(3).tile([4, 6, 8, 1]) * 2
    return paddle.put_along_axis(x, places, x[..., 5:].exp(), 3)


# Each takes a tensor of [4, 6, 8, 8].
RIGHT: dict[str, Callable[[], Any]] = {
    "conv": lambda: nn.Conv2D(6, 4, 3, 2, 1, groups=2),
    "conv_same": lambda: nn.Conv2D(6, 4, 2, padding="SAME"),
    "conv_last": lambda: nn.Conv2D(8, 4, 3, padding=1, data_format="NHWC"),
    "conv_reflect": lambda: nn.Conv2D(6, 4, 3, padding=1, padding_mode="reflect"),
    "conv_transpose": lambda: nn.Conv2DTranspose(6, 4, 3, 2, 1, 1),
    "conv1d": lambda: nn.Sequential(nn.Flatten(2), nn.Conv1D(6, 4, 3)),
    "batch_norm": lambda: nn.BatchNorm2D(6),
    "batch_norm_last": lambda: nn.BatchNorm2D(8, data_format="NHWC"),
    "batch_norm_frozen": lambda: nn.BatchNorm2D(6, use_global_stats=True),
    "batch_norm_old": lambda: nn.BatchNorm(6, act="relu"),
    "group_norm": lambda: nn.GroupNorm(2, 6),
    "instance_norm": lambda: nn.InstanceNorm2D(6),
    "layer_norm": lambda: nn.LayerNorm([8, 8]),
    "local_norm": lambda: nn.LocalResponseNorm(3),
    "weight_norm": lambda: nn.utils.weight_norm(nn.Linear(8, 8)),
    "spectral_norm": lambda: nn.utils.spectral_norm(nn.Linear(8, 8)),
    "max_pool": lambda: nn.Sequential(nn.ReLU(), nn.MaxPool2D(3, 2, 1)),
    "avg_pool": lambda: nn.AvgPool2D(3, 2, 1, exclusive=False),
    "adaptive_pools": lambda: nn.Sequential(nn.AdaptiveAvgPool2D(5), nn.AdaptiveMaxPool2D(3)),
    "bilinear": lambda: nn.Upsample(size=[11, 5], mode="bilinear"),
    "bicubic": lambda: nn.Upsample(scale_factor=2, mode="bicubic", align_corners=True),
    "nearest": lambda: nn.Upsample(scale_factor=2),
    "pixel_shuffle": lambda: nn.Sequential(nn.PixelUnshuffle(2), nn.PixelShuffle(2)),
    "dropout": lambda: nn.Sequential(nn.Dropout(0.3), nn.Dropout2D(0.2), nn.AlphaDropout(0.1)),
    "activations": lambda: nn.Sequential(
        *(nn.PReLU(), nn.Silu(), nn.Mish(), nn.ELU(), nn.Hardswish(), nn.Softplus()),
        *(nn.GELU(True), nn.SELU(), nn.Tanhshrink(), nn.LeakyReLU(), nn.LogSigmoid()),
    ),
    "rrelu": lambda: nn.RReLU(),
    "gru": lambda: nn.Sequential(nn.Flatten(2), nn.GRU(64, 8, 2, "bidirect", dropout=0.2)),
    "cell": lambda: nn.Sequential(nn.Flatten(2), nn.RNN(nn.LSTMCell(64, 8))),
    "attention": lambda: lambda x: F.scaled_dot_product_attention(x, x.sin(), x.cos(), MASK),
    "causal": lambda: lambda x: F.scaled_dot_product_attention(x, x, x, is_causal=True),
    "masked_softmax": lambda: lambda x: F.log_softmax(x - 1e9 * (GAINS < 1).astype(x.dtype)).exp(),
    "loss": lambda: lambda x: F.cross_entropy(x, LABELS, reduction="none"),
    "loss_padded": lambda: lambda x: F.cross_entropy(x, PADDED),
    "loss_weighted": lambda: lambda x: F.cross_entropy(x, PADDED, GAINS),
    "loss_smoothed": lambda: lambda x: F.cross_entropy(x, LABELS, label_smoothing=0.1),
    "loss_soft": lambda: lambda x: F.cross_entropy(x, F.softmax(x.detach().sin()), soft_label=True),
    "other_losses": lambda: (
        lambda x: (
            F.binary_cross_entropy_with_logits(x, (x > 0.2).astype(x.dtype))
            + F.smooth_l1_loss(x, x.detach().sin())
            + F.kl_div(F.log_softmax(x), F.softmax(x.detach().cos()))
            + F.nll_loss(F.log_softmax(x).reshape([-1, 8]), LABELS.flatten())
        )
    ),
    "embedding": lambda: lambda x: F.embedding(LABELS, x.reshape([-1, 8]), padding_idx=1),
    "reductions": lambda: (
        lambda x: x.std(1) + x.logsumexp(1) + x.max(1) + x.norm(axis=1) + x.cumsum(1).tanh().prod(1)
    ),
    "sorting": lambda: lambda x: x.sort(1)[:, :2] + x.topk(2, 1)[0] + x.median(1, keepdim=True),
    "indexing": lambda: lambda x: x[LABELS[0, 0] % 4, :, 1:7:2].flatten()[:9] + x[x > 0].mean(),
    "moving": lambda: lambda x: paddle.concat(x.split(2, 1)[::-1], 1).roll(1, 2).flip(3).tril().T,
    "einsum": lambda: lambda x: paddle.einsum("bcij,bdjk->bcdik", x, x.sin()),
    "linalg": lambda: (
        lambda x: paddle.linalg.cholesky(x @ x.transpose([0, 1, 3, 2]) + paddle.eye(8))
    ),
    "spectrum": lambda: lambda x: paddle.fft.rfft(x).abs(),
    "grid_sample": lambda: lambda x: F.grid_sample(x, x[..., :2].tanh()),
    "patches": lambda: lambda x: F.unfold(F.pad(x, [1, 1, 1, 1], "replicate"), 3),
    "windows": lambda: lambda x: x.unfold(3, 4, 4),
    "normalize": lambda: (
        lambda x: F.normalize(x).clip(-0.5, 0.5) * F.cosine_similarity(x, x**2).mean()
    ),
    "noise": lambda: lambda x: x + 0.1 * paddle.randn(x.shape),
    "straight_through": lambda: lambda x: x + (x.round() - x).detach(),
    "assigned": lambda: assigned,
    "in_place": lambda: in_place,
    "scattered": lambda: scattered,
    "written_after_reshape": lambda: written_after_reshape,
    "written_through_slice": lambda: written_through_slice,
}
WRONG: dict[str, Callable[[], Any]] = {
    "overlapping_windows": lambda: lambda x: x.unfold(3, 4, 4).sum() + x.unfold(3, 4, 2),
    "frozen_layer_norm": lambda: frozen(nn.LayerNorm(8)),
    "bare_group_norm": lambda: nn.GroupNorm(2, 6, weight_attr=False, bias_attr=False),
    "frozen_batch_norm_bias": lambda: frozen_bias(nn.BatchNorm2D(6)),
    "dilated_same": lambda: nn.Conv2D(6, 4, 3, padding="SAME", dilation=2),
    "causal_and_mask": lambda: (
        lambda x: F.scaled_dot_product_attention(x, x, x, MASK, is_causal=True)
    ),
    "pool_divisor": lambda: nn.AvgPool2D(3, 2, 1, divisor_override=4),
    "pool_extra_window": lambda: nn.AvgPool2D(3, 3, 1, ceil_mode=True, exclusive=False),
    "one_pixel": lambda: nn.Upsample(size=[1, 4], mode="bilinear"),
    "smoothing_ignoring": lambda: (
        lambda x: F.cross_entropy(x, LABELS, None, 0, label_smoothing=0.1)
    ),
    "lerp_weight": lambda: lambda x: paddle.lerp(x, x.cos(), x.tanh()),
    "learnt_variance": lambda: lambda x: F.gaussian_nll_loss(x, x.detach().cos(), x.exp()),
    "overlapping_strides": lambda: lambda x: x.as_strided([30, 4], [2, 1]),
    "static_assigned": lambda: assigned,
    "static_written_after_reshape": lambda: written_after_reshape,
    "static_written_through_slice": lambda: written_through_slice,
    "prim_scattered": lambda: scattered,
    "very_negative_silu": lambda: lambda x: F.silu(x - 100 * (GAINS < 1).astype(x.dtype)),
}


class Model(nn.Layer):
    def __init__(self, body: Any) -> None:
        super().__init__()
        self.front, self.body = nn.Linear(5, 8), body

    def forward(self, x: Any) -> Any:
        y = self.body(self.front(x))
        return y[0] if isinstance(y, tuple) else y


name, mode = [*(x for x in sys.argv[1:] if not x.isdigit()), ""][:2]
mode = mode or next((x for x in ("static", "prim") if name.startswith(x)), "")
model = Model((RIGHT | WRONG)[name]())
if mode == "prim":
    paddle.base.core._set_prim_all_enabled(True)
if mode:
    model = paddle.jit.to_static(model, full_graph=mode != "sot")
optimizer = paddle.optimizer.SGD(0.01, parameters=model.parameters())
for step in range(3):
    y = model(paddle.randn([4, 6, 8, 5]))
    loss = (y - paddle.randn(y.shape)).square().mean()
    loss.backward()
    optimizer.step()
    optimizer.clear_grad()
    print(f"step {step} loss {loss.item().hex()}")
