"""Layers, losses and subgraphs in PyTorch, one call at a time."""

from collections.abc import Callable
from functools import partial
from types import SimpleNamespace
from typing import Any

import torch
import torch.nn.functional as F

from conformance_torch._ops_calls import (
    Staged,
    Table,
    compiled,
    optional_kernels,
    to_array,
    to_tensor,
)


def _batch_norm(o: Any, t: Table, training: bool, momentum: float = 0.125) -> Any:
    vectors = (t.get(name) for name in ("running_mean", "running_var", "weight", "bias"))
    return F.batch_norm(t["x"], *vectors, training, momentum, o.eps)


def _indexed(result: Any) -> Any:
    return {"y": result[0], "indices": result[1]} if isinstance(result, tuple) else result


def _loss(function: Any, o: Any, t: Table, **more: Any) -> Any:
    options = {"ignore_index": o.ignore_index, "reduction": o.reduction, **more}
    return function(t["x"], t["labels"], t.get("class_weight"), **options)


# Each takes the options and the tensors, and returns `y` or its named outputs.
OPERATORS: dict[str, Callable[[Any, Table], Any]] = {
    "conv2d": lambda o, t: F.conv2d(
        t["x"], t["weight"], t.get("bias"), o.stride, o.padding, o.dilation, o.groups
    ),
    "batch_norm": lambda o, t: _batch_norm(o, t, o.training, o.momentum),
    "relu": lambda o, t: F.relu_(t["x"].clone()) if o.in_place else F.relu(t["x"]),
    "gelu": lambda o, t: F.gelu(t["x"], approximate=o.approximate),
    "add": lambda o, t: t["x"] + t["other"],
    "max_pool": lambda o, t: _indexed(
        F.max_pool2d(t["x"], o.kernel, o.stride, o.padding, o.dilation, o.ceil_mode, o.indices)
    ),
    "avg_pool": lambda o, t: F.avg_pool2d(
        t["x"], o.kernel, o.stride, o.padding, o.ceil_mode, o.count_padding, o.divisor or None
    ),
    "adaptive_max_pool": lambda o, t: _indexed(F.adaptive_max_pool2d(t["x"], o.output, o.indices)),
    "adaptive_avg_pool": lambda o, t: F.adaptive_avg_pool2d(t["x"], o.output),
    "linear": lambda o, t: F.linear(t["x"], t["weight"], t.get("bias")),
    "softmax": lambda o, t: F.softmax(t["x"], o.axis),
    "log_softmax": lambda o, t: F.log_softmax(t["x"], o.axis),
    "cross_entropy": lambda o, t: _loss(F.cross_entropy, o, t, label_smoothing=o.smoothing),
    "nll_loss": lambda o, t: _loss(F.nll_loss, o, t),
    "accuracy": lambda o, t: (t["x"].topk(o.k)[1] == t["labels"][:, None]).any(1).float().mean(),
    "subgraph_conv": lambda o, t: F.conv2d(t["x"], t["weight"]),
    "subgraph_weight_update": lambda o, t: {
        "y": F.conv2d(t["x"], t["weight"]),
        "scaled": o.momentum * t["weight"],
    },
    "subgraph_input_gradient": lambda o, t: F.conv2d(F.relu(t["x"]), t["weight"], None, 2, 1),
    "subgraph_norm_inference": lambda o, t: _batch_norm(o, t, False),
    "subgraph_norm_gradients": lambda o, t: _batch_norm(o, t, True),
}


def stage(call: Table) -> Callable[[Table], Staged]:
    operator, options = OPERATORS[call["operator"]], SimpleNamespace(**call["options"])
    forward = compiled(call, lambda tensors: operator(options, tensors))

    @optional_kernels(call)
    def execute(tensors: Table) -> Table:
        sources = [tensors[name].requires_grad_() for name in call["gradients"]]
        with torch.set_grad_enabled(bool(sources)):
            outputs = forward(tensors)
            outputs = outputs if isinstance(outputs, dict) else {"y": outputs}
            if sources:
                ends = [name for name in outputs if f"d{name}" in tensors]
                gradients = torch.autograd.grad(
                    [outputs[name] for name in ends], sources, [tensors[f"d{x}"] for x in ends]
                )
                outputs |= {f"d{k}": x for k, x in zip(call["gradients"], gradients, strict=True)}
        return {**outputs, **{name: tensors[name] for name in call["buffers"]}}

    def load(arrays: Table) -> Staged:
        tensors = {name: to_tensor(call, name, array) for name, array in arrays.items()}
        return partial(execute, tensors), lambda found: {k: to_array(x) for k, x in found.items()}

    return load


def prepare(call: Table) -> Callable[[Table], Table]:
    load = stage(call)

    def run(arrays: Table) -> Table:
        execute, fetch = load(arrays)
        return fetch(execute())

    return run
