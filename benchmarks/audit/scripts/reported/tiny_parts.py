"""The data, model and step that the rebuilt reports share."""

from typing import Any

import torch
from torch import nn
from torch.nn import functional as F


def labelled(count: int) -> tuple[Any, Any]:
    """Rows of 8 features, each in one of 4 classes that can be learnt from it."""
    x = torch.randn(count, 8)
    return x, (x[:, :4] + x[:, 4:]).argmax(1)


def pictures(count: int) -> tuple[Any, Any]:
    """Pictures of 4 by 4 pixels, labelled with their brightest row."""
    x = torch.randn(count, 4, 4)
    return x, x.sum(2).argmax(1)


def batches(x: Any, y: Any, size: int = 16) -> list[tuple[Any, Any]]:
    """One shuffled epoch."""
    return [(x[rows], y[rows]) for rows in torch.randperm(len(x)).split(size)]


def mlp(inputs: int = 8, outputs: int = 4, dropout: float = 0.0) -> Any:
    hidden = [nn.Flatten(), nn.Linear(inputs, 16), nn.Tanh()]
    if dropout:
        hidden.append(nn.Dropout(dropout))
    return nn.Sequential(*hidden, nn.Linear(16, outputs))


def descend(optimizer: Any, loss: Any) -> None:
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()


def validate(model: Any, x: Any, y: Any) -> None:
    """Print the loss on held-out data, and leave the model in the mode it was in."""
    training = model.training
    model.eval()
    with torch.no_grad():
        print(f"validation loss {F.cross_entropy(model(x), y).item():.6f}")
    model.train(training)
