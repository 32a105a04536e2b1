"""Known ways to get the windows of a convolution or a pool wrong."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np

from conformance._spec.call import Call
from conformance._spec.causes.fit import Guess, Hypothesis


def window_causes(call: Call, fill: float) -> Iterator[Hypothesis]:
    operator, (name, x) = call.operator, next(iter(call.arguments.items()))
    if call.method != "forward":
        return
    for setting, choices in (("stride", (1, 2, 3)), ("padding", (0, 1, 2, 3))):
        for value in choices:
            text = f"{setting} is {value}; the model says {getattr(operator, setting)}"
            yield Guess(text, call.changed(**{setting: value}))
    if not isinstance(pad := operator.padding, int):
        return

    def padded(before: int, after: int, **how: Any) -> Any:
        wide = np.pad(x, [(0, 0), (0, 0), (before, after), (before, after)], **how)
        return call.changed(padding=0).given({name: wide})()

    for text, mode in (("reflect", "reflect"), ("replicate", "edge"), ("circular", "wrap")):
        yield Guess(f"padding is {text}, not constant", partial(padded, pad, pad, mode=mode))
    for shift in (-1, 1):
        text = f"padding is asymmetric: {pad + shift} before and {pad - shift} after"
        yield Guess(text, partial(padded, pad + shift, pad - shift, constant_values=fill))
    text = "padding is only after the input, as with ceil_mode or SAME"
    yield Guess(text, partial(padded, 0, operator.stride - 1, constant_values=fill))
