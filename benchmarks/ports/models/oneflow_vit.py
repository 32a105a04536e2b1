"""timm's ViT in OneFlow, under other names."""

from typing import Any

import oneflow as flow
from oneflow import nn


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.before, self.packed = nn.LayerNorm(32, 1e-6), nn.Linear(32, 96)
        self.out, self.after = nn.Linear(32, 32), nn.LayerNorm(32, 1e-6)
        self.mlp = nn.Sequential(nn.Linear(32, 128), nn.GELU(), nn.Linear(128, 32))

    def forward(self, x: Any) -> Any:
        packed = self.packed(self.before(x)).reshape(x.shape[0], 17, 3, 4, 8)
        q, k, v = (packed[:, :, i].transpose(1, 2) for i in range(3))
        weights = flow.softmax(flow.matmul(q, k.transpose(2, 3)) / 8**0.5, -1)
        x = x + self.out(flow.matmul(weights, v).transpose(1, 2).flatten(2))
        return x + self.mlp(self.after(x))


class ViT(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.token = nn.Parameter(flow.zeros(1, 1, 32))
        self.positions = nn.Parameter(flow.zeros(1, 17, 32))
        self.patches, self.blocks = nn.Conv2d(3, 32, 10, 10), nn.Sequential(Block(), Block())
        self.norm, self.head = nn.LayerNorm(32, 1e-6), nn.Linear(32, 10)

    def forward(self, images: Any) -> Any:
        x = self.patches(images).flatten(2).transpose(1, 2)
        x = flow.cat([self.token.repeat(x.shape[0], 1, 1), x], 1) + self.positions
        return self.head(self.norm(self.blocks(x))[:, 0])


def sgd(model: Any) -> Any:
    optimizer = flow.optim.SGD(model.parameters(), 0.05, 0.9, weight_decay=1e-4)
    return optimizer, flow.optim.lr_scheduler.StepLR(optimizer, 30)
