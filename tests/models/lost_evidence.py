"""Tiny torch models in which evidence can go missing. Each factory's name says how."""

import os
import signal

import torch
from torch import nn

import conformance


class Net(nn.Module):
    """Its branch lies behind a gate that starts closed."""

    def __init__(self, in_float64=lambda: None, steeper=0.0):
        super().__init__()
        self.conv, self.branch, self.head = nn.Conv2d(3, 4, 8, 8), nn.Linear(4, 4), nn.Linear(4, 10)
        self.gate, self.nothing = nn.Parameter(torch.zeros(1)), nn.Parameter(torch.zeros(0))
        self.spare, self.in_float64 = nn.Tanh(), in_float64
        self.branch.weight.register_hook(lambda gradient: (1 + steeper) * gradient)

    def forward(self, x):
        if x.dtype == torch.float64:
            self.in_float64()
        x = self.conv(x).mean((2, 3))
        x = torch.cat([x, self.spare(x[:, :0]) + self.nothing], 1)
        return self.head(x + self.gate * self.branch(x))


class Tracking(Net):
    def __init__(self):
        super().__init__()
        self.register_buffer("average", torch.zeros(()))

    def forward(self, x):
        if self.training:
            self.average.lerp_(x.detach().mean(), 0.1)
        return super().forward(x)


def build():
    return Net()


def crashes_in_float64():
    return Net(lambda: os.kill(os.getpid(), signal.SIGKILL))


def unavailable_in_float64():
    def give_up():
        raise conformance.Unavailable("no such kernel.")

    return Net(give_up)


def wrong_behind_the_gate():
    return Net(steeper=0.001)
