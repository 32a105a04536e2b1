"""The operators of a transformer in Paddle, for the built-in models and the search alike."""

from typing import Any

import paddle
import paddle.nn.functional as F


def split_heads(x: Any, heads: int, parts: int = 1, part: int = 0) -> Any:
    size = x.shape[2] // parts // heads
    own = x.split(parts, -1)[part] if parts > 1 else x
    return own.reshape([0, 0, heads, size]).transpose([0, 2, 1, 3])


def merge_heads(x: Any) -> Any:
    return x.transpose([0, 2, 1, 3]).flatten(2)


def attention(
    x: Any, key: Any, value: Any, mask: Any = None, causal: bool = False, scale: float = 0.0
) -> Any:
    if mask is not None and str(mask.dtype).lower().endswith("int64"):
        mask = mask.astype("bool").unsqueeze([1, 2])
    tensors = (own.transpose([0, 2, 1, 3]) for own in (x, key, value))
    options = {"scale": scale} if scale else {}
    y = F.scaled_dot_product_attention(*tensors, mask, 0.0, causal, **options)
    return y.transpose([0, 2, 1, 3])


def causal_attention(x: Any, key: Any, value: Any, mask: Any, causal: bool) -> Any:
    """One mask for both, since `is_causal` would drop the other."""
    past = paddle.tril(paddle.ones([x.shape[2]] * 2, "int64"), 0 if causal else x.shape[2])
    return attention(x, key, value, (mask.unsqueeze([1, 2]) * past).astype("bool"))


def rms_norm(x: Any, weight: Any, eps: float, axes: int = 1) -> Any:
    """Paddle has no kernel for it on a CPU, so its own models spell it out like this."""
    wide = x.astype("float32") if str(x.dtype).endswith("16") else x
    mean = wide.square().mean(list(range(-axes, 0)), keepdim=True)
    y = (wide * paddle.rsqrt(mean + eps)).astype(x.dtype)
    return y if weight is None else y * weight


def swiglu(x: Any, other: Any) -> Any:
    fused = getattr(paddle.incubate.nn.functional, "swiglu", None)
    return fused(x, other) if fused else F.silu(x) * other


def rotary(x: Any, base: float, interleaved: bool = False, offset: int = 0) -> Any:
    length, size = x.shape[2:]
    exact = "float32" if str(x.dtype).endswith("16") else x.dtype
    frequencies = paddle.pow(
        paddle.full([1], base, exact), -paddle.arange(0, size, 2, exact) / size
    )
    angles = paddle.arange(offset, offset + length, 1, exact).unsqueeze(1) * frequencies
    cos, sin = angles.cos().astype(x.dtype), angles.sin().astype(x.dtype)
    a, b = (x[..., ::2], x[..., 1::2]) if interleaved else x.split(2, -1)
    return paddle.stack([a * cos - b * sin, b * cos + a * sin], 4 if interleaved else 3).flatten(3)


def next_token_loss(x: Any, labels: Any, counted: Any) -> Any:
    targets = paddle.concat([labels[:, 1:], paddle.full_like(labels[:, :1], -100)], 1)
    return F.cross_entropy(x.flatten(0, 1), targets.flatten(), reduction="sum") / counted
