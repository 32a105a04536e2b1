"""The operators of a transformer in PyTorch, for the built-in models and the search alike."""

from typing import Any

import torch
import torch.nn.functional as F


def addmm(x: Any, weight: Any, bias: Any) -> Any:
    return torch.addmm(bias, x.flatten(0, -2), weight).unflatten(0, x.shape[:-1])


def split_heads(x: Any, heads: int, parts: int = 1, part: int = 0) -> Any:
    return x.chunk(parts, -1)[part].unflatten(-1, (heads, -1)).transpose(1, 2)


def merge_heads(x: Any) -> Any:
    return x.transpose(1, 2).flatten(2)


def attention(
    x: Any, key: Any, value: Any, mask: Any = None, causal: bool = False, scale: float = 0.0
) -> Any:
    if mask is not None and mask.dtype == torch.int64:
        mask = mask[:, None, None] != 0
    # It takes a mask or `is_causal`, not both.
    if mask is not None and causal:
        past = torch.ones(x.shape[2], key.shape[2], dtype=torch.bool, device=x.device).tril()
        mask = mask & past if mask.dtype == torch.bool else mask.masked_fill(~past, -torch.inf)
    options = {"scale": scale or None, "enable_gqa": x.shape[1] != key.shape[1]}
    return F.scaled_dot_product_attention(
        x, key, value, mask, 0.0, causal and mask is None, **options
    )


def rotary(x: Any, base: float, interleaved: bool = False, offset: int = 0) -> Any:
    (length, size), exact = x.shape[2:], torch.promote_types(x.dtype, torch.float32)
    frequencies = base ** (-torch.arange(0, size, 2, dtype=exact, device=x.device) / size)
    angles = (
        torch.arange(offset, offset + length, dtype=exact, device=x.device)[:, None] * frequencies
    )
    cos, sin = angles.cos().to(x.dtype), angles.sin().to(x.dtype)
    a, b = (x[..., ::2], x[..., 1::2]) if interleaved else x.chunk(2, -1)
    return torch.stack([a * cos - b * sin, b * cos + a * sin], -1 if interleaved else -2).flatten(3)


def next_token_loss(x: Any, labels: Any, counted: Any) -> Any:
    targets = F.pad(labels[:, 1:], (0, 1), value=-100)
    return F.cross_entropy(x.flatten(0, 1), targets.flatten(), reduction="sum") / counted
