"""How far a script's gradients and updates lie from the trusted command's, and how far they may."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from conformance._audit.worker.recording.record import Step
from conformance._core.contract import Array
from conformance._judge.noise import METHODS
from conformance._judge.steps import Gap, norm, share
from conformance._spec.precision import PRECISIONS, coarsest

_SMALL = 32
_ALL_NOISE = 0.7
"""Two runs' values differ by about 1.4 times their size if both are nothing but rounding."""


@dataclass(frozen=True, kw_only=True)
class ParameterGap(Gap):
    found: Array
    expected: Array
    vanishes: bool = False
    """Its true gradient is zero, as that of an attention key's bias is."""


def floor_of(dtype: str) -> float:
    """No relative error is held to less, however small the measured noise is."""
    return METHODS[dtype].noise * METHODS[dtype].margin


def gradient_gaps(
    script: Step, trusted: Step, probes: Sequence[Mapping[str, float]], dtype: str
) -> dict[str, ParameterGap]:
    """Of those applied. A missing gradient counts as zero. `probes` have what noise did to each."""
    mine, theirs = script.applied, trusted.applied
    names = [k for k in script.aliases if k in mine or k in theirs]
    roots = {k: math.sqrt(script.sizes.get(k) or trusted.sizes[k]) for k in names}
    sizes = {k: norm(theirs.get(k, 0)) for k in names}
    noises = {k: max((x.get(k, 0.0) for x in probes), default=0.0) for k in names}
    # A few runs may by chance miss the noise of one small tensor, but not that of most.
    shares = [noises[k] / sizes[k] for k in names if noises[k] < _ALL_NOISE * sizes[k]]
    usual, floor = float(np.median(shares or [0])), floor_of(dtype)
    largest = max((sizes[k] / roots[k] for k in names), default=0.0)
    gaps = {}
    for name, size in sizes.items():
        zeros = np.zeros_like(mine[name] if name in mine else theirs[name])
        found, expected = mine.get(name, zeros), theirs.get(name, zeros)
        error, scale = norm(found - expected), largest * roots[name]
        noise = max(noises[name], usual * size * (found.size < _SMALL))
        allowed = max(floor * size, METHODS[dtype].margin * noise)
        vanishes = noises[name] >= _ALL_NOISE * size and size <= floor * scale
        # It may be what is left of terms as large as the model's other gradients.
        least = floor if vanishes else PRECISIONS[dtype].few
        allowed = max(allowed, least * scale)
        own = error, allowed, size or norm(found), 0.0 if vanishes else share(error, size)
        gaps[name] = ParameterGap(*own, found=found, expected=expected, vanishes=vanishes)
    return gaps


def before_clipping(step: Step) -> Step:
    return replace(step, applied={k: step.unclipped.get(k, x) for k, x in step.applied.items()})


class Moves:
    """A parameter's, from `old` to the samples named `key`, in the last step of two runs.

    An optimizer such as Adam blows up the rounding error of a gradient near zero. So only elements
    are `kept` whose gradients have agreed, each to its own size, in every step so far.
    """

    def __init__(
        self, name: str, key: str, run: Sequence[Step], trusted: Sequence[Step], dtype: str
    ) -> None:
        last = run[-1], trusted[-1]
        old = (trusted[-1].old if name in trusted[-1].old else run[-1].old)[name]
        stored = PRECISIONS[coarsest([old.dtype.name, *(x.dtypes.get(name, "") for x in last)])]
        self._rounding = 4 * (stored.short or stored.unit) * np.abs(old)

        def change(step: Step) -> Array:
            after = getattr(step, key).get(name)
            return np.zeros(old.shape) if after is None else after - step.old[name].astype(float)

        self.found, self.expected = map(change, last)
        self.kept = np.ones(old.shape, bool)
        for own, theirs in zip(run, trusted, strict=True):
            mine, wanted = (x.gradient.get(name, 0) for x in (own, theirs))
            self.kept &= np.abs(mine - wanted) <= 2 * floor_of(dtype) * np.abs(wanted)

    def beyond_rounding(self, kept: Array) -> float:
        return norm(np.maximum(np.abs(self.found - self.expected) - self._rounding, 0)[kept])


def update_gap(
    name: str, key: str, script: Sequence[Step], trusted: Sequence[Step], noise: float, dtype: str
) -> ParameterGap:
    """`noise` is the most that it moved an element, as a root mean square."""
    moves = Moves(name, key, script, trusted, dtype)
    found, expected, kept = moves.found, moves.expected, moves.kept
    error, size = moves.beyond_rounding(kept), norm(expected[kept])
    allowed = max(2 * floor_of(dtype) * size, METHODS[dtype].margin * noise * math.sqrt(kept.sum()))
    norms = error, allowed, size or norm(found[kept]), math.inf
    gap = ParameterGap(*norms, found=found[kept], expected=expected[kept])
    if gap.is_wrong:
        return gap
    settings = [x[-1].settings.get(name) for x in (script, trusted)]
    if all(settings) and not other_settings(*settings):
        # The same rule, which the audit holds to its equation, takes gradients that agree.
        return replace(gap, agreement=share(error, size))
    seen = (kept, np.ones_like(kept)) if kept.any() else (~kept,)
    errors = ((norm((found - expected)[x]), norm(expected[x])) for x in seen)
    return replace(gap, agreement=min(share(*x) for x in errors))


def other_settings(mine: dict[str, object] | None, theirs: dict[str, object] | None) -> str:
    """How two known optimizers differ."""
    if not mine or not theirs:
        return ""
    differences = []
    for key in ["name"] if mine["name"] != theirs["name"] else [k for k in mine if k in theirs]:
        a, b = mine[key], theirs[key]
        numbers = isinstance(a, float) and isinstance(b, float) and math.isclose(a, b, rel_tol=1e-6)
        if a != b and not numbers and (key != "decoupled" or mine["weight_decay"]):
            a, b = (f"{x:.6g}" if isinstance(x, float) else x for x in (a, b))
            differences.append(f"{key.replace('_', ' ')} is {a}, and the trusted command's {b}")
    return "; ".join(f"its optimizer's {x}" for x in differences)
