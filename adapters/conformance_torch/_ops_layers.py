"""Layers, losses and subgraphs in PyTorch, one call at a time."""

from collections.abc import Callable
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
from conformance_torch._ops_tensors import REDUCTIONS, index
from conformance_torch._ops_transformer import (
    addmm,
    attention,
    merge_heads,
    next_token_loss,
    rotary,
    split_heads,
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
    "addmm": lambda o, t: addmm(t["x"], t["weight"], t["bias"]),
    "matmul": lambda o, t: torch.matmul(
        *(t[k].mT if k == o.transpose else t[k] for k in ("x", "other"))
    ),
    "attention": lambda o, t: attention(
        t["x"], t["key"], t["value"], t.get("mask"), o.causal, o.scale
    ),
    "split_heads": lambda o, t: split_heads(t["x"], o.heads, o.parts, o.part),
    "merge_heads": lambda o, t: merge_heads(t["x"]),
    "rotary": lambda o, t: rotary(t["x"], o.base, o.interleaved, o.offset),
    "layer_norm": lambda o, t: F.layer_norm(
        t["x"], t["x"].shape[-o.axes :], t.get("weight"), t.get("bias"), o.eps
    ),
    "rms_norm": lambda o, t: F.rms_norm(t["x"], t["x"].shape[-o.axes :], t.get("weight"), o.eps),
    "group_norm": lambda o, t: F.group_norm(
        t["x"], o.groups, t.get("weight"), t.get("bias"), o.eps
    ),
    "instance_norm": lambda o, t: F.instance_norm(
        t["x"], weight=t.get("weight"), bias=t.get("bias"), eps=o.eps
    ),
    "silu": lambda o, t: F.silu(t["x"]),
    "swiglu": lambda o, t: F.silu(t["x"]) * t["other"],
    "embedding": lambda o, t: F.embedding(
        t["indices"], t["weight"], None if o.padding_index < 0 else o.padding_index
    ),
    "next_token_loss": lambda o, t: next_token_loss(
        t["x"], t["labels"], (t["labels"][:, 1:] >= 0).sum()
    ),
    "dropout": lambda o, t: F.dropout(t["x"], o.p, o.training),
    "interpolate": lambda o, t: F.interpolate(
        t["x"], None if o.factor else o.size, o.factor or None, o.method, o.align_corners or None
    ),
    "conv_transpose2d": lambda o, t: F.conv_transpose2d(
        t["x"],
        t["weight"],
        t.get("bias"),
        o.stride,
        o.padding,
        o.output_padding,
        o.groups,
        o.dilation,
    ),
    "gather": lambda o, t: t["x"].gather(o.axis, t["indices"]),
    "scatter": lambda o, t: (torch.scatter_add if o.accumulate else torch.scatter)(
        t["x"], o.axis, t["indices"], t["source"]
    ),
    "index": lambda o, t: index(o.form, t["x"], t["indices"]),
    "unfold": lambda o, t: F.unfold(t["x"], o.kernel, o.dilation, o.padding, o.stride),
    "sliding_window": lambda o, t: t["x"].unfold(o.axis, o.window, o.step),
    "reduction": lambda o, t: REDUCTIONS[o.function](o, t["x"]),
    "cumsum": lambda o, t: t["x"].cumsum(o.axis),
    "subgraph_conv": lambda o, t: F.conv2d(t["x"], t["weight"]),
    "subgraph_weight_update": lambda o, t: {
        "y": F.conv2d(t["x"], t["weight"]),
        "scaled": o.momentum * t["weight"],
    },
    "subgraph_input_gradient": lambda o, t: F.conv2d(F.relu(t["x"]), t["weight"], None, 2, 1),
    "subgraph_norm_inference": lambda o, t: _batch_norm(o, t, False),
    "subgraph_norm_gradients": lambda o, t: _batch_norm(o, t, True),
}


def _executor(calls: list[Table]) -> Callable[[list[Table]], list[Table]]:
    """Forward and backward, with all the calls in one graph."""
    operator = OPERATORS[calls[0]["operator"]]
    options = [SimpleNamespace(**call["options"]) for call in calls]
    forward = compiled(
        calls[0], lambda given: [operator(o, given[i]) for i, o in enumerate(options)]
    )

    @optional_kernels(calls[0])
    def execute(given: list[Table]) -> list[Table]:
        asked = [(i, name) for i, call in enumerate(calls) for name in call["gradients"]]
        sources = [given[i][name].requires_grad_() for i, name in asked]
        with torch.set_grad_enabled(bool(sources)):
            results = [x if isinstance(x, dict) else {"y": x} for x in forward(given)]
        if sources:
            ends = [
                (i, name) for i, own in enumerate(results) for name in own if f"d{name}" in given[i]
            ]
            gradients = torch.autograd.grad(
                [results[i][name] for i, name in ends],
                sources,
                [given[i][f"d{name}"] for i, name in ends],
            )
            for (i, name), gradient in zip(asked, gradients, strict=True):
                results[i][f"d{name}"] = gradient
        return [
            own | {k: given[i][k] for k in calls[i]["buffers"]} for i, own in enumerate(results)
        ]

    return execute


def _tensors(call: Table, arrays: Table) -> Table:
    return {name: to_tensor(call, name, array) for name, array in arrays.items()}


def _arrays(tensors: Table) -> Table:
    return {name: to_array(tensor) for name, tensor in tensors.items()}


def stage(call: Table) -> Callable[[Table], Staged]:
    execute = _executor([call])

    def load(arrays: Table) -> Staged:
        tensors = _tensors(call, arrays)
        return lambda: execute([tensors])[0], _arrays

    return load


def prepare(call: Table) -> Callable[[Table], Table]:
    execute = _executor([call])
    return lambda arrays: _arrays(execute([_tensors(call, arrays)])[0])


def prepare_together(calls: list[Table]) -> Callable[[list[Table]], list[Table]]:
    execute = _executor(calls)
    return lambda arrays: list(map(_arrays, execute(list(map(_tensors, calls, arrays)))))
