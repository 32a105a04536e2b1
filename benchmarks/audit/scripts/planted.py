"""A small language model with a convolution in it. Its arguments name faults, or right variants."""

import os
import sys
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

ASKED = set(sys.argv[1:])
DEVICE = os.environ.get("AUDITED_DEVICE", "cpu")
aten, library = torch.ops.aten, torch.library.Library("aten", "IMPL")


def spoil(name: str, change: Callable[..., Any], every_dtype: bool = False) -> None:
    """Replace a kernel, as a wrong back end would have it."""
    right = torch.library.get_kernel(f"aten::{name}", DEVICE.upper())

    def kernel(keys: Any, *args: Any, **kwargs: Any) -> Any:
        result = right.call_boxed(keys, *args, **kwargs)
        return change(result, *args) if every_dtype or args[0].dtype != torch.float64 else result

    library.impl(name, kernel, DEVICE.upper(), with_keyset=True)


def last_row_lost(y: Any, *_: Any) -> Any:
    y[-1] = 0
    return y


KERNELS: dict[str, tuple[Any, ...]] = {
    "softmax_off": ("_softmax", lambda y, *_: y * (1 + 1e-4)),
    "softmax_off_in_every_dtype": ("_softmax", lambda y, *_: y * (1 + 1e-4), True),
    "softmax_gradient_off": ("_softmax_backward_data", lambda dx, *_: dx * 1.001),
    "softmax_off_in_bfloat16": ("_softmax", lambda y, *_: y * 1.125),
    "gelu_approximate": ("gelu", lambda _, x: x * torch.sigmoid(1.702 * x)),
    "norm_eps": (
        "native_layer_norm",
        lambda y, x, _, w, b, eps: ((x - y[1]) * (y[2] ** -2 + 1e-3).rsqrt() * w + b, *y[1:]),
    ),
    "product_rounded": ("bmm", lambda y, *_: y.bfloat16().to(y.dtype)),
    "product_loses_a_row": ("addmm", last_row_lost),
    "convolution_gradient_off": (
        "convolution_backward",
        lambda d, *_: (d[0], d[1] * 1.002, d[2]),
    ),
    "embedding_gradient_off": ("embedding_dense_backward", lambda d, *_: d * 1.01, True),
    "softplus_formula": ("softplus_backward", lambda dx, *_: dx * 1.01, True),
    "dropout_rate": ("bernoulli_.float", lambda y, *_: y.mul_(torch.rand_like(y) > 0.3)),
}
for name in ASKED & set(KERNELS):
    spoil(*KERNELS[name])


class Gate(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, x: Any, gain: Any) -> Any:
        context.save_for_backward(x, gain)
        if ASKED & {"numpy_kernel", "numpy_kernel_off"}:
            return x.new_tensor(np.tanh(x.detach().cpu().numpy())) * gain
        return x.tanh() * gain

    @staticmethod
    def backward(context: Any, dy: Any) -> Any:
        x, gain = context.saved_tensors
        if "reads_first_element" in ASKED:
            dy = dy.flatten()[0].expand_as(dy)
        dx, dgain = dy * gain * (1 - x.tanh() ** 2), (dy * x.tanh()).sum((0, 1))
        off = ASKED & {"custom_backward_off", "numpy_kernel_off", "compiled_custom_backward_off"}
        return dx * (1.01 if off else 1), None if "gradient_dropped" in ASKED else dgain


class Round(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, x: Any) -> Any:
        return (8 * x).round() / 8

    @staticmethod
    def backward(context: Any, dy: Any) -> Any:
        return dy


class Attention(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.qkv = nn.Linear(32, 96)

    def forward(self, x: Any) -> Any:
        query, key, value = self.qkv(x).chunk(3, -1)
        hidden = torch.ones(12, 12, device=DEVICE).triu(0 if "masked_row" in ASKED else 1) > 0
        scores = (query @ key.mT / 32**0.5).masked_fill(hidden, -torch.inf)
        return scores.softmax(-1) @ value


class Mixer(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.conv, self.gain = nn.Conv2d(1, 1, 3, padding=1), nn.Parameter(torch.rand(32) + 0.5)
        self.dropout, self.act, self.calls = nn.Dropout(0.2), nn.Softplus(), 0

    def forward(self, x: Any) -> Any:
        self.calls += 1 if "counts_calls" in ASKED else 0
        y = Gate.apply(self.act(self.conv(x[:, None])[:, 0]), self.gain)
        y = Round.apply(y) if "straight_through" in ASKED else y
        if "compiled_branch" in ASKED and torch.compiler.is_compiling():
            y = y * 1.01
        if "root_of_zero" in ASKED:
            y = y + (y * 0).sqrt()
        if "log_of_negative" in ASKED:
            y = y + x.log()
        return self.dropout(y) * (1 + self.calls / 100)


class Model(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embedding, self.front = nn.Embedding(50, 32), nn.Linear(32, 32)
        self.norm, self.attention, self.mixer = nn.LayerNorm(32), Attention(), Mixer()
        self.act, self.head = nn.GELU(), nn.Linear(32, 50)
        self.spare = nn.Linear(2, 2) if "unused" in ASKED else None

    def forward(self, tokens: Any, features: Any) -> Any:
        if "reentrant_without_input" in ASKED:
            x = self.embedding(tokens) + checkpoint(self.front, features, use_reentrant=True)
        else:
            x = self.embedding(tokens) + self.front(features)
        x = x + self.attention(self.norm(x))
        if kinds := [x for x in ASKED if "checkpoint" in x]:
            own = {"use_reentrant": "reentrant" in kinds[0]}
            x = x + checkpoint(self.mixer, x, preserve_rng_state="forgets" not in kinds[0], **own)
        else:
            x = x + self.mixer(x)
        return self.head(self.act(x))


class AdamWByHand(torch.optim.Optimizer):
    def __init__(self, parameters: Any) -> None:
        super().__init__(parameters, {"lr": 0.01, "betas": (0.9, 0.99), "eps": 1e-8})

    @torch.no_grad()  # type: ignore[untyped-decorator]
    def step(self) -> None:
        for weight in (x for x in self.param_groups[0]["params"] if x.grad is not None):
            state = self.state[weight]
            count = state["step"] = state.get("step", 0) + 1
            mean, square = (state.setdefault(x, torch.zeros_like(weight)) for x in "mv")
            mean.lerp_(weight.grad, 0.1)
            square.lerp_(weight.grad**2, 0.01)
            first, second = (
                (1, 1) if "uncorrected_by_hand" in ASKED else (1 - 0.9**count, 1 - 0.99**count)
            )
            weight -= 0.01 / first * mean / ((square / second).sqrt() + 1e-8)


def spoil_adam(**changes: Any) -> None:
    module: Any = sys.modules["torch.optim.adam"]
    right = module.adam

    def adam(*tensors: Any, **settings: Any) -> None:
        counts = [x + 1e6 for x in tensors[5]] if "uncorrected" in ASKED else tensors[5]
        right(*tensors[:5], counts, **settings | changes)

    module.adam = adam


def spoilt_backend(graph: Any, _: Any) -> Any:
    from torch._dynamo.backends.common import aot_autograd
    from torch._functorch.aot_autograd import make_boxed_func

    def backward(own: Any, _: Any) -> Any:
        def run(*given: Any) -> Any:
            return [x * 1.001 if x is not None and x.shape == (96, 32) else x for x in own(*given)]

        return make_boxed_func(run)

    if "compiled_forward_off" in ASKED:
        return lambda *given: [x * 1.001 for x in graph(*given)]
    return aot_autograd(fw_compiler=lambda own, _: make_boxed_func(own), bw_compiler=backward)(
        graph, _
    )


def make_optimizer(parameters: list[Any]) -> Any:
    faults: dict[str, dict[str, Any]] = {
        "uncorrected": {},
        "coupled_decay": {"decoupled_weight_decay": False},
        "other_beta": {"beta2": 0.99},
    }
    for fault, changes in faults.items():
        if fault in ASKED:
            spoil_adam(**changes)
    if ASKED & {"by_hand", "uncorrected_by_hand"}:
        return AdamWByHand(parameters)
    if "rmsprop_kernel_off" in ASKED:
        spoil("addcdiv_", lambda y, _, a, b: y.sub_(1e-4 * a / b))
        return torch.optim.RMSprop(parameters, foreach=False)
    for name in (x for x in ASKED if hasattr(torch.optim, x)):
        return getattr(torch.optim, name)(parameters, lr=1e-12 if "tiny_rate" in ASKED else 0.01)
    own = parameters[1:] if "left_out" in ASKED else parameters
    return torch.optim.AdamW(own, 0.01, weight_decay=0.1, fused="fused" in ASKED or None)


torch.manual_seed(next((int(x) for x in ASKED if x.isdigit()), 0))
model = Model().to(DEVICE)
optimizer = make_optimizer(list(model.parameters()))
run = model
if ASKED & {"compiled_forward_off", "compiled_gradient_off"}:
    run = torch.compile(model, backend=spoilt_backend)
elif any(x.startswith(("compiled", "inductor")) for x in ASKED):
    run = torch.compile(model, backend="inductor" if "inductor" in ASKED else "aot_eager")
short = torch.float16 if "float16" in ASKED else torch.bfloat16
autocast = torch.autocast(DEVICE, short, any(x.endswith("float16") for x in ASKED))
scaler = torch.amp.GradScaler(DEVICE, enabled=bool(ASKED & {"float16", "clips_scaled"}))
if "clipping_off" in ASKED:
    norm = torch.nn.utils.clip_grad._get_total_norm
    torch.nn.utils.clip_grad._get_total_norm = lambda *args: norm(*args) * 1.01
staging = np.zeros((4, 12, 32), np.float32)

for step in range(5):
    tokens, staging[:] = torch.randint(50, (4, 13)).to(DEVICE), torch.randn(4, 12, 32)
    optimizer.zero_grad()
    with autocast:
        logits = run(tokens[:, :-1], torch.from_numpy(staging).to(DEVICE))
        loss = functional.cross_entropy(logits.flatten(0, 1).float(), tokens[:, 1:].flatten())
    if "input_refilled" in ASKED:
        staging[:] = 1
    if "weight_changed" in ASKED:
        model.head.weight.data.mul_(0.9)
    scaler.scale(loss).backward()
    if "clips_scaled" not in ASKED:
        scaler.unscale_(optimizer)
    torch.nn.utils.clip_grad_norm_(model.parameters(), 0.25)
    scaler.step(optimizer)
    scaler.update()
    print(step, loss.item().hex())
