"""A Triton product that is compiled for a GPU, with NumPy in the place of its launch.

``python tf32_kernel.py audit|assert FORWARD BACKWARD FACTOR``. The two precisions are `tl.dot`'s.
The stand-in cuts its operands to TF32 unless that is "exact", so "ieee" is a kernel that lies.
"""

import ctypes
import sys
from functools import cache

import numpy as np
import torch
import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget

import conformance

way, forward_precision, backward_precision, factor = sys.argv[1:]


@triton.jit
def product(a, b, c, precision: tl.constexpr):
    places = tl.arange(0, 32)[:, None] * 32 + tl.arange(0, 32)[None, :]
    tl.store(
        c + places, tl.dot(tl.load(a + places), tl.load(b + places), input_precision=precision)
    )


@cache
def compiled(precision):
    signature = dict.fromkeys("abc", "*fp32") | {"precision": "constexpr"}
    source = triton.compiler.ASTSource(product, signature, {"precision": precision})
    return triton.compile(source, target=GPUTarget("cuda", 90, 32))


def launch(_, a, b, c, precision, **__):
    x, y, z = (memory(tensor) for tensor in (a, b, c))
    if precision != "exact":
        x, y = ((part.view(np.int32) & -(2**13)).view(np.float32) for part in (x, y))
    z[:] = x @ y
    return compiled("ieee" if precision == "exact" else precision)


def memory(tensor):
    pointer = ctypes.cast(tensor.data_ptr(), ctypes.POINTER(ctypes.c_float))
    return np.ctypeslib.as_array(pointer, tuple(tensor.shape))


def multiply(a, b, precision):
    assert a.numel()
    c = a.new_empty(len(a), b.shape[1])
    product[(1,)](a.contiguous(), b.contiguous(), c, precision)
    return c


class Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx, a, b):
        ctx.save_for_backward(a, b)
        return multiply(a, b, forward_precision)

    @staticmethod
    def backward(ctx, dy):
        a, b = ctx.saved_tensors
        da, db = multiply(dy, b.T, backward_precision), multiply(a.T, dy, backward_precision)
        return da, db * float(factor)


triton.JITFunction.run = launch
torch.manual_seed(0)
a, b = (torch.randn(shape, requires_grad=True) for shape in ((24, 32), (32, 40)))
if way == "assert":
    print(conformance.assert_kernel(Product.apply, lambda a, b: a @ b, a, b))
else:
    optimizer = torch.optim.SGD([a, b], 0.1)
    with conformance.audit():
        Product.apply(a, b).square().mean().backward()
        optimizer.step()
