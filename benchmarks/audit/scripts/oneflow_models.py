"""Trains a small OneFlow model on random data, and prints each loss exactly.

python oneflow_models.py convolutions|attention [OPTIMIZER] [graph]
"""

import sys
from typing import Any

import oneflow as flow
from oneflow import nn

import conformance_oneflow._libraries  # noqa: F401  It loads what OneFlow's wheel lacks.


class Residual(nn.Module):
    def __init__(self, *layers: Any) -> None:
        super().__init__()
        self.body = nn.Sequential(*layers)

    def forward(self, x: Any) -> Any:
        return x + self.body(x)


class Attention(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.inputs, self.output = nn.Linear(32, 96), nn.Linear(32, 32)

    def forward(self, x: Any) -> Any:
        q, k, v = (y.reshape(4, 12, 4, 8).transpose(1, 2) for y in self.inputs(x).chunk(3, -1))
        weights = flow.softmax(q @ k.transpose(2, 3) / 8**0.5, dim=-1)
        return self.output((weights @ v).transpose(1, 2).reshape(4, 12, 32))


class Training(nn.Graph):
    def __init__(self) -> None:
        super().__init__()
        self.model = model
        self.add_optimizer(update)

    def build(self, x: Any, labels: Any) -> Any:
        loss = nn.functional.cross_entropy(self.model(x), labels)
        loss.backward()
        return loss


name, rule, mode = [*(x for x in sys.argv[1:] if not x.isdigit()), "", ""][:3]
flow.manual_seed(int(sys.argv[-1]) if sys.argv[-1].isdigit() else 0)
if name == "attention":
    x, dropout = flow.randint(0, 50, (4, 12)), nn.Dropout(0.1, generator=flow.Generator())
    dropout.generator.manual_seed(0)
    model = nn.Sequential(
        nn.Embedding(50, 32),
        Residual(nn.LayerNorm(32), Attention(), dropout),
        Residual(nn.LayerNorm(32), nn.Linear(32, 64), nn.GELU(), nn.Linear(64, 32)),
        nn.Flatten(),
        nn.Linear(12 * 32, 10),
    )
else:
    x = flow.randn(4, 3, 32, 32)
    model = nn.Sequential(
        nn.Conv2d(3, 16, 3, 2, 1),
        nn.BatchNorm2d(16),
        nn.ReLU(inplace=True),
        nn.MaxPool2d(3, 2, 1),
        Residual(nn.Conv2d(16, 16, 3, padding=1, bias=False), nn.BatchNorm2d(16), nn.ReLU()),
        nn.AdaptiveAvgPool2d(1),
        nn.Flatten(),
        Residual(nn.Linear(16, 16), nn.ReLU(), Residual(nn.Dropout(0.3))),
        nn.Linear(16, 10),
    )
labels = flow.randint(0, 10, (4,))
more = {} if rule else {"momentum": 0.9}
update = getattr(flow.optim, rule or "SGD")(model.parameters(), 1e-3, weight_decay=0.01, **more)
graph = Training() if mode == "graph" else None
for step in range(3):
    if graph:
        loss = graph(x, labels)
    else:
        loss = nn.functional.cross_entropy(model(x), labels)
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        update.step()
        update.zero_grad()
    print(f"step {step} loss {loss.item().hex()}")
