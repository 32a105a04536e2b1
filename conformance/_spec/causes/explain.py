"""Tries hypotheses on a wrong tensor until one explains it."""

import contextlib
from itertools import chain

import numpy as np

from conformance._spec.call import TensorCheck
from conformance._spec.causes.general import general_hypotheses

NO_CAUSE = "no known cause fits"


def explain(rivals: list[TensorCheck]) -> tuple[TensorCheck, str]:
    """Of the checks that may be at fault, return the one that is, and the cause."""
    first = rivals[0]
    if not np.isfinite(first.found).all():
        return first, _not_finite(first)
    for check in rivals:
        own = check.call.operator.causes(check, check.call) if check.call else ()
        for hypothesis in chain(own, () if check.phase == "update" else general_hypotheses(check)):
            # A hypothesis whose shapes do not work out is a wrong one.
            with contextlib.suppress(ValueError), np.errstate(all="ignore"):
                if cause := hypothesis.confirm(check):
                    return check, cause
    places = (check.where for check in rivals[1:] if check.phase != "update")
    others = "".join(f"; {place} adds to the same gradient" for place in places)
    return first, f"{NO_CAUSE}: {_extent(first)}{others}"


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
    wrong = np.abs(check.found - check.expected) > check.allowed
    text = f"{wrong.sum()} of {wrong.size} elements are wrong"
    if check.phase == "update" or wrong.ndim == 0:
        return text
    spans = []
    for indices, size in zip(np.nonzero(wrong), wrong.shape, strict=True):
        low, high = indices.min(), indices.max() + 1
        spans.append(
            ":" if high - low == size else str(low) if high - low == 1 else f"{low}:{high}"
        )
    return text + (f", all in [{', '.join(spans)}]" if set(spans) != {":"} else "")
