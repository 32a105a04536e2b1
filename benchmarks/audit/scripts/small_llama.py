"""The model that `parallel.py` splits, and the words of its command line."""

import sys
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn

GIVEN = dict(word.partition("=")[::2] for word in sys.argv[1:])
BATCH, TOKENS, WORDS, WIDTH, HEAD, EXPERTS = 8, 8, 48, 32, 8, 4


def number(key: str, default: int = 1) -> int:
    return int(GIVEN.get(key, default))


def rotated(x: Any) -> Any:
    angles = torch.arange(x.shape[2])[:, None] * 0.1 ** (torch.arange(HEAD // 2) / 2)
    a, b = x.chunk(2, -1)
    turned = a * angles.cos() - b * angles.sin(), b * angles.cos() + a * angles.sin()
    return torch.cat(turned, -1).to(x.dtype)


class Attention(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.query = nn.Linear(WIDTH, WIDTH, bias=False)
        self.key, self.value = (nn.Linear(WIDTH, WIDTH // 2, bias=False) for _ in range(2))
        self.query_norm = nn.RMSNorm(HEAD) if "query_norm" in GIVEN else nn.Identity()
        self.out = nn.Linear(WIDTH, WIDTH, bias=False)

    def forward(self, x: Any) -> Any:
        layers = self.query, self.key, self.value
        q, k, v = (layer(x).unflatten(2, (-1, HEAD)).transpose(1, 2) for layer in layers)
        q, k = rotated(self.query_norm(q)), rotated(k)
        y = F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)
        return self.out(y.transpose(1, 2).flatten(2))


class Gated(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.gate, self.up = (nn.Linear(WIDTH, 2 * WIDTH, "biases" in GIVEN) for _ in range(2))
        self.down = nn.Linear(2 * WIDTH, WIDTH, "biases" in GIVEN)

    def forward(self, x: Any) -> Any:
        return self.down(F.silu(self.gate(x)) * self.up(x))


class Mixture(nn.Module):
    """Each token goes to one expert."""

    def __init__(self) -> None:
        super().__init__()
        self.router = nn.Linear(WIDTH, EXPERTS, bias=False)
        self.experts = nn.ModuleList(Gated() for _ in range(EXPERTS))

    def forward(self, x: Any) -> Any:
        weights, choices = self.router(x).flatten(0, 1).softmax(-1).max(-1)
        order = choices.argsort(stable=True)
        y = self.by_expert(x.flatten(0, 1)[order], choices.bincount(minlength=EXPERTS))
        return (y[order.argsort()] * weights[:, None]).view_as(x)

    def by_expert(self, rows: Any, counts: Any) -> Any:
        pairs = zip(self.experts, rows.split(counts.tolist()), strict=True)
        return torch.cat([expert(x) for expert, x in pairs])


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.first_norm, self.attention = nn.RMSNorm(WIDTH, 1e-6), Attention()
        self.second_norm = nn.RMSNorm(WIDTH, 1e-6)
        self.mlp = Mixture() if "experts" in GIVEN else Gated()

    def forward(self, x: Any) -> Any:
        x = x + self.attention(self.first_norm(x))
        return x + self.mlp(self.second_norm(x))


class Llama(nn.Module):
    """A pipeline's stage has None for the layers that it lacks."""

    def __init__(self) -> None:
        super().__init__()
        self.embed = nn.Embedding(WORDS, WIDTH, padding_idx=0)
        self.blocks = nn.ModuleList(Block() for _ in range(2))
        self.norm, self.head = nn.RMSNorm(WIDTH, 1e-6), nn.Linear(WIDTH, WORDS, bias=False)
        if "tied" in GIVEN:
            self.embed.weight = self.head.weight

    def forward(self, x: Any) -> Any:
        x = self.embed(x) if self.embed else x
        for block in self.blocks:
            x = block(x)
        return self.head(self.norm(x)) if self.head else x
