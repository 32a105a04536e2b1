"""What PyTorch 2.14 trains wrongly without an error. Its arguments are one's name, and perhaps
`avoided`, which makes the least change that trains rightly."""

import sys
from collections.abc import Callable
from typing import Any

import torch
import torch._functorch.config
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

AVOIDED = "avoided" in sys.argv
torch.manual_seed(1)


def train(model: Any, loss_of: Callable[[], Any]) -> None:
    optimizer = torch.optim.SGD(model.parameters(), 0.2)
    for _ in range(3):
        optimizer.zero_grad()
        loss_of().backward()
        optimizer.step()


def lone_sample() -> None:
    model = nn.ModuleDict({"conv": nn.Conv2d(2, 6, 1), "norm": nn.InstanceNorm2d(6)})
    images, mix = torch.randn(1 + AVOIDED, 2, 5, 5), torch.randn(6, 3)

    def loss() -> Any:
        pixels = model["norm"](model["conv"](images)).flatten(2).mT.contiguous()
        return (pixels @ mix).sin().mean()

    train(model, loss)


def ctc_of_scores() -> None:
    model, frames = nn.Linear(5, 4), torch.randn(9, 2, 5)

    def loss() -> Any:
        scores = model(frames).log_softmax(2) if AVOIDED else model(frames)
        return functional.ctc_loss(scores, torch.tensor([[1, 3], [2, 2]]), [9, 8], [2, 2])

    train(model, loss)


def short_sum() -> None:
    model, x = nn.Sequential(nn.Linear(6, 8), nn.LayerNorm(8)), torch.randn(2000, 6)

    def loss() -> Any:
        hidden = model[0](x)
        return (model[1](hidden if AVOIDED else hidden.bfloat16()).float() - 3).square().mean()

    train(model, loss)


def recomputed_slopes() -> None:
    model, x = nn.Sequential(nn.Linear(6, 20), nn.RReLU()), torch.randn(10, 6)
    run = model if AVOIDED else lambda x: checkpoint(model, x, use_reentrant=False)
    train(model, lambda: run(x).cos().mean())


def recomputed_mask() -> None:
    torch._functorch.config.activation_memory_budget = float(AVOIDED)
    model, x = nn.Sequential(nn.Linear(6, 20), nn.Sigmoid(), nn.Dropout()), torch.randn(10, 6)
    run = torch.compile(model)
    train(model, lambda: run(x).cos().mean())


def reused_buffer() -> None:
    model, buffer = nn.Linear(6, 3), torch.randn(4, 7, 6)
    run = torch.compile(model)

    def loss() -> Any:
        found = run(buffer.clone() if AVOIDED else buffer).cos().mean()
        buffer.normal_()
        return found

    train(model, loss)


def reordered_writes() -> None:
    def descend(weight: Any, last: Any, gradient: Any) -> None:
        stride = (weight - last) / 2 - gradient / 5
        last[:] = weight[:]
        weight.add_(stride)

    model, x = nn.Linear(6, 3, bias=False), torch.randn(10, 6)
    last, run = model.weight.detach().clone(), descend if AVOIDED else torch.compile(descend)
    for _ in range(3):
        model.zero_grad()
        model(x).cos().mean().backward()
        with torch.no_grad():
            run(model.weight, last, model.weight.grad)


globals()[sys.argv[1]]()
