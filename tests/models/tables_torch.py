"""A model with tables of its own making, and models with a gradient that is truly zero."""

import torch
from torch import nn


class RootNorm(nn.Module):
    def __init__(self):
        super().__init__()
        self.gain, self.small_eps = nn.Parameter(torch.ones(8)), 1e-6

    def forward(self, x):
        return self.gain * x / (x.square().mean(-1, keepdim=True) + self.small_eps).sqrt()


class Tables(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.norm, self.act = nn.Conv2d(3, 8, 10, 10), RootNorm(), nn.GELU()
        self.head, self.temperature = nn.Linear(8, 10), 0.5
        for name, table in {
            "rates": 1e4 ** -(torch.arange(8) / 8),
            "spread": torch.tensor([0.2, 0.3, 0.5]),
            "mask": torch.full((16, 16), -torch.inf).triu(1),
            "features": torch.randn(8),
            "order": torch.arange(16).roll(1),
        }.items():
            self.register_buffer(name, table, persistent=False)
        self.register_buffer("centre", torch.tensor([0.1, 0.2, 0.4]))

    def forward(self, x):
        x = (x - self.centre[:, None, None]) / self.spread[:, None, None]
        x = self.embed(x).flatten(2).transpose(1, 2)[:, self.order]
        x = self.norm(x + (torch.arange(16)[:, None] * self.rates).cos() + self.features)
        x = (self.temperature * x @ x.transpose(1, 2) + self.mask).softmax(-1) @ x
        return self.head(self.act(x).mean(1))


def bias_before_norm():
    layers = nn.Conv2d(3, 6, 5), nn.BatchNorm2d(6), nn.Tanh(), nn.AdaptiveAvgPool2d(2)
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(24, 10))


class Keys(nn.Module):
    """One layer, so that no cut lies between the key's bias and the softmax."""

    def __init__(self, leak):
        super().__init__()
        self.weight, self.bias = nn.Parameter(torch.randn(8, 8) / 3), nn.Parameter(torch.randn(8))
        self.leak = leak

    def forward(self, x):
        x = x.flatten(2).transpose(1, 2)
        mixed = (x @ (x @ self.weight + self.bias).transpose(1, 2)).softmax(-1) @ x
        return mixed.mean(1) + self.leak * (self.bias - self.bias.detach())


def key_bias(leak=0):
    return nn.Sequential(nn.Conv2d(3, 8, 10, 10), Keys(leak), nn.Linear(8, 10))


def key_bias_with_gradient():
    return key_bias(0.01)


def quiet():
    return nn.Sequential(nn.AdaptiveAvgPool2d(2), nn.Flatten(), nn.Linear(12, 10))
