"""Comparing the tensors that a model computes for itself: position tables, masks, anchors, means.

No checkpoint carries them, so the real port keeps its own, whatever it is given here.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from conformance._core.contract import Array, Arrays
from conformance._core.verdict import Finding
from conformance._judge.ruling import rule_within
from conformance._port.checks.pairing import Pairing
from conformance._port.checks.tensors import FLOAT32
from conformance._spec.call import TensorCheck
from conformance._spec.causes.explain import find_cause
from conformance._spec.causes.fit import Fit, Guess, Hypothesis, number

_MASKS_FROM = -1e4
"""Any such number hides a score, so all count as one."""


@dataclass(frozen=True)
class Table:
    mine: str
    theirs: str
    own: Array
    trusted: Array

    @property
    def check(self) -> TensorCheck:
        floor = _MASKS_FROM if self.trusted.max() >= 0 else -np.inf
        found, expected = (
            np.maximum(np.squeeze(x).astype(np.float64), floor) for x in (self.own, self.trusted)
        )
        sizes = np.where(np.isfinite(expected) & (expected > floor), np.abs(expected), 0)
        # The sine of a position is only as exact as that position's angle.
        length = max(expected.shape) if expected.ndim > 1 and sizes.max() <= 1 else 1
        allowed = FLOAT32.unit * (64 * sizes + 8 * length * sizes.max()) + FLOAT32.tiny
        if self.trusted.dtype.kind != "f":
            allowed = np.full(expected.shape, 0.5)
        return TensorCheck("forward", self.mine, "it is", found, expected, allowed, finite=False)

    @property
    def differs(self) -> bool:
        return rule_within(self.check, "float32", "a few roundings").outcome.fails

    def finding(self) -> Finding:
        check = self.check
        with np.errstate(all="ignore"):
            causes = (hypothesis.confirm(check) for hypothesis in _hypotheses(check))
            cause = next(filter(None, causes), None) or find_cause([check])[1].text
            error, allowed = check.worst_element()
        other = f"; paired with {self.theirs}" * (self.theirs != self.mine)
        return Finding(
            step=0,
            phase="forward",
            where=self.mine,
            error=error,
            allowed=allowed,
            cause=cause,
            context=f"as the model builds it, since no checkpoint carries it{other}",
        )


def facing_tables(pairing: Pairing, mine: Arrays, theirs: Arrays) -> Iterator[Table]:
    """Those of one shape that are paired, or have one name in paired layers."""
    layers = {x.mine.layer: x.theirs.layer for x in pairing.calls}
    for name, own in mine.items():
        layer, _, short = name.rpartition(".")
        other = pairing.tensors.get(name, f"{layers[layer]}.{short}" if layer in layers else name)
        if other in theirs and own.size and own.squeeze().shape == theirs[other].squeeze().shape:
            yield Table(name, other, own, theirs[other])


def _hypotheses(check: TensorCheck) -> Iterator[Hypothesis]:
    expected = check.expected
    if expected.ndim == 1 and expected.size > 2:
        yield Guess("it is in reverse order", lambda: expected[::-1])
        powers, base = -np.arange(expected.size) / expected.size, expected[1] ** -expected.size
        if np.allclose(base**powers, expected, rtol=1e-4, atol=0):
            text = f"its base is {{}}; its pair's is {number(float(number(base, 4)))}"
            yield Fit(text, lambda x: x**powers, check.found[1] ** -expected.size)
    if expected.ndim > 1:
        yield Guess("it is transposed", lambda: expected.swapaxes(-1, -2))
