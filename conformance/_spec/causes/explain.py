"""Tries hypotheses on a wrong tensor: its operator's own, then those that fit any operator."""

import contextlib
from collections.abc import Callable, Iterator
from functools import partial
from itertools import chain
from typing import Any

import numpy as np

from conformance._core.contract import Array
from conformance._spec.call import Call, TensorCheck
from conformance._spec.causes.fit import Cause, Fit, Guess, Hypothesis, Kind, number
from conformance._spec.precision import shorten

NO_CAUSE = "no known cause fits"
SHARE_OF = "the share of "
"""Names a neighbour: what one of its users adds to a tied weight's gradient."""


def find_cause(rivals: list[TensorCheck]) -> tuple[TensorCheck, Cause]:
    """Of the checks that may be at fault, return the one that is, and the cause."""
    first = rivals[0]
    if not np.isfinite(first.found).all():
        return first, Cause(Kind.NOT_FINITE, _not_finite(first))
    for check in rivals:
        own = check.call.operator.causes(check, check.call) if check.call else ()
        for hypothesis in chain(own, () if check.phase == "update" else general_hypotheses(check)):
            # A hypothesis whose shapes do not work out is a wrong one.
            with contextlib.suppress(ValueError), np.errstate(all="ignore"):
                if cause := hypothesis.confirm(check):
                    return check, Cause(hypothesis.kind, cause)
    places = (check.where for check in rivals[1:] if check.phase != "update")
    others = "".join(f"; {place} adds to the same gradient" for place in places)
    return first, Cause(Kind.UNKNOWN, f"{NO_CAUSE}: {_extent(first)}{others}")


def _not_finite(check: TensorCheck) -> str:
    kind = "NaN" if np.isnan(check.found).any() else "infinity"
    arguments = check.call.arguments if check.call else {}
    if spoilt := [
        name for name, x in arguments.items() if x is not None and not np.isfinite(x).all()
    ]:
        return f"it holds {kind}, and {spoilt[0]} was already not finite"
    overflows = np.abs(check.expected).max() > np.finfo(check.found.dtype).max
    reason = (
        f"the exact result overflows {check.found.dtype}" if overflows else "from finite inputs"
    )
    return f"the first to produce {kind}: {reason}"


def _extent(check: TensorCheck) -> str:
    if check.found.shape != check.expected.shape:
        return f"its shape is {check.found.shape}, but should be {check.expected.shape}"
    wrong = ~(np.abs(check.found - check.expected) <= check.allowed)
    text = f"{wrong.sum()} of {wrong.size} elements are wrong"
    if check.phase == "update" or wrong.ndim == 0 or not wrong.any():
        return text
    spans, origin = [], check.origin or (None,) * wrong.ndim
    for indices, size, start in zip(np.nonzero(wrong), wrong.shape, origin, strict=True):
        low, high = indices.min() + (start or 0), indices.max() + (start or 0) + 1
        if high - low == size and start is None:
            spans.append(":")
        else:
            spans.append(str(low) if high - low == 1 else f"{low}:{high}")
    if any(x is not None for x in origin):
        text = f"in the first piece with a fault, {text}"
    return text + (f", all in [{', '.join(spans)}]" if set(spans) != {":"} else "")


def _ties_away(x: Array) -> Any:
    return shorten((np.array(x, np.float32).view(np.uint32) + 2**12).view(np.float32), 13, False)


ROUNDINGS: tuple[tuple[str, Callable[[Any], Any]], ...] = (
    ("rounded to float32", lambda x: np.asarray(x, np.float32).astype(np.float64)),
    ("rounded to TF32", partial(shorten, dropped=13, nearest=True)),
    ("rounded to TF32", _ties_away),
    ("truncated to TF32", partial(shorten, dropped=13, nearest=False)),
    ("rounded to float16", lambda x: np.asarray(x, np.float16).astype(np.float64)),
    ("rounded to bfloat16", partial(shorten, dropped=16, nearest=True)),
)


def general_hypotheses(check: TensorCheck) -> Iterator[Hypothesis]:

    expected, what = check.expected, check.what
    yield Guess(f"{what} is zero", lambda: 0 * expected)
    if (previous := check.neighbours.get("previous")) is not None:
        yield Guess(
            "gradient not cleared: the previous step's is added", lambda: expected + previous
        )
        yield Guess("gradient is stale: it is the previous step's", lambda: previous)
    for name, share in ((k, x) for k, x in check.neighbours.items() if k.startswith(SHARE_OF)):
        yield Guess(
            f"the weights are not tied: it lacks {name}", partial(np.subtract, expected, share)
        )
        yield Fit(f"{name} is scaled by {{}}", partial(_with_share, expected, share), 1.0)
    if expected.size > 1:
        yield Fit(f"{what} scaled by {{}}", lambda a: a * expected, 1.0)
        yield Fit(f"{what} offset by {{}}", lambda a: expected + a, 0.0)
        limit = float(np.abs(check.found).max())
        yield Guess(f"{what} clipped at {number(limit)}", lambda: np.clip(expected, -limit, limit))
    if (weight := check.neighbours.get("parameter")) is not None:
        yield Fit(
            "gradient holds a decay term, {} times the weight", lambda a: expected + a * weight, 0
        )
    if expected.ndim == 4:
        yield Guess(f"{what} is flipped in height and width", lambda: expected[..., ::-1, ::-1])
        yield Guess(f"{what} has height and width swapped", lambda: expected.swapaxes(2, 3))
    # Float32's own rounding explains nothing in float32, or in a tensor that holds more digits.
    narrowed = check.found.dtype == np.float64 and (check.found == np.float32(check.found)).all()
    # The guesses below may move a value by its bound, so they would fit any error near that.
    for name, rounding in ROUNDINGS[0 if narrowed else 1 :] if check.excess() > 3 else ():
        # A value near a tie may go either way, so the target's own is taken if it is a neighbour.
        yield Guess(f"{what} {name}", partial(_rounded_result, check, rounding))
    if check.call:
        yield from _about_arguments(check, check.call)


def _with_share(total: Array, share: Array, factor: float) -> Any:
    return total + (factor - 1) * share


def _rounded_result(check: TensorCheck, rounding: Callable[[Any], Any]) -> Any:
    low, high = (rounding(check.expected + sign * check.allowed) for sign in (-1, 1))
    return rounding(np.clip(check.found, low, high))


def _about_arguments(check: TensorCheck, call: Call) -> Iterator[Hypothesis]:
    tensors = {k: x for k, x in call.arguments.items() if np.ndim(x) and x.dtype.kind == "f"}
    groups = {"inputs": list(tensors), **{f"input {name}": [name] for name in tensors}}
    for text, rounding in ROUNDINGS:
        for label, names in groups.items():
            rounded = {name: rounding(tensors[name]) for name in names}
            yield Guess(f"{label} {text}", call.given(rounded))
    if check.expected.size == 1:
        return
    for name, x in tensors.items():
        yield Guess(f"input {name} is left out", call.given({name: 0 * x}))
        yield Fit(f"input {name} scaled by {{}}", partial(_scaled, call, name), 1.0)
        for other, y in check.neighbours.items():
            if y.shape == x.shape and other != name:
                text = f"wiring: it is fed {other} instead of {name}"
                yield Guess(text, call.given({name: y.astype(np.float64)}))
        if x.ndim == 4 and x.shape[1] == 3:
            text = f"the channels of {name} are reversed (BGR for RGB)"
            yield Guess(text, call.given({name: x[:, ::-1]}))


def _scaled(call: Call, name: str, factor: float) -> Any:
    return call.given({name: factor * call.arguments[name]})()
