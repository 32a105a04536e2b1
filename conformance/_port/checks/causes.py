"""Why a layer differs from its pair: by the two modules' attributes, and by what they compute."""

import math
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace

import numpy as np

from conformance._core.contract import Array
from conformance._port.checks.pairing import CallPair, Pairing
from conformance._port.files.survey import ModuleInfo
from conformance._spec.call import Call, TensorCheck
from conformance._spec.causes.explain import find_cause
from conformance._spec.causes.fit import Kind, number
from conformance._spec.operator import Operator
from conformance._spec.operators.gelu import GELU
from conformance._spec.operators.norms import GroupNorm, LayerNorm, RMSNorm
from conformance._spec.operators.relu import ReLU
from conformance._spec.operators.silu import SiLU
from conformance._spec.operators.softmax import LogSoftmax, Softmax

PAIRS = "its pair's is"
"""In a cause that names a setting."""
_IDLE = {
    *("training", "inplace", "name", "full_name", "dtype", "built", "op_type", "use_cudnn"),
    *("data_format", "data_layout", "channels_last", "channel_dim", "l_type"),
}
"""Attributes in which two layers that compute the same may differ."""
_MOST_NAMED = 4
_USUAL_EPS = (1e-5, 1e-6, 1e-12)


def setting_difference(mine: ModuleInfo, theirs: ModuleInfo, name: str, whose: str = "its") -> str:
    a, b = mine.settings.get(name), theirs.settings.get(name)
    if a is None or b is None or a == b:
        return ""
    if isinstance(a, float) and isinstance(b, float) and math.isclose(a, b, rel_tol=1e-4):
        return ""
    words = (number(x) if isinstance(x, float) else x for x in (a, b))
    return f"{whose} {name} is {next(words)}; {PAIRS} {next(words)}"


def unlike_settings(pairing: Pairing, pair: CallPair, around: bool = False) -> str:
    """Of the two layers; or `around` them, of the nearest enclosing modules that have any."""
    parts = pair.mine.layer.split("."), pair.theirs.layer.split(".")
    for up in range(1, min(map(len, parts)) + 1) if around else (0,):
        own, other = (".".join(x[: len(x) - up]) for x in parts)
        mine, theirs = pairing.mine.modules[own], pairing.theirs.modules[other]
        whose = f"{own or 'the model'}'s" if around else "its"
        names = (x for x in mine.settings if x not in _IDLE)
        if found := list(filter(None, (setting_difference(mine, theirs, x, whose) for x in names))):
            return "; ".join(found[:_MOST_NAMED])
    return ""


def operator_cause(check: TensorCheck, tensors: Sequence[Array], theirs: ModuleInfo) -> str:
    """For a wrong output of a layer with this input and these weights, if the table has the layer.

    A layer is recognised by its result, so a user's own norm is too.
    """
    calls = list(_calls(tensors, theirs))
    trusted = _recognised(replace(check, found=check.expected), calls)
    own = _recognised(check, calls)
    if trusted:
        cause = find_cause([replace(check, call=trusted[1])])[1]
        if cause.kind is not Kind.UNKNOWN:
            return cause.text.replace("the recipe says", PAIRS)
    if own and trusted:
        return f"it computes {own[0]}; its pair computes {trusted[0]}"
    if own:
        return f"it computes {own[0]}, and its pair does not"
    return f"its pair computes {trusted[0]}, and it does not" if trusted else ""


def lookup_cause(check: TensorCheck, table: Array) -> str:
    """For a wrong output of an embedding. A row is known by its first element."""
    if check.found.shape != check.expected.shape or check.found.shape[-1:] != table.shape[1:]:
        return ""
    rows = {x: index for index, x in enumerate(table[:, 0].tolist())}
    firsts = (x[..., 0].astype(np.float32).ravel().tolist() for x in (check.found, check.expected))
    wrong = {(rows.get(a), rows.get(b)) for a, b in zip(*firsts, strict=True) if a != b}
    shifts = {None if a is None or b is None else a - b for a, b in wrong}
    if len(wrong) == 1 and not check.found[check.found != check.expected].any():
        return f"it gives zeros for the index {wrong.pop()[1]}, as if that were padding"
    if not shifts or None in shifts:
        return ""
    return (
        f"its indices are off by {shifts.pop()}" if len(shifts) == 1 else "it takes other indices"
    )


def _recognised(check: TensorCheck, calls: list[tuple[str, Call]]) -> tuple[str, Call] | None:
    for name, call in calls:
        with suppress(ValueError, IndexError), np.errstate(all="ignore"):
            if check.excess(call()) <= 1:
                return name, call
    return None


def _calls(tensors: Sequence[Array], module: ModuleInfo) -> Iterator[tuple[str, Call]]:
    for name, operator in _operators(module):
        # Behind a ReLU, any idle layer would pass for another.
        idle = isinstance(operator, ReLU) and tensors[0].min(initial=0) >= 0
        if len(tensors) <= len(operator.arguments) and not idle:
            arrays = (np.asarray(x, np.float64) for x in tensors)
            yield (
                name,
                Call(operator, "forward", dict(zip(operator.arguments, arrays, strict=False))),
            )


def _operators(module: ModuleInfo) -> Iterator[tuple[str, Operator]]:
    yield from {"ReLU": ReLU(), "SiLU": SiLU(), "exact GELU": GELU()}.items()
    yield "GELU with tanh", GELU("tanh")
    for axis in (-1, 1):
        yield f"softmax over axis {axis}", Softmax(axis)
        yield f"log-softmax over axis {axis}", LogSoftmax(axis)
    own = [x for name, x in module.settings.items() if "eps" in name and isinstance(x, float)]
    for eps in own or _USUAL_EPS:
        yield from {"LayerNorm": LayerNorm(eps), "RMSNorm": RMSNorm(eps)}.items()
        if isinstance(groups := module.settings.get("num_groups"), float):
            yield "GroupNorm", GroupNorm(eps, groups=int(groups))
