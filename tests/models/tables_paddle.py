"""Ports of tables_torch.py:Tables. `right` builds each table in another way that is as good."""

from functools import partial

import paddle
from paddle import nn


class PortedNorm(nn.Layer):
    def __init__(self, name, eps):
        super().__init__()
        self.gain, self.read = self.create_parameter([8]), lambda: eps
        setattr(self, name, eps)

    def forward(self, x):
        return self.gain * x / (x.square().mean(-1, keepdim=True) + self.read()).sqrt()


class Tables(nn.Layer):
    def __init__(self, eps=("small_eps", 1e-6), tanh=False, temperature=0.5, invert=False, **own):
        super().__init__()
        self.embed, self.norm, self.act = nn.Conv2D(3, 8, 10, 10), PortedNorm(*eps), nn.GELU(tanh)
        self.head, self.temperature, self.invert = nn.Linear(8, 10), temperature, invert
        tables = {
            "rates": (paddle.arange(8.0) * -1.1512925).exp(),
            "spread": paddle.to_tensor([0.2, 0.3, 0.5]) ** (-1 if invert else 1),
            "mask": paddle.full((16, 16), -1e9).triu(1),
            "features": paddle.randn([8]),
            "order": paddle.arange(16).roll(1),
        }
        for name, table in (tables | own).items():
            self.register_buffer(name, table, persistable=False)
        self.register_buffer("centre", paddle.zeros([3]))

    def forward(self, x):
        x, spread = x - self.centre[:, None, None], self.spread[:, None, None]
        x = self.embed(x * spread if self.invert else x / spread).flatten(2).transpose([0, 2, 1])
        angles = paddle.arange(16).astype(x.dtype)[:, None] * self.rates
        x = self.norm(x.index_select(self.order, 1) + angles.cos() + self.features)
        x = nn.functional.softmax(self.temperature * x @ x.transpose([0, 2, 1]) + self.mask) @ x
        return self.head(self.act(x).mean(1))


right = partial(Tables, invert=True)
base = partial(Tables, rates=5e5 ** -(paddle.arange(8.0) / 8))
spread = partial(Tables, spread=paddle.to_tensor([0.5, 0.3, 0.2]))
mask = partial(Tables, mask=paddle.full((16, 16), -1e9).tril(-1))
order = partial(Tables, order=paddle.arange(16))
eps = partial(Tables, eps=("small_eps", 1e-2))
renamed_eps = partial(Tables, eps=("fuzz", 1e-2))
tanh = partial(Tables, tanh=True)
temperature = partial(Tables, temperature=0.25)


def loud():
    """Its logits lie hundreds apart."""
    model = nn.Sequential(nn.AdaptiveAvgPool2D(2), nn.Flatten(), nn.Linear(12, 10))
    model[2].bias.set_value(paddle.arange(10.0) * 50)
    return model
