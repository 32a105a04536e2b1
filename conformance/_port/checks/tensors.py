"""The tolerance of one of a port's tensors, from how noise moves the trusted one."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from conformance._core.arrays import best_factor
from conformance._core.contract import Array, Arrays
from conformance._judge.noise import METHODS
from conformance._judge.ruling import Ruling, rule_within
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


def check_tensor(item: Item, found: Array, expected: TrustedTensor, rounding: float) -> Ruling:
    """A tensor that needs its allowance for `jumps` is judged only as sharply as that is.

    A port runs in float32 or float64, and sharp means the same in both.
    """
    smooth = MARGIN * rounding * expected.scale + FLOAT32.tiny
    given = found, expected.value, smooth
    check = TensorCheck(item.phase, item.where, item.what, *given, terms=expected.beside)
    ruling = rule_within(check, "float32", CANCELS)
    may_jump = np.any(expected.jumps) and found.shape == expected.value.shape
    if ruling.outcome.fails and may_jump and not expected.beside and not _is_scaled(check):
        jumps = np.broadcast_to(expected.jumps, found.shape)
        check = replace(check, allowed=smooth + MARGIN * jumps, open_choices=jumps > smooth)
        return rule_within(check, "float32", _LEAPS)
    return ruling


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


def parts(x: Array, cutoff: float | None, condensed: bool) -> Arrays:
    """A result as it is compared, by suffix."""
    return {k: condense(own) if condensed else own for k, own in split(x, cutoff).items()}
