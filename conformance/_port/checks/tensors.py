"""Holding one of the port's tensors to the trusted one's, and measuring how sharp that is."""

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from conformance._core.arrays import best_factor
from conformance._core.contract import Array, Arrays
from conformance._judge.noise import METHODS
from conformance._port.checks.cuts import Item
from conformance._port.files.golden import TrustedTensor
from conformance._port.worker.groups import group
from conformance._port.worker.masks import split
from conformance._port.worker.modes import ZERO_BELOW
from conformance._port.worker.training import condense
from conformance._spec.call import TensorCheck
from conformance._spec.precision import PRECISIONS

MARGIN = 2
FLOAT32 = PRECISIONS["float32"]
CANCELS = "rounding alone can move it by more than 0.1%"
_LEAPS = "rounding may have flipped a ReLU or the like"
_FEWEST_SCALED = 4
_CLEARLY = 4
UNSTEADY = 0.1
"""What noise moves by this share of itself is rounding residue, if it is also tiny."""
_FLOAT64_RESIDUE = 2.0**-36


class PortCheck(NamedTuple):
    check: TensorCheck
    resolution: float
    """Scaling the port's tensor by so much would fail."""
    why: str
    """What keeps that from being less."""


def check_tensor(item: Item, found: Array, expected: TrustedTensor, rounding: float) -> PortCheck:
    """A tensor that needs its allowance for `jumps` is judged only as sharply as that is."""
    smooth = MARGIN * rounding * expected.scale + FLOAT32.tiny
    check = TensorCheck(item.phase, item.where, item.what, found, expected.value, smooth)
    if found.shape != expected.value.shape:
        return PortCheck(check, 0.0, "")
    if expected.beside:
        return PortCheck(check, smooth / expected.beside, CANCELS)
    if np.any(expected.jumps) and check.excess() > 1 and not _is_scaled(check):
        check = replace(check, allowed=smooth + MARGIN * expected.jumps)
        return PortCheck(check, _resolution(check), _LEAPS)
    return PortCheck(check, _resolution(check), CANCELS)


def zero_gradients(expected: Mapping[str, TrustedTensor]) -> dict[str, TrustedTensor]:
    """The gradients that cancel exactly, as a key's bias's does, each with another's tolerance.

    All that the trusted model gives for one is float64's rounding, which says nothing of float32's.
    """
    own, found = group(expected, "backward"), {}
    sizes = {name: float(np.abs(x.value).max(initial=0)) for name, x in own.items()}
    ranked = sorted(sizes, key=sizes.__getitem__)
    largest = {name.rpartition(".")[0]: name for name in ranked if "/" not in name}
    for name, x in own.items():
        moves = max(float(np.max(x.jumps, initial=0)), METHODS["float32"].noise * x.scale)
        sibling = name if "/" in name else largest[name.rpartition(".")[0]]
        for other, share in ((ranked[-1], _FLOAT64_RESIDUE), (sibling, ZERO_BELOW)):
            if UNSTEADY * sizes[name] < moves < share * sizes[other]:
                zero = TrustedTensor(np.zeros_like(x.value), own[other].scale, 0.0, sizes[other])
                found[f"backward:{name}"] = zero
    return found


def _is_scaled(check: TensorCheck) -> bool:
    """No flipped ReLU makes many elements wrong by one factor."""
    found, expected = check.found, check.expected
    with np.errstate(all="ignore"):
        wrong = np.abs(found - expected) > _CLEARLY * check.allowed
        factor = best_factor(found, expected)
        return wrong.sum() >= _FEWEST_SCALED and factor > 0 and check.excess(factor * expected) <= 1


def _resolution(check: TensorCheck) -> float:
    found, expected, allowed = check.found, check.expected, check.allowed
    if not expected.any():
        # It is held to zero. That is exact unless noise moves it.
        return 0.0 if np.max(allowed) <= FLOAT32.tiny else math.inf
    if not np.ndim(allowed):
        largest = np.argmax(np.abs(expected))
        found, expected = found.flat[largest], expected.flat[largest]
    with np.errstate(all="ignore"):
        least = float(np.min((allowed + np.abs(found - expected)) / np.abs(found)))
    return math.inf if math.isnan(least) else least


def parts(x: Array, cutoff: float | None, condensed: bool) -> Arrays:
    """A result as it is compared, by suffix."""
    return {k: condense(own) if condensed else own for k, own in split(x, cutoff).items()}
