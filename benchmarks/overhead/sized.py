"""A stack of DEPTH wide layers: as a factory for a port check, and as a script to audit."""

import os
from typing import Any

import torch
from torch import nn


def model() -> Any:
    depth = int(os.environ["DEPTH"])
    blocks = (
        nn.Sequential(nn.Linear(512, 512), nn.LayerNorm(512), nn.GELU()) for _ in range(depth)
    )
    return nn.Sequential(nn.AdaptiveAvgPool2d(2), nn.Flatten(), nn.Linear(12, 512), *blocks)


if __name__ == "__main__":
    optimizer = torch.optim.AdamW((own := model()).parameters())
    while True:
        optimizer.zero_grad()
        own(torch.randn(4, 3, 40, 40)).logsumexp(1).mean().backward()
        optimizer.step()
