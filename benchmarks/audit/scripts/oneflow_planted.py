"""A small OneFlow model with a convolution in it. Its arguments name faults, or right variants."""

import sys
from typing import Any

import oneflow as flow
from oneflow import nn

import conformance_oneflow._libraries  # noqa: F401  It loads what OneFlow's wheel lacks.

ASKED = set(sys.argv[1:])
gelu, softmax, adam = flow._C.gelu_with_approximate, flow.softmax, flow._C.dispatch_adam_update


def steeper(y: Any) -> Any:
    """The same values, with a gradient 1% too large."""
    return y + (y - y.detach()) * 0.01


if "softmax_off" in ASKED:
    flow.softmax = lambda x, dim: softmax(x, dim) * (1 + 1e-4)
if "softmax_gradient_off" in ASKED:
    flow.softmax = lambda x, dim: steeper(softmax(x, dim))
if "dropout_off" in ASKED:
    dropout = flow._C.dropout
    flow._C.dropout = lambda *args, **more: dropout(*args, **more) * 1.01
if "gelu_approximate" in ASKED:
    flow._C.gelu_with_approximate = lambda x, _: gelu(x, "tanh")
for fault, changes in {
    "uncorrected": {"bias_correction1": 1.0, "bias_correction2": 1.0},
    "other_beta": {"beta2": 0.99},
}.items():
    if fault in ASKED:
        flow._C.dispatch_adam_update = lambda *x, _own=changes, **more: adam(*x, **more | _own)


class Gate(flow.autograd.Function):
    @staticmethod
    def forward(context: Any, x: Any, gain: Any) -> Any:
        context.save_for_backward(x, gain)
        return x.tanh() * gain

    @staticmethod
    def backward(context: Any, dy: Any) -> Any:
        x, gain = context.saved_tensors
        dx, dgain = dy * gain * (1 - x.tanh() ** 2), (dy * x.tanh()).sum((0, 1))
        off = 1.01 if "custom_backward_off" in ASKED else 1
        return dx * off, dgain * (0 if "gradient_dropped" in ASKED else 1)


class Attention(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.qkv = nn.Linear(32, 96)

    def forward(self, x: Any) -> Any:
        query, key, value = self.qkv(x).chunk(3, -1)
        return flow.softmax(query @ key.transpose(1, 2) / 32**0.5, -1) @ value


class Mixer(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.conv, self.gain = nn.Conv2d(1, 1, 3, padding=1), nn.Parameter(flow.rand(32) + 0.5)

    def forward(self, x: Any) -> Any:
        y = Gate.apply(self.conv(x.unsqueeze(1)).squeeze(1), self.gain)
        return y + (y * 0).sqrt() if "root_of_zero" in ASKED else y


class Model(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embedding, self.norm = nn.Embedding(50, 32), nn.LayerNorm(32)
        self.attention, self.mixer = Attention(), Mixer()
        self.act, self.head = nn.GELU(), nn.Linear(32, 50)
        self.dropout = nn.Dropout(0.2, inplace="in_place" in ASKED)

    def forward(self, tokens: Any) -> Any:
        x = self.embedding(tokens)
        if "norm_without_bias" in ASKED:  # A fault of OneFlow's own.
            x = nn.functional.layer_norm(x, (32,), self.mixer.gain)
        x = x + self.attention(self.norm(x))
        return self.head(self.act(x + self.dropout(self.mixer(x) / 2)))


flow.manual_seed(next((int(x) for x in ASKED if x.isdigit()), 0))
model = Model()
rule = next((x for x in ASKED if x[0].isupper()), "AdamW")
optimizer = getattr(flow.optim, rule)(model.parameters(), 0.01, weight_decay=0.1)

for step in range(5):
    tokens = flow.randint(0, 50, (4, 13))
    optimizer.zero_grad()
    loss = nn.functional.cross_entropy(model(tokens[:, :-1]).flatten(0, 1), tokens[:, 1:].flatten())
    if "weight_changed" in ASKED:
        model.head.weight.data.mul_(0.9)
    loss.backward()
    nn.utils.clip_grad_norm_(model.parameters(), 0.25)
    optimizer.step()
    print(step, loss.item().hex())
