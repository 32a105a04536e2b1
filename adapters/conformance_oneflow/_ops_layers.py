"""Layers, losses and subgraphs in OneFlow, one call at a time."""

from collections.abc import Callable
from functools import partial
from types import SimpleNamespace
from typing import Any

from conformance import Unavailable
from conformance_oneflow._kernels import choose_kernels
from conformance_oneflow._libraries import flow
from conformance_oneflow._ops_calls import (
    Graph,
    Staged,
    State,
    Table,
    nn,
    optional_kernels,
    to_array,
    to_tensor,
)
from conformance_oneflow._ops_tensors import REDUCTIONS, index
from conformance_oneflow._ops_transformer import (
    attention,
    merge_heads,
    next_token_loss,
    rms_norm,
    rotary,
    split_heads,
)

F: Any = nn.functional
_ONLY_NCHW = (
    *("avg_pool", "adaptive_max_pool", "adaptive_avg_pool", "cross_entropy", "nll_loss"),
    *("group_norm", "instance_norm", "interpolate", "conv_transpose2d"),
)


def _conv(o: Any, x: Any, weight: Any, bias: Any = None, **options: Any) -> Any:
    if options.get("padding") == "same":
        # Only the layer takes this, and turns it into numbers.
        options["padding"] = nn.Conv2d(1, 1, o.kernel, 1, "same", o.dilation).padding
    return F.conv2d(x, weight, bias, channel_pos=o.format, **options)


def _batch_norm(o: Any, t: Table, training: bool, momentum: float = 0.125) -> Any:
    """As `nn.BatchNorm2d` calls it."""
    vectors = (t.get(name) for name in ("running_mean", "running_var", "weight", "bias"))
    options = {"epsilon": o.eps, "momentum": momentum, "is_training": training}
    return flow._C.normalization(t["x"], *vectors, axis=_axis(o, 1), **options)


def _with_parameters(module: Any, t: Table) -> Any:
    """For a norm that has no function."""
    module._parameters.update({name: t[name] for name in ("weight", "bias") if name in t})
    return module.forward(t["x"])


def _indexed(result: Any) -> Any:
    return result if flow.is_tensor(result) else {"y": result[0], "indices": result[1]}


def _axis(o: Any, axis: int) -> int:
    return (0, 3, 1, 2)[axis] if o.format == "channels_last" else axis


def _accuracy(o: Any, t: Table) -> Any:
    hits = flow.topk(t["x"], o.k, dim=1)[1] == t["labels"].unsqueeze(1)
    return hits.to(flow.float32).sum(dim=1).mean()


# Each takes the options and the tensors, and returns `y` or its named outputs.
OPERATORS: dict[str, Callable[[Any, Table], Any]] = {
    "conv2d": lambda o, t: _conv(
        *(o, t["x"], t["weight"], t.get("bias")),
        **{name: getattr(o, name) for name in ("stride", "padding", "dilation", "groups")},
    ),
    "batch_norm": lambda o, t: _batch_norm(o, t, o.training, o.momentum),
    "relu": lambda o, t: F.relu(t["x"].clone(), inplace=True) if o.in_place else F.relu(t["x"]),
    "gelu": lambda o, t: F.gelu(t["x"], approximate=o.approximate),
    "add": lambda o, t: t["x"] + t["other"],
    "max_pool": lambda o, t: _indexed(
        F.max_pool2d(
            t["x"], o.kernel, o.stride, o.padding, o.dilation, o.indices, o.ceil_mode, o.format
        )
    ),
    "avg_pool": lambda o, t: F.avg_pool2d(
        t["x"], o.kernel, o.stride, o.padding, o.ceil_mode, o.count_padding, o.divisor
    ),
    "adaptive_max_pool": lambda o, t: _indexed(F.adaptive_max_pool2d(t["x"], o.output, o.indices)),
    "adaptive_avg_pool": lambda o, t: F.adaptive_avg_pool2d(t["x"], o.output),
    "linear": lambda o, t: F.linear(t["x"], t["weight"], t.get("bias")),
    "softmax": lambda o, t: F.softmax(t["x"], _axis(o, o.axis)),
    "log_softmax": lambda o, t: F.log_softmax(t["x"], _axis(o, o.axis)),
    "cross_entropy": lambda o, t: F.cross_entropy(
        t["x"], t["labels"], t.get("class_weight"), o.ignore_index, o.reduction, o.smoothing
    ),
    "nll_loss": lambda o, t: flow._C.nll_loss(
        t["x"], t["labels"], t.get("class_weight"), o.ignore_index, o.reduction
    ),
    "accuracy": _accuracy,
    "addmm": lambda o, t: flow.matmul(t["x"], t["weight"]) + t["bias"],
    "matmul": lambda o, t: flow.matmul(
        *(t[k].transpose(-1, -2) if k == o.transpose else t[k] for k in ("x", "other"))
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
    "rms_norm": lambda o, t: rms_norm(t["x"], t.get("weight"), o.eps, o.axes),
    "group_norm": lambda o, t: _with_parameters(
        nn.GroupNorm(o.groups, t["x"].shape[1], o.eps, "bias" in t), t
    ),
    "instance_norm": lambda o, t: _with_parameters(
        (nn.InstanceNorm1d, nn.InstanceNorm2d)[o.rank - 3](
            t["x"].shape[1], o.eps, affine="bias" in t
        ),
        t,
    ),
    "silu": lambda o, t: F.silu(t["x"]),
    "swiglu": lambda o, t: F.silu(t["x"]) * t["other"],
    "embedding": lambda o, t: F.embedding(
        t["indices"], t["weight"], None if o.padding_index < 0 else o.padding_index
    ),
    "next_token_loss": lambda o, t: next_token_loss(
        t["x"], t["labels"], (t["labels"][:, 1:] >= 0).to(t["x"].dtype).sum()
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
    "gather": lambda o, t: flow.gather(t["x"], o.axis, t["indices"]),
    "scatter": lambda o, t: (flow.scatter_add if o.accumulate else flow.scatter)(
        t["x"], o.axis, t["indices"], t["source"]
    ),
    "index": lambda o, t: index(o.form, t["x"], t["indices"]),
    "unfold": lambda o, t: F.unfold(t["x"], o.kernel, o.dilation, o.padding, o.stride),
    "sliding_window": lambda o, t: t["x"].unfold(o.axis, o.window, o.step),
    "reduction": lambda o, t: REDUCTIONS[o.function](o, t["x"]),
    "cumsum": lambda o, t: flow.cumsum(t["x"], o.axis),
    "subgraph_conv": lambda o, t: _conv(o, t["x"], t["weight"]),
    "subgraph_weight_update": lambda o, t: {
        "y": _conv(o, t["x"], t["weight"]),
        "scaled": o.momentum * t["weight"],
    },
    "subgraph_input_gradient": lambda o, t: _conv(
        o, F.relu(t["x"]), t["weight"], stride=[2, 2], padding=[1, 1]
    ),
    "subgraph_norm_inference": lambda o, t: _batch_norm(o, t, False),
    "subgraph_norm_gradients": lambda o, t: _batch_norm(o, t, True),
}


def _check_offered(call: Table) -> None:
    options, name = call["options"], call["operator"]
    layout = options.get("layout", "nchw")
    if layout not in ("nchw", "nhwc"):
        raise Unavailable("mixed layouts", "layout")
    if layout == "nhwc" and name in _ONLY_NCHW:
        raise Unavailable("nhwc", "layout")
    if options.get("fused") and call["mode"] == "dynamic":
        raise Unavailable("fusion", "fused")
    if call.get("strides") and call["mode"] != "dynamic":
        raise Unavailable("strides", "strides")
    if options.get("masked_row"):
        raise Unavailable("attention of its own, which would define a masked row", "masked_row")


def _differentiated(call: Table, options: Any, tensors: Table) -> Table:
    """A graph's parameters must be float32, so its sources are activations of one such zero."""
    sources = {x: tensors[x] + tensors["zero"].to(tensors[x].dtype) for x in call["gradients"]}
    for source in sources.values():
        source.retain_grad()
    outputs = OPERATORS[call["operator"]](options, tensors | sources)
    outputs = outputs if isinstance(outputs, dict) else {"y": outputs}
    if sources:
        ends = [(x * tensors[f"d{k}"]).sum() for k, x in outputs.items() if f"d{k}" in tensors]
        sum(ends[1:], ends[0]).to(flow.float32).backward()
    return outputs | {f"d{name}": x.grad for name, x in sources.items() if x.grad is not None}


def _on_views(call: Table, options: Any, tensors: Table) -> Table:
    """Any operator in between would make them contiguous."""
    sources = [tensors[name].requires_grad_() for name in call["gradients"]]
    outputs = OPERATORS[call["operator"]](options, tensors)
    outputs = outputs if isinstance(outputs, dict) else {"y": outputs}
    gradients = flow.autograd.grad(outputs["y"], sources, tensors["dy"]) if sources else ()
    return outputs | {f"d{k}": x for k, x in zip(call["gradients"], gradients, strict=True)}


def stage(call: Table) -> Callable[[Table], Staged]:
    choose_kernels(call["device"], call.get("repeatable", True))
    _check_offered(call)
    options = SimpleNamespace(**call["options"])
    last = call["options"].get("layout") == "nhwc"
    options.format = "channels_last" if last else "channels_first"
    function = partial(_on_views if call.get("strides") else _differentiated, call, options)
    built: list[Any] = []

    def relayout(array: Any, order: tuple[int, ...]) -> Any:
        return array.transpose(order) if last and array.ndim == 4 else array

    def build(buffers: Table) -> tuple[State, Callable[[Table], Table]]:
        zero = {"zero": flow.zeros(1, device=call["device"])} if call["gradients"] else {}
        state = State(buffers | zero, ["zero"])
        if call["mode"] == "dynamic":
            return state, partial(state.forward, function)
        graph = Graph(state, function, call["options"].get("fused"))
        if zero:
            # A graph runs backward only with an optimizer, and this one stands still.
            graph.add_optimizer(flow.optim.SGD(state.parameters(), lr=0.0))
        return state, graph

    def fetch(found: Table) -> Table:
        found = found | {name: built[0].tensors[name] for name in call["buffers"]}
        return {name: relayout(to_array(x), (0, 3, 1, 2)) for name, x in found.items()}

    @optional_kernels(call)
    def load(arrays: Table) -> Staged:
        tensors = {k: to_tensor(call, relayout(x, (0, 2, 3, 1)), k) for k, x in arrays.items()}
        buffers = {name: tensors.pop(name) for name in call["buffers"]}
        built[:] = built or build({name: x.clone() for name, x in buffers.items()})
        state, execute = built
        with flow.no_grad():
            # The last example's NaN may have reached the zero, even at a rate of 0.
            for name, kept in state.tensors.items():
                kept.copy_(buffers.get(name, flow.zeros_like(kept)))
        return optional_kernels(call)(lambda: execute(tensors)), optional_kernels(call)(fetch)

    return load


def prepare(call: Table) -> Callable[[Table], Table]:
    load = stage(call)

    def run(arrays: Table) -> Table:
        execute, fetch = load(arrays)
        return fetch(execute())

    return run
