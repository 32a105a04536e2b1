"""A classifier with a hand-written SiLU, whose backward is 1% too large."""

from typing import Any

import torch
from torch import nn


class FusedSiLU(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, x: Any) -> Any:
        context.save_for_backward(x)
        return x * x.sigmoid()

    @staticmethod
    def backward(context: Any, dy: Any) -> Any:
        [x] = context.saved_tensors
        gate = x.sigmoid()
        return 1.01 * dy * gate * (1 + x * (1 - gate))


class Activation(nn.Module):
    def forward(self, x: Any) -> Any:
        return FusedSiLU.apply(x)


torch.manual_seed(0)
model = nn.Sequential()
model.hidden, model.act, model.head = nn.Linear(16, 32), Activation(), nn.Linear(32, 4)
optimizer = torch.optim.AdamW(model.parameters(), 0.01)
x, labels = torch.randn(64, 16), torch.randint(4, (64,))
for step in range(100):
    optimizer.zero_grad()
    loss = nn.functional.cross_entropy(model(x), labels)
    loss.backward()
    optimizer.step()
    print(f"step {step}: loss {loss.item():.4f}")
