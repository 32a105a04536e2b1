"""What is known of a function by its name: its equation, its axes, and how to call it alone."""

import re
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

from conformance._core.audit import Observed, Rerun, Tensors
from conformance._worker.audit.functions.invocation import Invocation, Slot, mapped

DRAWS = re.compile(
    r"\.(\w*(empty|uniform|gaussian|normal)(_like|_inplace|_random)?|rand\w*|bernoulli|multinomial"
    r"|poisson|binomial|exponential|cauchy|geometric|standard_gamma|orthogonal)_?$"
)
"""Their results are no function of their inputs."""
_POINTWISE = re.compile(
    r"__[ri]?(add|sub|mul|truediv|pow|neg)__|(add|subtract|sub|multiply|mul|divide|div|scale|relu6?"
    r"|leaky_relu|gelu|silu|swish|sigmoid|hardswish|hardsigmoid|hardtanh|tanh|exp|log|r?sqrt|square"
    r"|abs|pow|where|cast|astype|clone|detach|contiguous|dropout)_?"
)
_RUNNING_SUMS = re.compile("norm|embedding|cumsum|pool|nll_loss")
_SYNONYMS = {"input": "x", "dim": "axis", "y": "other"}
_LETTERS = "abcdefghijkl"
_Shapes = list[tuple[int, ...]]


def observed(call: Invocation, inputs: list[Any], outputs: Tensors) -> Observed:
    name, given = call.operator.rpartition(".")[2].strip("_"), _bound(call)
    given = given and {**call.kit.defaults.get(name, {}), **given}
    if name == "conv_nd" and inputs[0].ndim == 4:
        name, algorithm = "conv2d", given.get("padding_algorithm", "EXPLICIT")
        given |= {} if algorithm == "EXPLICIT" else {"padding": algorithm}
    shapes = [x.shape for x in inputs]
    names = [f"input {i}" if len(inputs) > 1 else "the input" for i in range(len(inputs))]
    for key, x in (given or call.template[1]).items():
        if isinstance(x, Slot) and key != "x":
            names[x.index] = key.replace("transposed", "weight")
    listed = call.kit.listed_as.get(call.operator)
    whole = call.random or len(outputs) != 1 or outputs[0] is None
    own = Observed(
        operator=f"{call.operator} ({listed})" if listed else call.operator,
        inputs=inputs,
        names=names,
        dtype=call.dtype,
        run=call.exactly,
        device=call.device.replace("gpu", "cuda").partition(":")[0],
        axes=() if whole else _axes(call, name, given, shapes, outputs[0].shape),
        equation=_equation(name, given, shapes) if given else None,
        running_sum=call.device == "cpu" and bool(_RUNNING_SUMS.search(name)),
    )
    own.alone = partial(_reruns, call, inputs)
    return own


def unrepeatable(call: Invocation, inputs: Tensors, outputs: Tensors) -> str:
    """Why copies of its inputs would not do, if so."""
    name, (args, kwargs) = call.operator.rpartition(".")[2], call.template
    if call.stateful:
        return f"takes a {call.stateful}, which a second call might change"
    if any(x is None for x in inputs) or all(y is None for y in outputs):
        return "has a tensor that is not a dense one of real numbers"
    if name == "as_strided" and (call.forms[0][2] or not _stays_inside(inputs[0].size, args, kwargs)):
        return "reads memory outside its input"
    if name.startswith("view") and inputs[0].dtype != outputs[0].dtype:
        return "reads the bits of one dtype as another"
    return ""


def _stays_inside(size: int, args: Any, kwargs: Any) -> bool:
    values = [x for x in (*args, *kwargs.values()) if not isinstance(x, Slot | str | None)]
    lists = [x for x in values if not isinstance(x, int)]
    if len(lists) != 2 or any(x for x in values if isinstance(x, int)):
        return False
    return bool(sum((n - 1) * k for n, k in zip(*lists, strict=True)) < size)


def _bound(call: Invocation) -> dict[str, Any]:
    """Its arguments by name, without those that are None. Empty if any is unknown."""
    names, (args, kwargs) = call.kit.signatures.get(call.operator, ()), call.template
    synonyms = _SYNONYMS | ({"weight": "transposed"} if "transposed" in names else {})
    given = dict(zip(names, args, strict=False)) | {
        synonyms.get(k, k): x for k, x in kwargs.items() if k != "name" and x is not None
    }
    if len(args) > len(names) or given.keys() - set(names):
        return {}
    return {k: x for k, x in given.items() if x is not None and k != "name"}


def _pair(x: Any) -> tuple[int, ...] | None:
    own = tuple(x) if isinstance(x, list | tuple) else (x, x)
    return own if len(own) == 2 and all(isinstance(n, int) for n in own) else None


def _equation(name: str, given: dict[str, Any], shapes: _Shapes) -> Any:
    places = {k: x.index for k, x in given.items() if isinstance(x, Slot)}
    if "x" not in places or places.keys() - {"x", "other", "weight", "transposed", "bias"}:
        return None
    x, layer = places["x"], [places.get(k) for k in ("x", "weight", "bias")]
    if name in ("softmax", "log_softmax") and "dtype" not in given and shapes[x]:
        return (name, {"axis": given["axis"] % len(shapes[x])}, [x]) if "axis" in given else None
    if name.startswith("gelu"):
        tanh = given.get("approximate") in (True, "tanh")
        return "gelu", {"approximate": "tanh" if tanh else "none"}, [x]
    if name == "layer_norm" and all(i is None or len(shapes[i]) == 1 for i in layer[1:]):
        size = given["normalized_shape"]
        axes = 1 if isinstance(size, int) else len(size)
        return name, {"eps": given.get("eps", given.get("epsilon", 1e-5)), "axes": axes}, layer
    if name == "linear" and "weight" in places:
        return name, {}, layer
    if name == "linear" and "bias" not in places:
        return "matmul", {}, [x, places["transposed"]]
    if name == "matmul" and "other" in places and given.get("alpha", 1) == 1:
        swapped = [k for k in ("x", "other") if _is_swapped(given, k, shapes)]
        options = {"transpose": swapped[0] if swapped else "none"}
        return (name, options, [x, places["other"]]) if len(swapped) < 2 else None
    if name == "conv2d" and _is_channels_first(given) and len(shapes[x]) == 4:
        defaults = {"stride": 1, "padding": 0, "dilation": 1}
        pairs = {k: _pair(given.get(k, n)) for k, n in defaults.items()}
        if given.get("padding") in ("same", "SAME") and pairs["stride"] == (1, 1):
            return "conv", pairs | {"padding": "same", "groups": given.get("groups", 1)}, layer
        if all(pairs.values()):
            return "conv", pairs | {"groups": given.get("groups", 1)}, layer
    return None


def _is_swapped(given: dict[str, Any], key: str, shapes: _Shapes) -> bool:
    flags = ("transpose_x", "transpose_a") if key == "x" else ("transpose_y", "transpose_b")
    return any(given.get(flag) for flag in flags) and len(shapes[given[key].index]) > 1


def _is_channels_first(given: dict[str, Any]) -> bool:
    return given.get("data_format", given.get("channel_pos", "NCHW")) in ("NCHW", "channels_first")


def _broadcast(shape: Sequence[int], whole: Sequence[int]) -> str:
    own = zip(reversed(shape), reversed(whole), reversed(_LETTERS[: len(whole)]), strict=False)
    return "".join(letter if n == size else "." for n, size, letter in own)[::-1]


def _axes(
    call: Invocation, name: str, given: dict[str, Any], shapes: _Shapes, output: tuple[int, ...]
) -> list[str]:
    rank, rows = len(output), _LETTERS[: len(output) - 1]
    if _POINTWISE.fullmatch(call.operator.rpartition(".")[2]) and output in shapes:
        return [_broadcast(x, output) for x in (*shapes, output)]
    letters: dict[str, str] = {}
    if name == "linear":
        letters = {"x": rows + "z", "weight": "yz", "transposed": "zy", "bias": "y", "": rows + "y"}
    elif name == "conv2d" and _is_channels_first(given):
        i, o = "io" if given.get("groups", 1) == 1 else ".."
        letters = {"x": f"n{i}..", "weight": f"{o}{i}..", "bias": o, "": f"n{o}.."}
    elif name in ("softmax", "log_softmax") and rank and isinstance(given.get("axis"), int):
        own = _LETTERS[:rank].replace(_LETTERS[given["axis"] % rank], ".")
        letters = {"x": own, "": own}
    elif name == "matmul" and given and all(len(x) > 1 for x in shapes):
        letters = {"": rows[:-1] + "xy"}
        for key, own in (("x", "xz"), ("other", "zy")):
            batch = _broadcast(shapes[given[key].index][:-2], output[:-2])
            letters[key] = batch + own[:: -1 if _is_swapped(given, key, shapes) else 1]
    found = {x.index: letters.get(k, "") for k, x in given.items() if isinstance(x, Slot)}
    axes = [*(found.get(i, "") for i in range(len(shapes))), letters.get("", "")]
    return axes if letters and [*map(len, axes)] == [*map(len, shapes), rank] else []


def _reruns(
    call: Invocation, inputs: Tensors, given: Tensors | None, wanted: Sequence[int]
) -> Iterator[Rerun]:
    for plain in (True, False) if any(x[2] for x in call.forms) else (True,):
        own = partial(_reproducer, call, inputs, given, wanted, plain)
        yield Rerun(
            "" if plain else "it is right on contiguous tensors, and wrong at the script's strides",
            partial(call.again, inputs, given, wanted, plain),
            own if _can_be_written(call) else None,
        )


def _can_be_written(call: Invocation) -> bool:
    texts: list[str] = []
    mapped(call.template, lambda x: texts.append(repr(x)))
    literal = rf"x\d+|None|True|False|Ellipsis|-?(\d[\d.e+-]*|inf)|'\w*'|{call.kit.package}\.\w+"
    return not (call.random or call.autocast) and all(re.fullmatch(literal, x) for x in texts)


def _reproducer(
    call: Invocation, inputs: Tensors, given: Tensors | None, wanted: Sequence[int], plain: bool
) -> dict[str, Any]:
    args, kwargs = call.template
    text = ", ".join([*map(repr, args), *(f"{k}={x!r}" for k, x in kwargs.items())])
    slots = [repr(Slot(i)) for i in range(len(inputs))]
    lines = [
        f"def script_call({', '.join(slots)}):",
        *['    inf = float("inf")'] * bool(re.search(r"\binf\b", text)),
        *(f"    x{i} = x{i}.clone()" for i in call.written),
        f"    return [{', '.join([f'{call.operator}({text})', *(slots[i] for i in call.unreturned)])}]",
        '\n\nOPERATORS["call"] = script_call',
    ]
    forms = [(x[0], x[1], None if plain else x[2], x[3] and bool(given)) for x in call.forms]
    arrays = dict(zip(slots, inputs, strict=True))
    return {
        "module": call.kit.reproducer,
        "call": {"operator": "call", "options": {"forms": forms, "wanted": list(wanted)}},
        "inputs": arrays | {f"dy{i}": x for i, x in enumerate(given or ()) if x is not None},
        "code": "\n".join(lines),
    }
