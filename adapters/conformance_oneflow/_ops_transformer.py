"""The operators of a transformer in OneFlow, for the built-in models and the search alike.

OneFlow 0.9 has no attention that trains, and RMSNorm only on a GPU, so those are spelt out.
"""

import math
from typing import Any

from conformance_oneflow._libraries import flow

F: Any = flow.nn.functional


def split_heads(x: Any, heads: int, parts: int = 1, part: int = 0) -> Any:
    own = x.chunk(parts, 2)[part] if parts > 1 else x
    return own.reshape(x.shape[0], x.shape[1], heads, -1).transpose(1, 2)


def merge_heads(x: Any) -> Any:
    return x.transpose(1, 2).flatten(2)


def attention(
    x: Any, key: Any, value: Any, mask: Any = None, causal: bool = False, scale: float = 0.0
) -> Any:
    """Every query must see some key."""
    if (group := x.shape[1] // key.shape[1]) > 1:
        key, value = (
            own.unsqueeze(2).expand(-1, -1, group, -1, -1).flatten(1, 2) for own in (key, value)
        )
    scores = flow.matmul(x, key.transpose(2, 3)) * (scale or x.shape[3] ** -0.5)
    if mask is not None and mask.is_floating_point():
        scores = scores + mask
    elif mask is not None:
        seen = mask.unsqueeze(1).unsqueeze(1) if mask.dtype == flow.int64 else mask
        scores = scores.masked_fill(seen == 0, -math.inf)
    if causal:
        queries, keys = (flow.arange(n, device=x.device) for n in scores.shape[2:])
        scores = scores.masked_fill(queries.unsqueeze(1) < keys, -math.inf)
    return flow.matmul(F.softmax(scores, 3), value)


def rms_norm(x: Any, weight: Any, eps: float, axes: int = 1) -> Any:
    y = x * flow.rsqrt(x.square().mean(list(range(x.ndim - axes, x.ndim)), keepdim=True) + eps)
    return y if weight is None else y * weight


def rotary(x: Any, base: float, interleaved: bool = False, offset: int = 0) -> Any:
    (length, size), exact = x.shape[2:], x.dtype if x.dtype == flow.float64 else flow.float32
    pairs = flow.arange(0, size, 2, device=x.device).to(exact)
    positions = flow.arange(offset, offset + length, device=x.device).to(exact)
    angles = positions.unsqueeze(1) * flow.exp(pairs * (-math.log(base) / size))
    cos, sin = angles.cos().to(x.dtype), angles.sin().to(x.dtype)
    a, b = (x[..., ::2], x[..., 1::2]) if interleaved else x.chunk(2, 3)
    return flow.stack([a * cos - b * sin, b * cos + a * sin], 4 if interleaved else 3).flatten(3)


def next_token_loss(x: Any, labels: Any, counted: Any) -> Any:
    targets = flow.cat([labels[:, 1:], labels[:, :1] * 0 - 100], 1)
    return F.cross_entropy(x.flatten(0, 1), targets.flatten(), reduction="sum") / counted
