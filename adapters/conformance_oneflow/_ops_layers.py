"""Layers, losses and subgraphs in OneFlow, one call at a time."""

from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

from conformance import Unavailable
from conformance_oneflow._libraries import flow
from conformance_oneflow._ops_calls import (
    Graph,
    State,
    Table,
    nn,
    optional_kernels,
    to_array,
    to_tensor,
)

F: Any = nn.functional
_ONLY_NCHW = ("avg_pool", "adaptive_max_pool", "adaptive_avg_pool", "cross_entropy", "nll_loss")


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
    layout = options.get("layout")
    if layout == "mixed" or (layout == "nhwc" and name in _ONLY_NCHW):
        raise Unavailable(f"the layout {layout}", "layout")
    if options["dtype"].endswith("16") and options.get("float32_parameters") is False:
        raise Unavailable("16-bit batch norm parameters", "dtype", "float32_parameters")
    if options.get("fused") and call["mode"] == "dynamic":
        raise Unavailable("fusion", "fused")


def prepare(call: Table) -> Callable[[Table], Table]:
    _check_offered(call)
    options, sources = SimpleNamespace(**call["options"]), call["gradients"]
    last = call["options"].get("layout") == "nhwc"
    options.format = "channels_last" if last else "channels_first"
    kept: Table = {}

    def relayout(array: Any, order: tuple[int, ...]) -> Any:
        return array.transpose(order) if last and array.ndim == 4 else array

    def function(tensors: Table) -> Table:
        outputs = OPERATORS[call["operator"]](options, tensors)
        outputs = outputs if isinstance(outputs, dict) else {"y": outputs}
        if sources:
            ends = [(x * tensors[f"d{k}"]).sum() for k, x in outputs.items() if f"d{k}" in tensors]
            sum(ends[1:], ends[0]).backward()
        gradients = {f"d{name}": kept["state"].tensors[name].grad for name in sources}
        return outputs | {name: x for name, x in gradients.items() if x is not None}

    def execute(tensors: Table) -> Table:
        held = {name: tensors.pop(name) for name in (*sources, *call["buffers"])}
        if call["mode"] == "dynamic":
            kept["state"] = State(held, sources)
            return dict(kept["state"](function, tensors))
        if "graph" not in kept:
            kept["state"] = state = State(held, sources)
            kept["graph"] = Graph(state, function, call["options"].get("fused"))
            if sources:
                # A graph runs backward only with an optimizer, and this one stands still.
                kept["graph"].add_optimizer(flow.optim.SGD(state.parameters(), lr=0.0))
        else:
            with flow.no_grad():
                for name, tensor in held.items():
                    kept["state"].tensors[name].copy_(tensor)
        return dict(kept["graph"](tensors))

    @optional_kernels(call)
    def run(arrays: Table) -> Table:
        found = execute({k: to_tensor(call, relayout(x, (0, 2, 3, 1))) for k, x in arrays.items()})
        results = {name: to_array(x) for name, x in found.items()}
        results |= {name: to_array(kept["state"].tensors[name]) for name in call["buffers"]}
        return {name: relayout(x, (0, 3, 1, 2)) for name, x in results.items()}

    return run
