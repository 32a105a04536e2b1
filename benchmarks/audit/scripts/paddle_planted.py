"""A small Paddle model with a convolution in it. Its arguments name faults, or right variants."""

import sys
from collections.abc import Callable
from typing import Any

import numpy as np
import paddle
import paddle.nn.functional as F
from paddle import nn
from paddle.distributed.fleet.utils import recompute

ASKED = set(sys.argv[1:])


def spoil(name: str, change: Callable[..., Any]) -> None:
    """Replace a kernel in every dtype, as a wrong back end would have it."""
    right = getattr(paddle._C_ops, name)
    setattr(paddle._C_ops, name, lambda *args, **more: change(right(*args, **more), *args))


def steeper(y: Any, *_: Any) -> Any:
    """The same values, with a gradient 1% too large."""
    return y + (y - y.detach()) * 0.01


def spoil_arguments(name: str, change: Callable[[list[Any]], None]) -> None:
    right = getattr(paddle._C_ops, name)

    def kernel(*args: Any) -> Any:
        change(own := list(args))
        return right(*own)

    setattr(paddle._C_ops, name, kernel)


def uncorrected(args: list[Any]) -> None:
    args[6:8] = (paddle.zeros_like(x) for x in args[6:8])


KERNELS: dict[str, tuple[Any, ...]] = {
    "softmax_off": (spoil, "softmax", lambda y, *_: y * (1 + 1e-4)),
    "softmax_gradient_off": (spoil, "softmax", steeper),
    "convolution_gradient_off": (spoil, "conv2d", steeper),
    "embedding_gradient_off": (spoil, "embedding", steeper),
    "softplus_formula": (spoil, "softplus", steeper),
    "norm_eps": (spoil_arguments, "layer_norm", lambda x: x.__setitem__(3, 1e-3)),
    "uncorrected": (spoil_arguments, "adamw_", uncorrected),
    "other_beta": (spoil_arguments, "adamw_", lambda x: x.__setitem__(11, 0.99)),
    "decay_dropped": (spoil_arguments, "adamw_", lambda x: x.__setitem__(14, 0.0)),
    "nesterov_unasked": (spoil_arguments, "momentum_", lambda x: x.__setitem__(6, True)),
    "clipping_off": (spoil, "squared_l2_norm", lambda y, *_: y * 1.02),
}
for plant, *how in (KERNELS[x] for x in ASKED & set(KERNELS)):
    plant(*how)
if "gelu_replaced" in ASKED:
    F.gelu = lambda x, *_, **__: x * F.sigmoid(1.702 * x)


class Gate(paddle.autograd.PyLayer):
    @staticmethod
    def forward(context: Any, x: Any, gain: Any) -> Any:
        context.save_for_backward(x, gain)
        if ASKED & {"numpy_kernel", "numpy_kernel_off"}:
            return paddle.to_tensor(np.tanh(x.numpy())) * gain
        return x.tanh() * gain

    @staticmethod
    def backward(context: Any, dy: Any) -> Any:
        x, gain = context.saved_tensor()
        if "reads_first_element" in ASKED:
            dy = dy.flatten()[0].expand_as(dy)
        dx, dgain = dy * gain * (1 - x.tanh() ** 2), (dy * x.tanh()).sum((0, 1))
        off = ASKED & {"custom_backward_off", "numpy_kernel_off"}
        return dx * (1.01 if off else 1), dgain * (0 if "gradient_dropped" in ASKED else 1)


class Round(paddle.autograd.PyLayer):
    @staticmethod
    def forward(context: Any, x: Any) -> Any:
        return (8 * x).round() / 8

    @staticmethod
    def backward(context: Any, dy: Any) -> Any:
        return dy


class Attention(nn.Layer):
    def __init__(self) -> None:
        super().__init__()
        self.qkv, self.scale = nn.Linear(32, 96), 32**-0.5

    def forward(self, x: Any) -> Any:
        query, key, value = self.qkv(x).chunk(3, -1)
        if not paddle.in_dynamic_mode():
            query = query * 1.01 if "static_forward_off" in ASKED else query
            value = steeper(value) if "static_gradient_off" in ASKED else value
        return F.softmax(paddle.matmul(query, key, transpose_y=True) * self.scale) @ value


class Mixer(nn.Layer):
    def __init__(self) -> None:
        super().__init__()
        self.conv, self.gain = nn.Conv2D(1, 1, 3, padding=1), self.create_parameter([32])
        self.dropout, self.act = nn.Dropout(0.2), nn.Softplus()

    def forward(self, x: Any) -> Any:
        y = Gate.apply(self.act(self.conv(x.unsqueeze(1)).squeeze(1)), self.gain)
        y = Round.apply(y) if "straight_through" in ASKED else y
        if "root_of_zero" in ASKED:
            y = y + (y * 0).sqrt()
        if "log_of_negative" in ASKED:
            y = y + x.log()
        return self.dropout(y)


class Front(nn.Layer):
    def __init__(self) -> None:
        super().__init__()
        self.linear = nn.Linear(32, 32)

    def forward(self, x: Any) -> Any:
        y = self.linear(x if "input_refilled" in ASKED else x * 2) * 2
        if "static_write" in ASKED or ("static_write_lost" in ASKED and paddle.in_dynamic_mode()):
            x[:, 0] = 0.0
        flat = paddle.flatten(y, 1)
        if "static_stale_view" in ASKED:
            y[:, 0] = 0.0
        return flat.reshape(x.shape)


class Model(nn.Layer):
    def __init__(self) -> None:
        super().__init__()
        self.embedding, self.front = nn.Embedding(50, 32), Front()
        self.norm, self.attention, self.mixer = nn.LayerNorm(32), Attention(), Mixer()
        self.act, self.head = nn.GELU(), nn.Linear(32, 50)

    def forward(self, tokens: Any, features: Any) -> Any:
        x = self.embedding(tokens) + self.front(features)
        x = x + self.attention(self.norm(x))
        if kinds := [x for x in ASKED if "recompute" in x]:
            own = {"use_reentrant": "reentrant" in kinds[0]}
            x = x + recompute(self.mixer, x, preserve_rng_state="forgets" not in kinds[0], **own)
        else:
            x = x + self.mixer(x)
        return self.head(self.act(x))


paddle.seed(next((int(x) for x in ASKED if x.isdigit()), 0))
model = Model()
if any(x.startswith(("static", "sot")) for x in ASKED):
    for part in (model.front, model.attention, model.mixer):
        paddle.jit.to_static(part, full_graph="sot" not in ASKED)
rule = next((x for x in ASKED if x[0].isupper()), "AdamW")
clip = None if "clips_apart" in ASKED else nn.ClipGradByGlobalNorm(0.25)
optimizer = getattr(paddle.optimizer, "Momentum" if "nesterov_unasked" in ASKED else rule)(
    learning_rate=0.01, parameters=model.parameters(), grad_clip=clip
)
scaler = paddle.amp.GradScaler(enable="scaled" in ASKED)

for step in range(5):
    tokens, features = paddle.randint(0, 50, [4, 13]), paddle.randn([4, 12, 32])
    optimizer.clear_grad()
    logits = model(tokens[:, :-1], features)
    loss = F.cross_entropy(logits.flatten(0, 1), tokens[:, 1:].flatten())
    if "input_refilled" in ASKED:
        features.get_tensor().set(np.ones(features.shape, "float32"), paddle.CPUPlace())
    if "weight_changed" in ASKED:
        model.head.weight.set_value(model.head.weight.numpy() * 0.9)
    scaler.scale(loss).backward()
    if "clips_apart" in ASKED:
        nn.utils.clip_grad_norm_(model.parameters(), 0.25)
    scaler.step(optimizer)
    scaler.update()
    print(step, loss.item().hex())
