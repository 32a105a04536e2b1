"""A function call as the audit's record: its equation, its axes, and how to call it alone."""

import weakref
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from conformance._audit.worker.functions.equations import (
    Equation,
    equation_of,
    is_channels_last,
    is_swapped,
    named_arguments,
)
from conformance._audit.worker.functions.invocation import (
    Invocation,
    Slot,
    same,
    tensors_in,
)
from conformance._audit.worker.functions.reproducers import can_be_written, code_of_call, reproducer
from conformance._core.audit import Observed, Rerun, Tensors

DRAWN_ONCE = "takes random numbers that cannot be drawn again"
_LETTERS = "abcdefghijkl"
_Shapes = list[tuple[int, ...]]


def observed(call: Invocation, inputs: list[Any], outputs: Tensors, tensors: list[Any]) -> Observed:
    kind, given = ("", {}) if call.is_complex else named_arguments(call)
    shapes = [x.shape for x in inputs]
    names = [f"input {i}" if len(inputs) > 1 else "the input" for i in range(len(inputs))]
    for key, x in (given or call.template[1]).items():
        if isinstance(x, Slot) and key != "x":
            names[x.index] = key.replace("transposed", "weight")
    listed = call.kit.listed_as.get(call.operator)
    whole = call.random or call.is_complex or len(outputs) != 1 or outputs[0] is None
    own = Observed(
        operator=f"{call.operator} ({listed})" if listed else call.operator,
        inputs=inputs,
        names=names,
        dtype=call.dtype,
        run=call.exactly,
        device=call.device.replace("gpu", "cuda").partition(":")[0],
        axes=() if whole else _axes(call, kind, given, shapes, outputs[0].shape),
        variant=repr((call.template, call.forms)),
        running_sum=call.device == "cpu" and call.traits.running_sum,
        saturates=call.traits.saturates,
        coordinates=max(shapes[0][1:], default=0) if call.traits.resizes else 0,
    )
    own.alone = partial(_reruns, call, weakref.proxy(own), tensors)
    equation = None if outputs[0] is None else equation_of(call, kind, given, inputs, outputs[0])
    if call.traits.symmetric and not call.is_complex and _is_symmetric(inputs[0]):
        own.run = partial(_on_symmetric, call)
    own.departures = equation.departures if equation else {}
    if equation and equation.into:
        own.run = partial(_by_equation, call, equation, len(outputs))
        own.bound = partial(equation.tolerance, replace(own))
    elif equation:
        own.equation = equation.kind, equation.options, equation.positions
    return own


def masked(call: Invocation, inputs: list[Any], outputs: Tensors, tensors: list[Any]) -> Observed:
    """Dropout with the mask that its output shows. At an input of zero it shows none."""
    kit, (args, kwargs) = call.kit, call.template
    rate = args[1] if len(args) > 1 else kwargs.get("p", 0.5)
    factor = np.asarray((outputs[0] != 0) / (1 - rate or 1))

    def dropout(*args: Any, **kwargs: Any) -> Any:
        (x,) = tensors_in(kit, (args, kwargs))
        return x * kit.make(factor, *kit.form(x)[:2], None, False)

    call.function, call.random = dropout, (kit.random_state(), kit.random_state())
    own = observed(call, inputs, outputs, tensors)
    own.unknown_slopes = lambda inputs: inputs[0] == 0
    return own


def _is_symmetric(x: Any) -> bool:
    return bool(np.linalg.norm(x - x.swapaxes(-1, -2)) <= 1e-3 * np.linalg.norm(x))


def _on_symmetric(call: Invocation, inputs: Tensors, *rest: Any, **noise: Any) -> Tensors:
    """The gradient is that of a symmetric matrix, though the kernel reads one triangle."""
    x, *others = inputs
    return call.exactly([(x + x.swapaxes(-1, -2)) / 2, *others], *rest, **noise)


def _by_equation(
    call: Invocation, equation: Equation, count: int, inputs: Tensors, *rest: Any, **noise: Any
) -> Tensors:
    """The gradients are the framework's, which finite differences then hold to this forward."""
    if rest and rest[0] is not None:
        return call.exactly(inputs, *rest, **noise)
    return [equation.forward(inputs), *(call.exactly(inputs)[1:] if count > 1 else ())]


def unrepeatable(call: Invocation, inputs: Tensors, outputs: Tensors, drew: bool) -> str:
    """Why copies of its inputs would not do, if so."""
    name, (args, kwargs) = call.operator.rpartition(".")[2], call.template
    if drew and not (call.traits.drops and len(inputs) == 1):
        return DRAWN_ONCE
    if call.stateful:
        return f"takes a {call.stateful}, which a second call might change"
    if any(x is None for x in inputs) or all(y is None for y in outputs):
        return "has a tensor that is not a dense one of real numbers"
    if name == "as_strided" and (
        call.forms[0][2] or not _stays_inside(inputs[0].size, args, kwargs)
    ):
        return "reads memory outside its input"
    if call.traits.unrepeatable:
        return call.traits.unrepeatable
    if name.startswith("view") and inputs[0].dtype != outputs[0].dtype:
        return "reads the bits of one dtype as another"
    return ""


def _stays_inside(size: int, args: Any, kwargs: Any) -> bool:
    values = [x for x in (*args, *kwargs.values()) if not isinstance(x, Slot | str | None)]
    lists = [x for x in values if not isinstance(x, int)]
    if len(lists) != 2 or any(x for x in values if isinstance(x, int)):
        return False
    return bool(sum((n - 1) * k for n, k in zip(*lists, strict=True)) < size)


def _broadcast(shape: Sequence[int], whole: Sequence[int]) -> str:
    own = zip(reversed(shape), reversed(whole), reversed(_LETTERS[: len(whole)]), strict=False)
    return "".join(letter if n == size else "." for n, size, letter in own)[::-1]


def _axes(
    call: Invocation, name: str, given: dict[str, Any], shapes: _Shapes, output: tuple[int, ...]
) -> list[str]:
    rank, rows = len(output), _LETTERS[: len(output) - 1]
    if call.traits.pointwise and output in shapes:
        return [_broadcast(x, output) for x in (*shapes, output)]
    letters: dict[str, str] = {}
    if name == "linear":
        letters = {"x": rows + "z", "weight": "yz", "transposed": "zy", "bias": "y", "": rows + "y"}
    elif name == "conv" and not is_channels_last(given):
        i, o = "io" if given.get("groups", 1) == 1 else ".."
        letters = {"x": f"n{i}..", "weight": f"{o}{i}..", "bias": o, "": f"n{o}.."}
    elif name in ("softmax", "log_softmax") and rank and isinstance(given.get("axis"), int):
        own = _LETTERS[:rank].replace(_LETTERS[given["axis"] % rank], ".")
        letters = {"x": own, "": own}
    elif name == "matmul" and given and all(len(x) > 1 for x in shapes):
        letters = {"": rows[:-1] + "xy"}
        for key, own in (("x", "xz"), ("other", "zy")):
            batch = _broadcast(shapes[given[key].index][:-2], output[:-2])
            letters[key] = batch + own[:: -1 if is_swapped(given, key, 2) else 1]
    found = {x.index: letters.get(k, "") for k, x in given.items() if isinstance(x, Slot)}
    axes = [*(found.get(i, "") for i in range(len(shapes))), letters.get("", "")]
    return axes if letters and [*map(len, axes)] == [*map(len, shapes), rank] else []


def _reruns(
    call: Invocation,
    seen: Observed,
    tensors: list[Any],
    given: Tensors | None,
    wanted: Sequence[int],
) -> Iterator[Rerun]:
    inputs, code = seen.inputs, can_be_written(call) and code_of_call(call)
    for i, x in enumerate(tensors if wanted else ()):
        if i not in call.written and not same(call.kit.read(x), inputs[i]):
            name = seen.names[i].removeprefix("the ")
            seen.circumstance = f"its saved {name} was overwritten between forward and backward"
    for plain in (True, False) if any(x[2] for x in call.forms) else (True,):
        forms = [(x[0], x[1], None if plain else x[2], x[3]) for x in call.forms]
        own = (inputs, forms, given, wanted)
        yield Rerun(
            "" if plain else "it is right on contiguous tensors, and wrong at the script's strides",
            partial(call.again, inputs, given, wanted, plain),
            partial(reproducer, call.kit, code, *own) if code else None,
            is_about_strides=not plain,
        )
