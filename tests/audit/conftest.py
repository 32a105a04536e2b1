"""Small PyTorch scripts that share their start."""

from textwrap import dedent

import pytest

START = """\
import sys, threading, torch
from torch import nn
F = nn.functional
torch.manual_seed(0)
model = nn.Sequential(nn.Linear(8, 32), nn.Identity(), nn.Linear(32, 2))
optimizer = torch.optim.SGD(model.parameters(), 0.01)
def train(middle=lambda h: h, steps=3, optimizer=optimizer):
    for step in range(steps):
        optimizer.zero_grad()
        model[2](middle(model[0](torch.randn(16, 8)))).square().mean().backward()
        optimizer.step()
def custom(forward, backward):
    class Custom(torch.autograd.Function):
        generate_vmap_rule = True
        @staticmethod
        def forward(x):
            return forward(x)
        @staticmethod
        def setup_context(context, inputs, output):
            context.save_for_backward(*inputs)
        @staticmethod
        def backward(context, dy):
            return backward(dy, *context.saved_tensors)
    return Custom.apply
library = torch.library.Library("aten", "IMPL")
def spoil(name, change):
    right = torch.library.get_kernel(f"aten::{name}", "CPU")
    def kernel(keys, *args, **kwargs):
        y = right.call_boxed(keys, *args, **kwargs)
        return y if y.dtype == torch.float64 else change(y)
    library.impl(name, kernel, "CPU", with_keyset=True)
def on_a_thread(function):
    def run(*args):
        results = []
        thread = threading.Thread(target=lambda: results.append(function(*args)))
        thread.start(); thread.join()
        return results[0]
    return run
def zeroed(y, place):
    y[place] = 0
    return y
"""


@pytest.fixture
def script(tmp_path):
    def write(code):
        (path := tmp_path / "train.py").write_text(START + dedent(code))
        return path

    return write
