"""Attention over an image's patches, in torch, with a causal mask and one thing changed."""

import math

import torch
from torch import nn


class Attention(nn.Module):
    def __init__(self, fill, gain=1.0, diagonal=1):
        super().__init__()
        self.patches, self.query = nn.Conv2d(3, 8, 10, 10), nn.Linear(8, 8)
        self.softmax, self.head = nn.Softmax(-1), nn.Linear(8, 10)
        self.fill, self.gain, self.diagonal = fill, gain, diagonal

    def masked(self, scores):
        later = torch.ones(16, 16, dtype=torch.bool).triu(self.diagonal)
        return scores.masked_fill(later, self.fill or torch.finfo(scores.dtype).min)

    def forward(self, x):
        x = self.patches(x).flatten(2).transpose(1, 2)
        scores = self.query(x) @ x.transpose(1, 2) / 8
        # The gain leaves the gradient alone, so only the value can show it.
        scores = scores + (self.gain - 1) * scores.detach()
        return self.head((self.softmax(self.masked(scores)) @ x).mean(1))


class Buffered(Attention):
    """Its mask is a buffer, and a layer works in place on what is masked."""

    def __init__(self):
        super().__init__(None)
        self.register_buffer("mask", torch.full((16, 16), -math.inf).triu(1))
        self.softmax = nn.Sequential(nn.ReLU(inplace=True), nn.Softmax(-1))

    def masked(self, scores):
        return scores + self.mask


class Zeroed(nn.Module):
    def forward(self, x):
        return x.nan_to_num()


class Emptied(Attention):
    """Its first row is masked whole, so the softmax gives NaN there."""

    def __init__(self):
        super().__init__(-math.inf, diagonal=0)
        self.softmax = nn.Sequential(nn.Softmax(-1), Zeroed())


def infinite():
    return Attention(-math.inf)


def infinite_with_gain():
    return Attention(-math.inf, 1.001)


def infinite_elsewhere():
    return Attention(-math.inf, diagonal=2)


def lowest():
    return Attention(None)


def huge():
    return Attention(-1e9)


def huge_with_gain():
    return Attention(-1e9, 1.001)
