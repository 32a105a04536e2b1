"""Layers, losses and subgraphs in Paddle, one call at a time."""

from collections.abc import Callable
from functools import partial
from types import SimpleNamespace
from typing import Any

import paddle
import paddle.nn.functional as F

from conformance import Unavailable
from conformance_paddle._ops_calls import (
    Staged,
    Table,
    converted,
    decode,
    encode,
    new_program,
    optional_kernels,
    select,
    storage_of,
)
from conformance_paddle._ops_tensors import REDUCTIONS, index
from conformance_paddle._ops_transformer import (
    attention,
    merge_heads,
    next_token_loss,
    rms_norm,
    rotary,
    split_heads,
    swiglu,
)

_ONLY_NCHW = ("adaptive_max_pool", "nll_loss", "instance_norm")
_KERNELS = ("weight", "dweight", "scaled", "dscaled")


def _batch_norm(o: Any, t: Table, training: bool, momentum: float = 0.125) -> Any:
    vectors = (t.get(name) for name in ("running_mean", "running_var", "weight", "bias"))
    return F.batch_norm(t["x"], *vectors, training, 1 - momentum, o.eps, o.format)


def _indexed(result: Any) -> Any:
    return {"y": result[0], "indices": result[1]} if isinstance(result, tuple) else result


def _axis(o: Any, axis: int) -> int:
    return (0, 3, 1, 2)[axis] if o.format == "NHWC" else axis


def _cross_entropy(o: Any, t: Table) -> Any:
    options = {"soft_label": o.labels != "index", "axis": _axis(o, 1)}
    # Classes on the last axis are the only form that is documented for every option.
    options |= {"axis": -1} if options["axis"] == o.rank - 1 else {}
    loss = F.cross_entropy(
        t["x"],
        t["labels"],
        t.get("class_weight"),
        o.ignore_index,
        o.reduction,
        label_smoothing=o.smoothing,
        **options,
    )
    return loss.squeeze(options["axis"]) if len(loss.shape) == o.rank else loss


# Each takes the options and the tensors, and returns `y` or its named outputs.
OPERATORS: dict[str, Callable[[Any, Table], Any]] = {
    "conv2d": lambda o, t: F.conv2d(
        t["x"], t["weight"], t.get("bias"), o.stride, o.padding, o.dilation, o.groups, o.format
    ),
    "batch_norm": lambda o, t: _batch_norm(o, t, o.training, o.momentum),
    "relu": lambda o, t: F.relu_(t["x"].clone()) if o.in_place else F.relu(t["x"]),
    "gelu": lambda o, t: F.gelu(t["x"], o.approximate == "tanh"),
    "add": lambda o, t: t["x"] + t["other"],
    "max_pool": lambda o, t: _indexed(
        F.max_pool2d(t["x"], o.kernel, o.stride, o.padding, o.indices, o.ceil_mode, o.format)
    ),
    "avg_pool": lambda o, t: F.avg_pool2d(
        *(t["x"], o.kernel, o.stride, o.padding, o.ceil_mode),
        *(not o.count_padding, o.divisor or None, o.format),
    ),
    "adaptive_max_pool": lambda o, t: _indexed(F.adaptive_max_pool2d(t["x"], o.output, o.indices)),
    "adaptive_avg_pool": lambda o, t: F.adaptive_avg_pool2d(t["x"], o.output, o.format),
    "linear": lambda o, t: F.linear(t["x"], t["weight"], t.get("bias")),
    "softmax": lambda o, t: F.softmax(t["x"], _axis(o, o.axis)),
    "log_softmax": lambda o, t: F.log_softmax(t["x"], _axis(o, o.axis)),
    "cross_entropy": _cross_entropy,
    "nll_loss": lambda o, t: F.nll_loss(
        t["x"], t["labels"], t.get("class_weight"), o.ignore_index, o.reduction
    ),
    "accuracy": lambda o, t: paddle.metric.accuracy(t["x"], t["labels"].reshape([-1, 1]), o.k),
    "addmm": lambda o, t: F.linear(t["x"], t["weight"], t["bias"]),
    "matmul": lambda o, t: paddle.matmul(
        t["x"], t["other"], o.transpose == "x", o.transpose == "other"
    ),
    "attention": lambda o, t: attention(
        t["x"], t["key"], t["value"], t.get("mask"), o.causal, o.scale
    ),
    "split_heads": lambda o, t: split_heads(t["x"], o.heads, o.parts, o.part),
    "merge_heads": lambda o, t: merge_heads(t["x"]),
    "rotary": lambda o, t: rotary(t["x"], o.base, o.interleaved, o.offset),
    "layer_norm": lambda o, t: F.layer_norm(
        t["x"],
        t["x"].shape[-o.axes :],
        *(t[k].flatten() if k in t else None for k in ("weight", "bias")),
        o.eps,
    ),
    "rms_norm": lambda o, t: rms_norm(t["x"], t.get("weight"), o.eps, o.axes),
    "group_norm": lambda o, t: F.group_norm(
        t["x"],
        o.groups,
        epsilon=o.eps,
        weight=t.get("weight"),
        bias=t.get("bias"),
        data_format=o.format if o.rank == 4 else "NCL",
    ),
    "instance_norm": lambda o, t: F.instance_norm(
        t["x"], weight=t.get("weight"), bias=t.get("bias"), eps=o.eps
    ),
    "silu": lambda o, t: F.silu(t["x"]),
    "swiglu": lambda o, t: swiglu(t["x"], t["other"]),
    "embedding": lambda o, t: F.embedding(
        t["indices"], t["weight"], None if o.padding_index < 0 else o.padding_index
    ),
    "next_token_loss": lambda o, t: next_token_loss(
        t["x"], t["labels"], (t["labels"][:, 1:] >= 0).sum().astype(t["x"].dtype)
    ),
    "dropout": lambda o, t: F.dropout(t["x"], o.p, training=o.training),
    "interpolate": lambda o, t: F.interpolate(
        t["x"],
        None if o.factor else o.size,
        o.factor or None,
        o.method,
        o.align_corners,
        data_format=o.format,
    ),
    "conv_transpose2d": lambda o, t: F.conv2d_transpose(
        t["x"],
        t["weight"],
        t.get("bias"),
        o.stride,
        o.padding,
        o.output_padding,
        groups=o.groups,
        dilation=o.dilation,
        data_format=o.format,
    ),
    "gather": lambda o, t: paddle.take_along_axis(t["x"], t["indices"], o.axis),
    "scatter": lambda o, t: paddle.put_along_axis(
        t["x"], t["indices"], t["source"], o.axis, "add" if o.accumulate else "assign"
    ),
    "index": lambda o, t: index(o.form, t["x"], t["indices"]),
    "unfold": lambda o, t: F.unfold(t["x"], o.kernel, o.stride, o.padding, o.dilation),
    "sliding_window": lambda o, t: paddle.unfold(t["x"], o.axis, o.window, o.step),
    "reduction": lambda o, t: REDUCTIONS[o.function](o, t["x"]),
    "cumsum": lambda o, t: t["x"].cumsum(o.axis),
    "subgraph_conv": lambda o, t: F.conv2d(t["x"], t["weight"], data_format=o.format),
    "subgraph_weight_update": lambda o, t: {
        "y": F.conv2d(t["x"], t["weight"], data_format=o.format),
        "scaled": o.momentum * t["weight"],
    },
    "subgraph_input_gradient": lambda o, t: F.conv2d(
        F.relu(t["x"]), t["weight"], None, 2, 1, data_format=o.format
    ),
    "subgraph_norm_inference": lambda o, t: _batch_norm(o, t, False),
    "subgraph_norm_gradients": lambda o, t: _batch_norm(o, t, True),
}


def _check_offered(name: str, o: Any) -> None:
    layout = getattr(o, "layout", "nchw")
    if layout not in ("nchw", "nhwc"):
        raise Unavailable("mixed layouts", "layout")
    if layout == "nhwc" and name in _ONLY_NCHW:
        raise Unavailable("nhwc", "layout")
    if name == "max_pool" and list(o.dilation) != [1, 1]:
        raise Unavailable("dilation", "dilation")
    if name == "max_pool" and o.indices and layout == "nhwc":
        raise Unavailable("indices in nhwc", "indices", "layout")


def _relayout(call: Table, name: str, array: Any, order: tuple[int, ...]) -> Any:
    if call["operator"] == "linear" and name in _KERNELS:
        return array.T
    last = call["options"].get("layout") == "nhwc" and array.ndim == 4 and name not in _KERNELS
    return array.transpose(order) if last else array


def _to_tensor(call: Table, name: str, array: Any) -> Any:
    strides = call.get("strides", {}).get(name)
    tensor = paddle.to_tensor(storage_of(array, strides) if strides else array)
    tensor = paddle.as_strided(tensor, array.shape, strides) if strides else tensor
    tensor.stop_gradient = name not in call["gradients"]
    return tensor


def _in_dygraph(call: Table, function: Callable[[Table], Table]) -> Callable[[Table], Staged]:
    forward, sources = converted(call, function), call["gradients"]

    def execute(tensors: Table) -> Table:
        for name in sources:
            tensors[name].clear_gradient(False)
        with paddle.set_grad_enabled(bool(sources)):
            outputs = forward(tensors)
        if sources:
            ends = [name for name in outputs if f"d{name}" in tensors]
            paddle.autograd.backward([outputs[x] for x in ends], [tensors[f"d{x}"] for x in ends])
        outputs |= {f"d{x}": tensors[x].grad for x in sources if tensors[x].grad is not None}
        return outputs | {name: tensors[name] for name in call["buffers"]}

    def load(arrays: Table) -> Staged:
        tensors = {name: _to_tensor(call, name, x) for name, x in arrays.items()}
        return partial(execute, tensors), lambda found: {k: x.numpy() for k, x in found.items()}

    return load


def _in_program(call: Table, function: Callable[[Table], Table]) -> Callable[[Table], Staged]:
    executor, scope = paddle.static.Executor(select(call)), paddle.static.Scope()
    built: list[Any] = []

    def build(arrays: Table) -> None:
        with new_program() as (main, _):
            tensors = {}
            for name, x in arrays.items():
                if name in call["buffers"]:
                    tensors[name] = paddle.create_parameter(x.shape, x.dtype.name, name)
                else:
                    tensors[name] = paddle.static.data(name, x.shape, x.dtype.name)
                tensors[name].stop_gradient = name not in call["gradients"]
            outputs = function(tensors)
            if call["gradients"]:
                ends = [name for name in outputs if f"d{name}" in tensors]
                gradients = paddle.static.gradients(
                    [outputs[name] for name in ends],
                    [tensors[name] for name in call["gradients"]],
                    [tensors[f"d{name}"] for name in ends],
                )
                named = zip(call["gradients"], gradients, strict=True)
                outputs |= {f"d{name}": x for name, x in named if x is not None}
        built[:] = main, outputs

    def execute(feed: Table, buffers: Table) -> Table:
        program, outputs = built
        found = executor.run(program, feed, list(outputs.values()), scope=scope, return_numpy=False)
        return dict(zip(outputs, found, strict=True)) | buffers

    def load(arrays: Table) -> Staged:
        if not built:
            build(arrays)
        feed = {name: f"given/{name}" for name in arrays if name not in call["buffers"]}
        stored = {name: scope.var(feed.get(name, name)).get_tensor() for name in arrays}
        for name, tensor in stored.items():
            tensor.set(arrays[name], executor.place)
        return partial(execute, {name: stored.pop(name) for name in feed}, stored), dict

    return load


def stage(call: Table) -> Callable[[Table], Staged]:
    options = SimpleNamespace(**call["options"])
    options.format = "NHWC" if call["options"].get("layout") == "nhwc" else "NCHW"
    _check_offered(call["operator"], options)
    if call.get("strides") and call["mode"] == "program":
        raise Unavailable("strides", "strides")
    if call["operator"] == "sliding_window" and call["mode"] != "dynamic":
        raise Unavailable("Tensor.unfold outside dygraph", "dtype")
    select(call)

    def function(tensors: Table) -> Table:
        outputs = OPERATORS[call["operator"]](options, tensors)
        return outputs if isinstance(outputs, dict) else {"y": outputs}

    place = (_in_program if call["mode"] == "program" else _in_dygraph)(call, function)

    @optional_kernels(call)
    def load(arrays: Table) -> Staged:
        given = {k: encode(call, _relayout(call, k, x, (0, 2, 3, 1))) for k, x in arrays.items()}
        execute, read = place(given)

        def fetch(found: Table) -> Table:
            return {k: _relayout(call, k, decode(x), (0, 3, 1, 2)) for k, x in read(found).items()}

        return optional_kernels(call)(execute), fetch

    return load


def prepare(call: Table) -> Callable[[Table], Table]:
    load = stage(call)

    def run(arrays: Table) -> Table:
        execute, fetch = load(arrays)
        return fetch(execute())

    return run
