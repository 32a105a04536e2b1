"""Five small trainings with inputs that are hard on a judge: ``conditioned.py FRAMEWORK NAME``."""

import importlib
import sys
from typing import Any

import numpy as np

framework = importlib.import_module(sys.argv[1])
nn, F, is_paddle = framework.nn, framework.nn.functional, sys.argv[1] == "paddle"
random = np.random.default_rng(0)


def tensor(values: Any) -> Any:
    values = values.astype(np.float32) if values.dtype.kind == "f" else values
    return framework.to_tensor(values) if is_paddle else framework.tensor(values)


def normal(*shape: int) -> Any:
    return tensor(random.standard_normal(shape))


def large_means() -> tuple[list[Any], Any]:
    first, norm, head = nn.Linear(24, 37), nn.LayerNorm(37), nn.Linear(37, 5)

    def loss() -> Any:
        hidden = F.gelu(norm(first(normal(19, 24)) + 300))
        return F.cross_entropy(head(hidden) + 40, tensor(random.integers(5, size=19)))

    return [first, norm, head], loss


def masked_rows() -> tuple[list[Any], Any]:
    query, key, value = (nn.Linear(12, 12) for _ in range(3))
    seen = np.tri(21, dtype=bool) & (np.arange(21) >= 15)
    mask = tensor(np.where(seen, 0, -1e9))

    def loss() -> Any:
        x = normal(21, 12)
        weights = F.softmax(framework.matmul(query(x), key(x).t()) * 0.3 + mask, -1)
        return ((framework.matmul(weights, value(x)) - x) ** 2).mean()

    return [query, key, value], loss


def long_sums() -> tuple[list[Any], Any]:
    first, head = nn.Linear(3, 7), nn.Linear(7, 2)

    def loss() -> Any:
        hidden = framework.tanh(first(normal(50_001, 3) + 1))
        return (head(hidden) ** 2).mean() + (hidden.sum(0) ** 2).sum() * 1e-10

    return [first, head], loss


def mostly_zero() -> tuple[list[Any], Any]:
    embedding, inner, head = nn.Embedding(3001, 9), nn.Linear(9, 67), nn.Linear(67, 11)

    def loss() -> Any:
        hidden = inner(embedding(tensor(random.integers(3001, size=45))))
        hidden = F.relu(hidden - 0.6 * hidden.max().detach())
        kept = tensor((np.arange(45) % 15 == 14) * 1.0).reshape([45, 1])
        return (F.log_softmax(head(hidden) + normal(45, 11), -1) ** 2 * kept).sum()

    return [embedding, inner, head], loss


def images() -> tuple[list[Any], Any]:
    conv, norm = (nn.Conv2D, nn.BatchNorm2D) if is_paddle else (nn.Conv2d, nn.BatchNorm2d)
    first, middle, last = conv(3, 5, 3, padding=1), norm(5), conv(5, 2, 3)

    def loss() -> Any:
        x = F.max_pool2d(F.relu(middle(first(normal(3, 3, 14, 14) + 5))), 2)
        x = F.interpolate(x, size=[12, 11], mode="bilinear", align_corners=False)
        return F.sigmoid(F.avg_pool2d(last(x), 2)).mean()

    return [first, middle, last], loss


(framework.seed if is_paddle else framework.manual_seed)(0)
layers, loss = globals()[sys.argv[2]]()
model = nn.Sequential(*layers)
if is_paddle:
    optimizer = framework.optimizer.Adam(0.01, parameters=model.parameters())
else:
    optimizer = framework.optim.Adam(model.parameters(), 0.01)
for _ in range(3):
    optimizer.clear_grad() if is_paddle else optimizer.zero_grad()
    loss().backward()
    optimizer.step()
