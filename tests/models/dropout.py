"""One network with many kinds of dropout, for torch, Paddle and OneFlow.

Each site has three spellings: the original's, another that is right, and a slip. A factory named
after a site has that slip alone.
"""

import importlib.util
import random

import numpy as np

NAME = next(x for x in ("paddle", "oneflow", "torch") if importlib.util.find_spec(x))
fw = importlib.import_module(NAME)
nn, F = fw.nn, fw.nn.functional
PADDLE = NAME == "paddle"
Module = nn.Layer if PADDLE else nn.Module


def cast(x, like):
    return x.astype(like.dtype) if PADDLE else x.to(like.dtype)


def tensor(array, like):
    return cast((fw.to_tensor if PADDLE else fw.tensor)(array), like)


def dropout(x, rate, training):
    return F.dropout(x, rate, training=training)


def compared(x, rate, training, shape=None, scale=True):
    if not training:
        return x
    return x * cast(fw.rand(shape or list(x.shape)) >= rate, x) / (1 - rate if scale else 1)


def floored(x, rate, training):
    if not training:
        return x
    return x / (1 - rate) * cast(fw.floor(1 - rate + fw.rand([x.shape[0], 1, 1, 1])), x)


def coins(x, rate, training):
    if not training:
        return x
    return x * cast(fw.ones([x.shape[0], 1, 1, 1]).bernoulli_(1 - rate), x) / (1 - rate)


def inverted(x, rate, training):
    """A one stands for a drop."""
    if not training:
        return x
    return x * (1 - cast(fw.bernoulli(fw.ones(list(x.shape)) * rate), x)) / (1 - rate)


def from_numpy(x, rate, training):
    return x * tensor(np.random.binomial(1, 1 - rate, x.shape) / (1 - rate), x) if training else x


def by_channel(x, rate, training):
    """OneFlow's `dropout2d` raises for every rate."""
    if NAME == "oneflow":
        return compared(x, rate, training, [*x.shape[:2], 1, 1])
    return F.dropout2d(x, rate, training)


def in_pieces(x, rate, training):
    parts = [dropout(x[:, :1], rate, training), dropout(x[:, 1:], rate, training)]
    return fw.concat(parts, 1)


def swapped(x, a, b):
    order = list(range(x.ndim))
    order[a], order[b] = b, a
    return x.transpose(order) if PADDLE else x.permute(order)


def attention(x, on_weights, on_output, training):
    """The rows are as long as there are rows, so both masks have one shape."""
    weights = F.softmax(fw.matmul(x, swapped(x, 2, 3)) / 2, -1)
    return dropout(fw.matmul(dropout(weights, on_weights, training), x), on_output, training)


def fused_attention(x, rate, training):
    if NAME == "oneflow":
        return attention(x, rate, 0.0, training)
    x = swapped(x, 1, 2) if PADDLE else x
    x = F.scaled_dot_product_attention(x, x, x, dropout_p=rate if training else 0.0)
    return swapped(x, 1, 2) if PADDLE else x


def pooled(x):
    return x.mean([2], keepdim=True) + 0 * x.detach()


def skipped(x, training, rate, draw):
    return x if training and draw() < rate else fw.tanh(x)


SITES = {
    "functional": (
        lambda x, t: dropout(x, 0.1, t),
        lambda x, t: compared(x, 0.1, t),
        lambda x, t: dropout(x, 0.9, t),
    ),
    "depth": (
        lambda x, t: coins(x, 0.2, t),
        lambda x, t: floored(x, 0.2, t),
        lambda x, t: floored(x, 0.201, t),
    ),
    "missing": (nn.Dropout(0.5), lambda x, t: inverted(x, 0.5, t), nn.Identity()),
    "extra": (nn.Identity(), lambda x, t: compared(x, 0.0, t), nn.Dropout(0.3)),
    "switched_off": (
        lambda x, t: dropout(x, 0.7, t),
        lambda x, t: from_numpy(x, 0.7, t),
        lambda x, t: dropout(x, 0.7, False),
    ),
    "unscaled": (
        lambda x, t: dropout(x, 0.25, t),
        lambda x, t: in_pieces(x, 0.25, t),
        lambda x, t: compared(x, 0.25, t, scale=False),
    ),
    "channels": (
        lambda x, t: by_channel(F.relu(x), 0.15, t),
        lambda x, t: F.relu(compared(x, 0.15, t, [*x.shape[:2], 1, 1])),
        lambda x, t: dropout(F.relu(x), 0.15, t),
    ),
    "wrong_axis": (
        lambda x, t: coins(x, 0.5, t),
        lambda x, t: compared(x, 0.5, t, [x.shape[0], 1, 1, 1]),
        lambda x, t: compared(x, 0.5, t, [1, x.shape[1], 1, 1]),
    ),
    "before_tanh": (
        lambda x, t: dropout(fw.tanh(x), 0.35, t),
        lambda x, t: swapped(dropout(swapped(fw.tanh(x), 0, 3), 0.35, t), 0, 3),
        lambda x, t: fw.tanh(dropout(x, 0.35, t)),
    ),
    "before_pooling": (
        lambda x, t: dropout(x.mean([2], keepdim=True), 0.4, t) + 0 * x,
        lambda x, t: dropout(pooled(x), 0.4, t)[:, :, 2:3] + 0 * x,
        lambda x, t: pooled(dropout(x, 0.4, t)),
    ),
    "attention_rate": (
        lambda x, t: attention(x, 0.05, 0.0, t),
        lambda x, t: fused_attention(x, 0.05, t),
        lambda x, t: fused_attention(x, 0.08, t),
    ),
    "attention_output": (
        lambda x, t: fused_attention(x, 0.12, t),
        lambda x, t: attention(x, 0.12, 0.0, t),
        lambda x, t: attention(x, 0.0, 0.12, t),
    ),
    "twice": (
        lambda x, t: dropout(x, 0.19, t),
        lambda x, t: dropout(dropout(x, 0.1, t), 0.1, t),
        lambda x, t: dropout(dropout(x, 0.19, t), 0.19, t),
    ),
    "layer_drop": (
        lambda x, t: skipped(x, t, 0.45, lambda: float(fw.rand([1]).sum())),
        lambda x, t: skipped(x, t, 0.45, lambda: random.random()),
        lambda x, t: skipped(x, t, 0.55, lambda: random.random()),
    ),
}


class Site(Module):
    def __init__(self, drop):
        super().__init__()
        self.linear, self.drop = nn.Linear(4, 4), drop

    def forward(self, x):
        y = self.linear(x)
        return x + (self.drop(y) if isinstance(self.drop, Module) else self.drop(y, self.training))


class Branch(Module):
    """Its sites lie between two layers, so none reaches another."""

    def __init__(self, drop):
        super().__init__()
        self.site, self.out = Site(drop), nn.Linear(4, 4)

    def forward(self, x):
        return self.out(self.site(x))


class Net(Module):
    def __init__(self, drops):
        super().__init__()
        self.names, self.head = list(drops), nn.Linear(64, 10)
        for name, drop in drops.items():
            setattr(self, name, Branch(drop))

    def forward(self, images):
        x = images.reshape([images.shape[0], -1])[:, :64].reshape([-1, 4, 4, 4])
        return self.head(sum(getattr(self, name)(x) for name in self.names).reshape([-1, 64]))


def spelt(way, **others):
    return Net({name: ways[way] for name, ways in SITES.items()} | others)


def original():
    return spelt(0)


def respelt():
    return spelt(1)


def slipped():
    return spelt(2)


def __getattr__(name):
    if name not in SITES:
        raise AttributeError(name)
    return lambda: spelt(0, **{name: SITES[name][2]})


def only(drop):
    return Net({"only": drop})


def plain():
    return only(nn.Dropout(0.5))


def downscaled():
    return only(nn.Dropout(0.5, mode="downscale_in_infer"))


def by_integers():
    def drop(x, training):
        return x * 2 * tensor(np.random.randint(0, 2, x.shape), x) if training else x

    return only(drop)


def uneven():
    def drop(x, training):
        return x * 2 * cast(fw.rand(list(x.shape)) > fw.linspace(0.3, 0.7, 4), x) if training else x

    return only(drop)


def noisy(size=0.1):
    return only(lambda x, t: x + size * cast(fw.randn(list(x.shape)), x) if t else x)


def noisier():
    return noisy(0.2)


class Scale(Module):
    def __init__(self):
        super().__init__()
        if PADDLE:
            self.gamma = self.create_parameter(
                [4], None, None, False, nn.initializer.Constant(1e-6)
            )
        else:
            self.gamma = nn.Parameter(fw.ones(4) * 1e-6)

    def forward(self, x):
        return x * self.gamma


class Scaled(Module):
    """A mask of whole samples commutes with a layer scale, and not with a bias."""

    def __init__(self, place):
        super().__init__()
        self.first, self.second, self.scale = nn.Linear(4, 4), nn.Linear(4, 4), Scale()
        self.place = place

    def forward(self, x):
        y = x
        for index, layer in enumerate((self.first, self.second, self.scale)):
            y = coins(layer(y), 0.2, self.training and index == self.place)
        return x + y


def after_scale():
    return only(Scaled(2))


def before_scale():
    return only(Scaled(1))


def before_bias():
    return only(Scaled(0))


class InPlace(Module):
    """In torch, behind a gate that starts closed."""

    def __init__(self, rate):
        super().__init__()
        self.act, self.drop = nn.SiLU(inplace=True), nn.Dropout(rate, inplace=True)
        self.linear, self.gate = nn.Linear(4, 4), nn.Parameter(fw.zeros(1))

    def forward(self, x):
        return x + self.gate * self.drop(self.act(self.linear(x)))


def in_place(rate=0.1):
    return only(InPlace(rate))


def in_place_slipped():
    return in_place(0.2)


class Recurrent(Module):
    def __init__(self, rate):
        super().__init__()
        if PADDLE:
            self.lstm = nn.LSTM(4, 2, 3, "bidirect", dropout=rate)
            self.gru = nn.GRU(4, 4, 2, dropout=0.2)
        else:
            self.lstm = nn.LSTM(4, 2, 3, batch_first=True, dropout=rate, bidirectional=True)
            self.gru = nn.GRU(4, 4, 2, batch_first=True, dropout=0.2)

    def forward(self, x):
        x = self.lstm(x.reshape([-1, 4, 4]))[0]
        return self.gru(x)[0].reshape([-1, 4, 4, 4])


def recurrent():
    return only(Recurrent(0.1))


def recurrent_slipped():
    return only(Recurrent(0.3))
