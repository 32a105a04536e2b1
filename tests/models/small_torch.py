"""A small residual network, for torch and for OneFlow."""

import importlib.util

if importlib.util.find_spec("oneflow"):
    import oneflow as torch
else:
    import torch

nn, F = torch.nn, torch.nn.functional


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.norm = nn.Conv2d(8, 8, 3, padding=1), nn.BatchNorm2d(8)
        self.act, self.share = nn.ReLU6(), 1.0

    def forward(self, x):
        return F.relu(x + self.share * self.act(3 * self.norm(self.conv(x))))


class Net(nn.Module):
    def __init__(self, classes=10):
        super().__init__()
        stem = nn.Conv2d(3, 8, 3, 2, 1, bias=False), nn.BatchNorm2d(8), nn.ReLU(inplace=True)
        self.stem = nn.Sequential(*stem, nn.MaxPool2d(3, 2, 1))
        self.first, self.second = Block(), Block()
        self.gain = nn.Parameter(torch.ones(8))
        self.drop, self.hidden, self.head = nn.Dropout(0.25), nn.Linear(8, 8), nn.Linear(8, classes)

    def forward(self, x):
        x = self.second(self.first(self.stem(x))).mean(dim=(2, 3)) * self.gain
        return self.head(self.drop(torch.tanh(self.hidden(x))))


def build():
    return Net()


def shared():
    model = Net()
    model.second = model.first
    return model


def checkpointed():
    from torch.utils.checkpoint import checkpoint

    model = Net()
    forward = model.first.forward
    model.first.forward = lambda x: checkpoint(forward, x, use_reentrant=False)
    return model
