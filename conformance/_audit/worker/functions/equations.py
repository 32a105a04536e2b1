"""A function call in the operator table's terms, so that a framework is not its own reference."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from conformance._audit.worker.evidence import tabled
from conformance._audit.worker.functions.invocation import Invocation, Slot
from conformance._audit.worker.problem import Problem, exact
from conformance._core.audit import Observed, Tensors
from conformance._spec.operators import equations_of

Given = dict[str, Any]
Shapes = Sequence[tuple[int, ...]]

_SYNONYMS = {"input": "x", "dim": "axis"}
_LAYER = ("x", "weight", "bias")
_TENSORS = {*_LAYER, "other", "transposed", "running_mean", "running_var", "labels"}
_TENSORS |= {"key", "value", "mask"}
_SHOWS = 1e-5
"""The relative change of an element by which a listed difference shows."""
_CHANNELS_LAST = ("NLC", "NHWC", "NDHWC", "channels_last")


@dataclass(frozen=True)
class Equation:
    kind: str
    options: dict[str, Any] = field(default_factory=dict)
    arguments: Sequence[str] = ("x",)
    into: Callable[[str, Any], Any] | None = None
    """From an argument's name, or "y", and its array to the table's layout, if that is another."""
    back: Callable[[Any], Any] = lambda y: y
    positions: Sequence[int | None] = ()
    departures: Mapping[str, tuple[float, float]] = field(default_factory=dict)
    """As `Observed.departures`."""

    def _into(self, name: str, x: Any) -> Any:
        return self.into(name, x) if self.into else x

    def forward(self, inputs: Tensors) -> Any:
        pairs = zip(self.arguments, self.positions, strict=True)
        arguments = (None if i is None else self._into(name, exact(inputs[i])) for name, i in pairs)
        return np.asarray(self.back(equations_of(self.kind)(**self.options).forward(*arguments)))

    def tolerance(self, seen: Observed, inputs: Tensors, given: Tensors | None, target: int) -> Any:
        """The table's, for a result in the script's layout."""
        names = dict(zip(self.positions, self.arguments, strict=True))
        own = [self._into(names.get(i, ""), x) for i, x in enumerate(inputs)]
        in_table = replace(seen, inputs=own, equation=(self.kind, self.options, self.positions))
        problem = Problem(in_table, [target], given and [self._into("y", given[0]), *given[1:]])
        if not (call := problem.call(target)):
            return 0.0
        allowed = tabled(problem, call)
        if given is None:
            return self.back(allowed)
        result = np.empty(inputs[target].shape)
        places = np.arange(result.size).reshape(result.shape)
        result.flat[self._into(names[target], places)] = np.broadcast_to(allowed, own[target].shape)
        return result


def named_arguments(call: Invocation) -> tuple[str, Given]:
    """Its kind, and its arguments by the names used here. Nothing, if any of them is unknown."""
    kind, text = call.kit.signatures.get(call.operator, ("", ""))
    names = {word.partition(":")[0]: word.rpartition(":")[2] for word in text.split()}
    args, kwargs = call.template
    given = dict(zip(names.values(), args, strict=False))
    given |= {names.get(k) or _SYNONYMS.get(k, k): x for k, x in kwargs.items()}
    given = {k: x for k, x in given.items() if x is not None and k != "name"}
    tensors = {k for k, x in given.items() if isinstance(x, Slot)}
    known = len(args) <= len(names) and given.keys() <= {*names.values()}
    if not known or "x" not in tensors or tensors - _TENSORS or len(tensors) < len(call.forms):
        return "", {}
    return kind, {**call.kit.defaults.get(kind, {}), **given}


def equation_of(
    call: Invocation, kind: str, given: Given, inputs: Tensors, output: Any
) -> Equation | None:
    shapes = {k: inputs[x.index].shape for k, x in given.items() if isinstance(x, Slot)}
    found = None
    with suppress(_Untabled):
        found = _READERS[kind](kind, given, shapes | {"y": output.shape}) if kind else None
    if not found or call.random or not all(x.size for x in inputs):
        return None
    positions = [given[k].index if k in given else None for k in found.arguments]
    return _under_conventions(call, replace(found, positions=positions), inputs, output)


def _under_conventions(call: Invocation, plain: Equation, inputs: Tensors, output: Any) -> Equation:
    """A framework's listed differences apply to those calls whose results show them."""
    exact_ones, bounds = call.kit.conventions.get(plain.kind, ((), ()))

    def changed(**options: Any) -> Equation:
        return replace(plain, options=plain.options | options)

    def without(name: str) -> Equation:
        return changed(conventions=tuple(x for x in (*exact_ones, *bounds) if x != name))

    def gap(equation: Equation) -> float:
        y = equation.forward(inputs).reshape(output.shape)
        size = np.maximum(np.abs(output), np.abs(np.nan_to_num(y))) + 1e-6
        return float(np.nan_to_num(np.abs(y - output) / size).max())

    plain = changed(conventions=tuple(bounds)) if bounds else plain
    with suppress(ValueError, IndexError), np.errstate(all="ignore"):
        if call.dtype == "float64" and "eps" in plain.options:  # A kernel may keep it in float32.
            plain = min(plain, changed(eps=float(np.float32(plain.options["eps"]))), key=gap)
        listed = changed(conventions=(*exact_ones, *bounds))
        if exact_ones and (error := gap(plain)) > _SHOWS and (left := gap(listed)) < error / 2:
            shown = [x for x in exact_ones if gap(without(x)) > max(2 * left, _SHOWS)]
            return replace(listed, departures=dict.fromkeys(shown, (error, max(left, _SHOWS))))
    return plain


class _Untabled(Exception):
    """The table has no equation for these options."""


def _require(condition: Any) -> None:
    if not condition:
        raise _Untabled


def _pair(x: Any) -> tuple[int, ...]:
    own = tuple(x) * (2 if len(x) == 1 else 1) if isinstance(x, list | tuple) else (x, x)
    _require(len(own) == 2 and all(isinstance(n, int) for n in own))
    return own


def is_channels_last(given: Given) -> bool:
    return given.get("format") in _CHANNELS_LAST


def _in_layout(given: Given, own: Equation) -> Equation:
    if not is_channels_last(given):
        return own
    return replace(
        own,
        into=lambda name, x: np.moveaxis(x, -1, 1) if name in ("x", "y") else x,
        back=lambda y: np.moveaxis(y, 1, -1),
    )


def _softmax(kind: str, given: Given, shapes: Given) -> Equation:
    _require("dtype" not in given and "axis" in given and shapes["x"])
    return Equation(kind, {"axis": given["axis"] % len(shapes["x"])})


def _gelu(kind: str, given: Given, _: Given) -> Equation:
    tanh = given.get("approximate") in (True, "tanh")
    return Equation(kind, {"approximate": "tanh" if tanh else "none"})


def _linear(kind: str, given: Given, shapes: Given) -> Equation:
    _require(len(shapes.get("weight") or shapes.get("transposed") or ()) == 2)
    _require(len(shapes.get("bias", [0])) == 1)
    if "weight" in given:
        return Equation(kind, {}, _LAYER)
    if "bias" not in given:
        return Equation("matmul", {}, ("x", "transposed"))
    return Equation(kind, {}, ("x", "transposed", "bias"), lambda k, x: x.T if k[0] == "t" else x)


def is_swapped(given: Given, key: str, rank: int) -> bool:
    return bool(given.get(f"swap_{key}")) and rank > 1


def _matmul(kind: str, given: Given, shapes: Given) -> Equation:
    _require("other" in shapes and given.get("alpha", 1) == 1)
    swapped = [k for k in ("x", "other") if is_swapped(given, k, len(shapes[k]))]
    _require(len(swapped) < 2)
    return Equation(kind, {"transpose": swapped[0] if swapped else "none"}, ("x", "other"))


def _conv(kind: str, given: Given, shapes: Given) -> Equation:
    _require(len(shapes["x"]) == 4 and "output_size" not in given)
    defaults = {"stride": 1, "dilation": 1} | ({} if kind == "conv" else {"output_padding": 0})
    options: Given = {k: _pair(given.get(k, n)) for k, n in defaults.items()}
    algorithm = given.get("algorithm", "EXPLICIT")
    padding = given.get("padding", 0) if algorithm == "EXPLICIT" else algorithm
    if padding in ("same", "SAME") and options["stride"] == (1, 1) and kind == "conv":
        options["padding"] = "same"
    else:
        options["padding"] = _pair(0 if padding in ("valid", "VALID") else padding)
    return _in_layout(given, Equation(kind, options | {"groups": given.get("groups", 1)}, _LAYER))


def _norm(kind: str, given: Given, shapes: Given) -> Equation:
    options = {"eps": given.get("eps", 1e-5)}
    _require(isinstance(options["eps"], float) and given.get("use_input_stats", True))
    _require(all(len(shapes[k]) == 1 for k in ("weight", "bias") if k in shapes))
    if kind == "layer_norm":
        axes = 1 if isinstance(size := given["normalized_shape"], int) else len(size)
        _require(axes == 1 or not shapes.keys() & {"weight", "bias"})
        return Equation(kind, options | {"axes": axes}, _LAYER)
    if kind != "batch_norm":
        return _in_layout(
            given, Equation(kind, options | {"groups": given.get("groups", 0)}, _LAYER)
        )
    _require(("weight" in given) == ("bias" in given))
    _require((axis := given.get("axis", 1)) in (1, len(shapes["x"]) - 1))
    training = bool(not given["frozen"] if "frozen" in given else given.get("training"))
    arguments = _LAYER + ("running_mean", "running_var") * (not training)
    own = Equation(kind, options | {"training": training}, arguments)
    return _in_layout(given if axis == 1 else {"format": "NHWC"}, own)


def _pool(kind: str, given: Given, shapes: Given) -> Equation:
    _require(len(shapes["x"]) == 4)
    if "kernel" in given:
        defaults = {"kernel": 1, "stride": given["kernel"], "padding": 0, "dilation": 1}
        options: Given = {k: _pair(given.get(k, n)) for k, n in defaults.items()}
        options["ceil_mode"] = bool(given.get("ceil_mode"))
    else:
        options = {"output": shapes["y"][1:3] if is_channels_last(given) else shapes["y"][2:]}
    if kind == "avg_pool":
        counted = not given["exclusive"] if "exclusive" in given else given["count_padding"]
        options |= {"count_padding": counted, "divisor": given.get("divisor", 0)}
    # Any share among equal elements is right, which only finite differences allow for.
    into = (lambda _, x: x) if "max" in kind else None
    return _in_layout(given, Equation(kind, options, into=into))


def _interpolate(kind: str, given: Given, shapes: Given) -> Equation:
    planes = [shapes[k][1:3] if is_channels_last(given) else shapes[k][2:] for k in "xy"]
    whole = all(after % before == 0 for before, after in zip(*planes, strict=True))
    method, corners = given.get("mode", "nearest").lower(), bool(given.get("align_corners"))
    _require(len(shapes["x"]) == 4 and method in ("nearest", "bilinear", "bicubic"))
    _require(not given.get("antialias") and not given.get("align_mode"))
    # Elsewhere, rounding decides which element is the nearest, and a factor is not out / in.
    factors = np.ravel(given.get("factor", 1))
    _require(whole or (method != "nearest" and "factor" not in given))
    _require(not (factors % 1).any())
    options = {"method": method, "align_corners": corners, "size": planes[1]}
    return _in_layout(given, Equation(kind, options))


def _embedding(kind: str, given: Given, shapes: Given) -> Equation:
    _require(not any(given.get(k) for k in ("max_norm", "scale_grad_by_freq")))
    padding = given["padding"] % shapes["weight"][0] if "padding" in given else -1
    return Equation(kind, {"padding_index": padding}, ("x", "weight"))


def _loss(kind: str, given: Given, shapes: Given) -> Equation:
    x, labels, rank = shapes["x"], shapes["labels"], len(shapes["x"])
    _require(rank > 1 and given.get("use_softmax", True))
    axis = given.get("axis", 1) % rank
    soft = labels == x and (given.get("soft", True) or given.get("smoothing")) and x[axis] > 1
    options: Given = {k: given[k] for k in ("reduction", "ignore_index", "smoothing") if k in given}
    own = Equation(kind, options, ("x", "labels", "weight"))
    rows = x[:axis] + x[axis + 1 :]
    _require(soft or np.prod(labels) == np.prod(rows))
    if axis == 1 and (soft or labels == rows) and shapes["y"] in ((), rows):
        return own

    def into(name: str, array: Any) -> Any:
        if name == "x" or (name == "labels" and soft):
            return np.moveaxis(array, axis, 1)
        if name == "y":
            return array.reshape(rows if given.get("reduction") == "none" else ())
        return array.reshape(rows) if name == "labels" else array

    return replace(own, into=into, back=lambda y: np.reshape(y, shapes["y"]))


def _attention(kind: str, given: Given, shapes: Given) -> Equation:
    """Its tensors are [batch, position, head, size]."""
    _require(len(shapes["x"]) == 4 and len(shapes.get("mask", "four")) == 4)
    _require(not given.get("causal") or shapes["x"][1] == shapes["key"][1])
    return Equation(
        kind,
        {"causal": bool(given.get("causal")), "scale": given.get("scale", 0.0)},
        ("x", "key", "value", "mask"),
        lambda name, x: x if name == "mask" else x.swapaxes(1, 2),
        lambda y: y.swapaxes(1, 2),
    )


_READERS: dict[str, Callable[[str, Given, Given], Equation]] = {
    "silu": lambda kind, *_: Equation(kind),
    "gelu": _gelu,
    "linear": _linear,
    "matmul": _matmul,
    "interpolate": _interpolate,
    "embedding": _embedding,
    "attention": _attention,
    **dict.fromkeys(("softmax", "log_softmax"), _softmax),
    **dict.fromkeys(("conv", "conv_transpose2d"), _conv),
    **dict.fromkeys(("layer_norm", "group_norm", "instance_norm", "batch_norm"), _norm),
    **dict.fromkeys(("max_pool", "avg_pool", "adaptive_max_pool", "average_pool"), _pool),
    **dict.fromkeys(("cross_entropy", "nll_loss"), _loss),
}
