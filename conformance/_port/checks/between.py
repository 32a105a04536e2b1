"""Why the code between two layers differs: the usual slips in attention, gates and shortcuts."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import product
from typing import Any

import numpy as np

from conformance._core.contract import Array, Arrays
from conformance._port.checks.causes import PAIRS, operator_cause
from conformance._port.files.survey import ModuleInfo
from conformance._spec.call import Call, TensorCheck
from conformance._spec.causes.fit import Fit, Guess, Hypothesis
from conformance._spec.operators.attention import Attention
from conformance._spec.operators.rotary import Rotary
from conformance._spec.operators.silu import SwiGLU

_JITTERED = 0.01
"""How closely an equation must give the trusted result. The tables that it used were perturbed."""
_OF_THE_ERROR = 0.02
_MOST_SCORES = 2**20
_HEAD_SIZES = range(4, 257, 2)


def cause_between(
    check: TensorCheck, sources: Sequence[Array], terms: Arrays, batch: Arrays, bases: set[float]
) -> str:
    """`sources` are what the last layers with weights gave; `terms` all that a sum may hold."""
    if check.found.shape != check.expected.shape or not np.isfinite(check.found).all():
        return ""
    alike = [x for x in sources if x.shape == check.expected.shape]
    with suppress(ValueError, IndexError), np.errstate(all="ignore"):
        cause = (
            _first(check, _about_terms(check, terms))
            or _of_attention(check, sources, batch, bases)
            or _of_gate(check, sources)
            or (alike and operator_cause(check, alike[-1:], ModuleInfo("", {})))
            or _of_padding(check, batch)
        )
        return (cause or "").replace("the recipe says", PAIRS).replace("the model says", PAIRS)
    return ""


def _first(check: TensorCheck, hypotheses: Iterator[Hypothesis]) -> str:
    return next(filter(None, (x.confirm(check) for x in hypotheses)), "")


def _about_terms(check: TensorCheck, terms: Arrays) -> Iterator[Hypothesis]:
    for name, x in terms.items():
        if (
            x.shape == check.expected.shape
            and check.excess(x) > 1 < replace(check, found=x).excess()
        ):
            yield Guess(f"the sum lacks {name}", partial(np.subtract, check.expected, x))
            yield Guess(f"the sum has {name} once more", partial(np.add, check.expected, x))
            text = f"the sum is off by {{}} times {name}"
            yield Fit(text, partial(lambda x, a: check.expected + a * x, x), 0.0)
        elif x.shape == check.expected.shape and check.excess(x) <= 1:
            yield Guess(f"the sum lacks its shortcut: it is just {name}", partial(np.asarray, x))


def _of_gate(check: TensorCheck, sources: Sequence[Array]) -> str:
    halves = np.split(sources[-1], 2, -1) if sources and not sources[-1].shape[-1] % 2 else []
    for pair in (sources[-2:], halves):
        for gate, up in (pair, pair[::-1]) if len(pair) == 2 else ():
            call = Call(SwiGLU(), "forward", {"x": gate, "other": up})
            if gate.shape == up.shape and replace(check, found=check.expected).excess(call()) <= 1:
                return _first(check, call.operator.causes(check, call))
    return ""


def _of_padding(check: TensorCheck, batch: Arrays) -> str:
    wrong = np.abs(check.found - check.expected) > check.allowed
    for name, mask in _masks(batch, wrong.shape[:2]).items():
        if not wrong[mask != 0].any():
            return f"it differs only at the tokens where {name} is 0"
    return ""


def _masks(batch: Arrays, shape: tuple[int, ...]) -> Arrays:
    own = ((name, x) for name, x in batch.items() if x.shape == shape and x.ndim == 2)
    return {k: x.astype(np.int64) for k, x in own if np.isin(x, (0, 1)).all() and x.any()}


def _of_attention(
    check: TensorCheck, sources: Sequence[Array], batch: Arrays, bases: set[float]
) -> str:
    """Of the attentions that could give the trusted result, the closest one is varied."""
    shape = check.expected.shape
    if len(shape) != 3 or not sources or shape[0] * shape[1] ** 2 > _MOST_SCORES:
        return ""
    fused = sources[-1].shape == (*shape[:2], 3 * shape[2])
    parts = np.split(sources[-1], 3, -1) if fused else sources[-3:]
    if len(parts) < 3 or parts[0].shape != shape or parts[1].shape != parts[2].shape:
        return ""

    def heads(x: Array, size: int) -> Array:
        return x.reshape(*x.shape[:2], -1, size).swapaxes(1, 2)

    def attention(size: int, causal: bool, mask: Array | None, rotary: Rotary | None) -> Call:
        x, key, value = (heads(x, size) for x in parts)
        x, key = (rotary.forward(own) if rotary else own for own in (x, key))
        arguments = {"x": x, "key": key, "value": value, "mask": mask}
        return Call(Attention(causal), "forward", arguments)

    def gap(*options: Any) -> float:
        return float(np.abs(attention(*options)() - heads(check.expected, options[0])).max())

    sizes = [n for n in _HEAD_SIZES if not shape[2] % n and not parts[1].shape[2] % n]
    masks = [x for own in _masks(batch, parts[1].shape[:2]).values() for x in (own, 1 - own)]
    turns = [None, *(Rotary(base, x) for base in {1e4, *bases} for x in (False, True))]
    # Masks decide most of the result, however the heads are rotated.
    ways = product(sizes, (False, True), (None, *masks))
    _, causal, mask = min(ways, key=lambda x: gap(*x, None))
    size, rotary = min(product(sizes, turns), key=lambda x: gap(x[0], causal, mask, x[1]))
    if gap(size, causal, mask, rotary) > _JITTERED * np.abs(check.expected).max():
        return ""
    call, error = attention(size, causal, mask, rotary), heads(check.found - check.expected, size)
    allowed = max(float(np.max(check.allowed)), _OF_THE_ERROR * np.abs(error).max())
    own = replace(check, found=call() + error, expected=call(), allowed=allowed)

    def turned(rotary: Rotary | None) -> Any:
        return attention(size, causal, mask, rotary)()

    def about_rotary(rotary: Rotary) -> Iterator[Hypothesis]:
        yield Guess("queries and keys are not rotated", partial(turned, None))
        text = "the rotary pairs are {}, not {}"
        other = replace(rotary, interleaved=not rotary.interleaved)
        words = ("halves", "interleaved")[:: 1 if rotary.interleaved else -1]
        yield Guess(text.format(*words), partial(turned, other))
        for base in (1e3, 1e4, 1e5, 5e5, 1e6):
            text = f"the rotary base is {base:g}; {PAIRS} {rotary.base:g}"
            yield Guess(text, partial(turned, replace(rotary, base=base)))

    def about_heads() -> Iterator[Hypothesis]:
        for other in (n for n in sizes if n != size):
            text = f"it has {shape[2] // other} heads; its pair has {shape[2] // size}"
            merged = attention(other, causal, mask, rotary)().swapaxes(1, 2).reshape(shape)
            yield Guess(text, partial(heads, merged, size))

    cause = _first(own, call.operator.causes(own, call)) or _first(own, about_heads())
    return cause or (_first(own, about_rotary(rotary)) if rotary else "")
