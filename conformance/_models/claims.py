"""Holding one of the port's tensors to the trusted one's, and measuring how sharp that is."""

from __future__ import annotations

import math
from dataclasses import replace
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from conformance._models.measure import Expected
from conformance._models.places import Item
from conformance._replay.bounds import Bounds
from conformance._replay.claim import Claim

if TYPE_CHECKING:
    from conformance._contract import Array

MARGIN = 2
BOUNDS = Bounds("float32")
_CANCELS = "rounding alone can move it by more than 0.1%"
_LEAPS = "rounding may have flipped a ReLU or the like"
_FEWEST_SCALED = 4
_CLEARLY = 4


class Held(NamedTuple):
    claim: Claim
    resolution: float
    """Scaling the port's tensor by so much would fail."""
    why: str
    """What keeps that from being less."""


def hold(item: Item, found: Array, expected: Expected, rounding: float) -> Held:
    """A tensor that needs its allowance for kinks is judged only as sharply as that is."""
    smooth = MARGIN * rounding * expected.scale + BOUNDS.tiny
    claim = Claim(item.phase, item.where, item.what, found, expected.value, smooth)
    if found.shape != expected.value.shape:
        return Held(claim, 0.0, "")
    if np.any(expected.jumps) and claim.excess() > 1 and not _is_scaled(claim):
        claim = replace(claim, allowed=smooth + MARGIN * expected.jumps)
        return Held(claim, _resolution(claim), _LEAPS)
    return Held(claim, _resolution(claim), _CANCELS)


def _is_scaled(claim: Claim) -> bool:
    """No kink makes many elements wrong by one factor."""
    found, expected = claim.found, claim.expected
    with np.errstate(all="ignore"):
        wrong = np.abs(found - expected) > _CLEARLY * claim.allowed
        factor = float(np.vdot(found, expected) / np.vdot(expected, expected))
        return wrong.sum() >= _FEWEST_SCALED and factor > 0 and claim.excess(factor * expected) <= 1


def _resolution(claim: Claim) -> float:
    found, expected, allowed = claim.found, claim.expected, claim.allowed
    if not expected.any():
        # It is held to zero. That is exact unless noise moves it.
        return 0.0 if np.max(allowed) <= BOUNDS.tiny else math.inf
    if not np.ndim(allowed):
        largest = np.argmax(np.abs(expected))
        found, expected = found.flat[largest], expected.flat[largest]
    with np.errstate(all="ignore"):
        least = float(np.min((allowed + np.abs(found - expected)) / np.abs(found)))
    return math.inf if math.isnan(least) else least
