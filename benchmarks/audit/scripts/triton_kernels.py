"""Small Triton kernels as people write them, each with faults that can be switched on.

    triton_kernels.py KERNEL [FAULT] [SEED]

trains through one. Without a GPU they run under Triton's interpreter.
"""

import os
import sys
from collections.abc import Callable
from typing import Any

if not os.path.exists("/dev/nvidiactl"):
    os.environ["TRITON_INTERPRET"] = "1"

import torch
import triton
import triton.language as tl
from torch.nn import functional

DEVICE = "cpu" if os.environ.get("TRITON_INTERPRET") == "1" else "cuda"
BLOCK, EPS, IGNORED = 64, 1e-6, -100
fault = ""


@triton.jit
def gate_kernel(A, B, G, Y, Z, count, FAULT: tl.constexpr, BACKWARD: tl.constexpr):
    at = tl.program_id(0) * 64 + tl.arange(0, 64)
    inside = at < (count - 1 if FAULT == "short_mask" else count)
    a = tl.load(A + at, mask=inside, other=0.0).to(tl.float32)
    b = tl.load(B + at, mask=inside, other=0.0).to(tl.float32)
    share = 1 / (1 + tl.exp(-a))
    if BACKWARD:
        g = tl.load(G + at, mask=inside, other=0.0).to(tl.float32)
        slope = share if FAULT == "half_derivative" else share * (1 + a * (1 - share))
        tl.store(Y + at, g * b * slope, mask=inside)
        tl.store(Z + at, g * a * share, mask=inside)
    else:
        tl.store(Y + at, a * share * b, mask=inside)


class Gate(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, a: Any, b: Any) -> Any:
        a, b = (a, b) if fault == "input_strides" else (a.contiguous(), b.contiguous())
        context.save_for_backward(a, b)
        y, count = a.new_zeros(a.shape), a.numel()
        blocks = count // BLOCK if fault == "tail" else triton.cdiv(count, BLOCK)
        gate_kernel[(blocks,)](a, b, a, y, y, count, fault, False)
        return y

    @staticmethod
    def backward(context: Any, dy: Any) -> Any:
        (a, b), count = context.saved_tensors, dy.numel()
        dy = dy if fault == "gradient_strides" else dy.contiguous()
        da, db = a.new_zeros(a.shape), a.new_zeros(a.shape)
        blocks = count // BLOCK if fault == "backward_tail" else triton.cdiv(count, BLOCK)
        gate_kernel[(blocks,)](a, b, dy, da, db, count, fault, True)
        return da, None if fault == "dropped" else db


@triton.jit
def norm_kernel(
    X, W, G, Y, Z, size, eps, SIZE: tl.constexpr, FAULT: tl.constexpr, BACKWARD: tl.constexpr
):
    columns = tl.arange(0, SIZE)
    at, inside = tl.program_id(0) * size + columns, columns < size
    x = tl.load(X + at, mask=inside, other=0.0)
    squares = (
        (x * x).to(tl.float32) if FAULT == "no_upcast" else x.to(tl.float32) * x.to(tl.float32)
    )
    x, w = x.to(tl.float32), tl.load(W + columns, mask=inside, other=0.0).to(tl.float32)
    count = SIZE if FAULT == "block_divisor" else size
    if FAULT == "fixed_eps" or (FAULT == "backward_eps" and BACKWARD):
        eps = 1e-5
    inverse = 1 / tl.sqrt(tl.sum(squares, 0) / count + eps)
    if BACKWARD:
        g = tl.load(G + at, mask=inside, other=0.0).to(tl.float32)
        along = 0.0 if FAULT == "constant_statistics" else tl.sum(g * w * x, 0) / count
        tl.store(Y + at, (g * w - x * inverse * inverse * along) * inverse, mask=inside)
        tl.store(Z + at, g * x * inverse, mask=inside)
    else:
        tl.store(Y + at, x * inverse * w, mask=inside)


class Norm(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, x: Any, weight: Any, eps: float) -> Any:
        x, weight, (rows, size) = x.contiguous(), weight.contiguous(), x.shape
        context.save_for_backward(x, weight)
        context.settings = size, eps, triton.next_power_of_2(size), fault
        norm_kernel[(rows,)](x, weight, x, y := torch.empty_like(x), y, *context.settings, False)
        return y

    @staticmethod
    def backward(context: Any, dy: Any) -> Any:
        x, weight = context.saved_tensors
        dx, parts = torch.empty_like(x), torch.empty_like(x, dtype=torch.float32)
        norm_kernel[(len(x),)](x, weight, dy.contiguous(), dx, parts, *context.settings, True)
        parts = parts[: len(x) // 4 * 4] if fault == "last_rows" else parts
        return dx, parts.sum(0).to(weight.dtype), None


@triton.jit
def softmax_kernel(X, Y, size, stride, SIZE: tl.constexpr, FAULT: tl.constexpr):
    row, columns = tl.program_id(0), tl.arange(0, SIZE)
    padding = 0.0 if FAULT == "zero_padding" else -float("inf")
    x = tl.load(X + row * stride + columns, mask=columns < size, other=padding).to(tl.float32)
    terms = tl.exp(x if FAULT == "no_maximum" else x - tl.max(x, 0))
    tl.store(Y + row * size + columns, terms / tl.sum(terms, 0), mask=columns < size)


class Softmax(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, x: Any) -> Any:
        x = x if x.stride(1) == 1 else x.contiguous()
        (rows, size), y = x.shape, x.new_empty(x.shape)
        stride = size if fault == "row_stride" else x.stride(0)
        softmax_kernel[(rows,)](x, y, size, stride, triton.next_power_of_2(size), fault)
        context.save_for_backward(y)
        return y

    @staticmethod
    def backward(context: Any, dy: Any) -> Any:
        (y,) = context.saved_tensors
        return y * (dy - (dy * y).sum(1, keepdim=True))


@triton.jit
def loss_kernel(X, LABELS, LOSS, DX, size, SIZE: tl.constexpr, FAULT: tl.constexpr):
    row, columns = tl.program_id(0), tl.arange(0, SIZE)
    padding = 0.0 if FAULT == "zero_padding" else -float("inf")
    x = tl.load(X + row * size + columns, mask=columns < size, other=padding).to(tl.float32)
    label, x = tl.load(LABELS + row), x - tl.max(x, 0)
    total, kept = tl.sum(tl.exp(x), 0), tl.where(label >= 0, 1.0, 0.0)
    tl.store(LOSS + row, kept * (tl.log(total) - tl.sum(tl.where(columns == label, x, 0.0), 0)))
    slope = tl.exp(x) / total - tl.where(columns == label, 1.0, 0.0)
    slope = slope if FAULT == "ignored_gradient" else slope * kept
    tl.store(DX + row * size + columns, slope, mask=columns < size)


class Loss(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, x: Any, labels: Any, reduction: str) -> Any:
        x, labels, (rows, size) = x.contiguous(), labels.contiguous(), x.shape
        losses, dx = x.new_empty(rows, dtype=torch.float32), torch.empty_like(x)
        loss_kernel[(rows,)](x, labels, losses, dx, size, triton.next_power_of_2(size), fault)
        count = rows if fault == "counts_ignored" else (labels >= 0).sum().clamp(min=1)
        context.save_for_backward(dx / count)
        return losses.sum() / count

    @staticmethod
    def backward(context: Any, dy: Any) -> Any:
        return context.saved_tensors[0] * (1 if fault == "unscaled" else dy), None, None


def gate(a: Any, b: Any) -> Any:
    return functional.silu(a) * b


def norm(x: Any, weight: Any, eps: float) -> Any:
    wide = x.float()
    return (wide * (wide.square().mean(-1, keepdim=True) + eps).rsqrt() * weight).to(x.dtype)


def softmax(x: Any) -> Any:
    return x.softmax(-1)


def loss(x: Any, labels: Any) -> Any:
    return functional.cross_entropy(x, labels, reduction="sum") / (labels >= 0).sum().clamp(min=1)


def example(kernel: str, hidden: Callable[..., Any], weight: Any) -> tuple[Any, ...]:
    """`hidden` gives a tensor of a shape, and `weight` is one row."""
    if kernel == "gate":
        return hidden(22, 6).T, hidden(6, 22)
    if kernel == "norm":
        size = 200 if weight.dtype == torch.float16 else 0.02
        return (size * hidden(6, 22)).to(weight.dtype), weight, EPS
    if kernel == "softmax":
        return (hidden(6, 25)[:, :22],)
    return hidden(6, 22), torch.tensor([3, IGNORED, 21, 0, 7, 7], device=DEVICE), "mean"


KERNELS: dict[str, tuple[Any, Callable[..., Any]]] = {
    "gate": (Gate, gate),
    "norm": (Norm, norm),
    "softmax": (Softmax, softmax),
    "loss": (Loss, loss),
}


def dtype_for(words: list[str]) -> Any:
    return torch.float16 if {"no_upcast", "float16"} & set(words) else torch.float32


def train(kernel: str, dtype: Any) -> None:
    layers = torch.nn.ModuleDict({str(n): torch.nn.Linear(8, n) for n in (6, 22, 25)}).to(DEVICE)
    weight = torch.nn.Parameter(torch.ones(22, device=DEVICE))
    optimizer = torch.optim.SGD([*layers.parameters(), weight], 0.01)

    def hidden(rows: int, size: int) -> Any:
        return layers[str(size)](torch.randn(rows, 8, device=DEVICE))

    for _ in range(2):
        optimizer.zero_grad()
        y = KERNELS[kernel][0].apply(*example(kernel, hidden, weight.to(dtype)))
        (y.T * torch.randn(22, 6, device=DEVICE) if y.ndim else y / 2).sum().backward()
        optimizer.step()


if __name__ == "__main__":
    torch.manual_seed(int(sys.argv[-1]) if sys.argv[-1].isdigit() else 0)
    fault = next(iter(sys.argv[2:]), "")
    train(sys.argv[1], dtype_for(sys.argv))
